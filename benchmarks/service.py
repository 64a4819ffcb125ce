"""Measure the real mt10.yaml run against the same run without evaluation, and with --inline.

Rates are measured from the step of the first evaluation on. The compiler's cache is warm.
"""

import argparse
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

import mtsac
from benchmarks import measuring
from benchmarks.trainer_process import TrainerProcess, assignments
from mtsac.agents.learner import policy_spec
from mtsac.agents.off_policy import OffPolicy
from mtsac.cli import common
from mtsac.config.settling import settle
from mtsac.replay.rows import row_bytes

WATCHED = {"log.every_seconds": 0.5, "train.stop_at": None}
NO_EVALUATION = {"workers.evaluators": 0, "eval.every_steps": 10**15}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    first = mtsac.load_config("mt10.yaml").eval.every_steps
    last = first + arguments.steps
    rates = defaultdict(list)
    starts = []
    peaks = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        replay = _warm_the_cache("mt10.yaml")
        for index in range(arguments.rounds):
            measuring.tell(f"round {index + 1} of {arguments.rounds}")
            for kind, settings in (("service", WATCHED), ("no_evaluation", WATCHED | NO_EVALUATION)):
                with closing(TrainerProcess("mt10.yaml", scratch / f"{kind}-{index}", assignments(settings))) as run:
                    run.wait_until(lambda: run.latest("updates"), every=0.1)
                    starts.append(run.age)
                    rates[kind].append(_rate(run, first, last))
                    peaks.append(_gigabytes_when_full(run, replay))
            alone = assignments(WATCHED | NO_EVALUATION)
            with closing(TrainerProcess("mt10.yaml", scratch / f"inline-{index}", alone, inline=True)) as run:
                rates["inline"].append(_rate(run, first, last))
        mt50 = None if arguments.no_mt50 else _mt50_gigabytes(scratch)
    return {
        "steps_per_second": measuring.medians(rates),
        "vs_inline": measuring.ratio(rates, "service", "inline"),
        "with_evaluation": measuring.ratio(rates, "service", "no_evaluation"),
        **measuring.medians({"seconds_to_first_update": starts}),
        "peak_gigabytes_with_full_replay": {"mt10": max(peaks), "mt50": mt50},
    }


def _warm_the_cache(name: str) -> tuple[int, int]:
    """Compile a config's update into the cache. Return its replay buffer's number of rows, and the bytes of a row."""
    config, spaces, *_ = settle(mtsac.load_config(name))
    with closing(OffPolicy(config, spec := policy_spec(config, spaces))) as learner:
        learner.engine.await_build()
    return len(config.tasks) * config.sac.replay_size, row_bytes(spec)


def _gigabytes_when_full(run: TrainerProcess, replay: tuple[int, int]) -> float:
    """Estimate the peak memory with a full replay buffer: the measured peak, plus the rows that are still empty."""
    rows, bytes_per_row = replay
    empty_rows = rows - int(run.latest("replay"))
    return round((run.peak_bytes + empty_rows * bytes_per_row) / 1e9, 2)


def _rate(run: TrainerProcess, first: int, last: int) -> float:
    """Return the steps per second between the run's steps `first` and `last`."""
    run.wait_until(lambda: run.latest("env_steps") >= last, every=2)
    begin, end = (next(row for row in run.rows() if row["env_steps"] >= steps) for steps in (first, last))
    return float((end["env_steps"] - begin["env_steps"]) / (end["seconds"] - begin["seconds"]))


def _mt50_gigabytes(scratch: Path) -> float:
    """Measure MT50's memory up to its first score, by when every process has built all 50 tasks."""
    measuring.tell("measuring MT50's memory")
    replay = _warm_the_cache("mt50.yaml")
    settings = WATCHED | {"eval.every_steps": 60_000, "eval.episodes": 1}
    with closing(TrainerProcess("mt50.yaml", scratch / "mt50", assignments(settings))) as run:
        run.wait_until(run.folder.best.exists)
        return _gigabytes_when_full(run, replay)


if __name__ == "__main__":
    parser = measuring.parser("service", __doc__, rounds=3)
    parser.add_argument("--steps", type=common.positive_int, default=150_000, help="the steps to time in each run")
    parser.add_argument("--no-mt50", action="store_true", help="skip the run that measures MT50's memory")
    measuring.main(parser, measure)
