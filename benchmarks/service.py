"""The real mt10.yaml run, beside the same run without evaluation and the same parts taking turns in one process.

Rates are over the steps from the first evaluation on. Caches are warm.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

from torch import Tensor

import mtsac
from benchmarks import measuring
from benchmarks.trainer_process import TrainerProcess, assignments
from benchmarks.turns import Turns, warm_the_cache
from mtsac import cli

WATCHED = {"log.every_seconds": 0.5, "train.stop_at": None}
NO_EVALUATION = {"workers.evaluators": 0, "eval.every_steps": 10**15}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    first = mtsac.load_config("mt10.yaml").eval.every_steps
    last = first + arguments.steps
    rates, starts, peaks = defaultdict(list), [], []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        replay = warm_the_cache(mtsac.load_config("mt10.yaml"), scratch).replay.stored.rows
        for index in range(arguments.rounds):
            measuring.tell(f"round {index + 1} of {arguments.rounds}")
            for kind, settings in (("service", WATCHED), ("no_evaluation", WATCHED | NO_EVALUATION)):
                with closing(TrainerProcess("mt10.yaml", scratch / f"{kind}-{index}", assignments(settings))) as run:
                    run.wait_until(lambda: run.latest("updates"), every=0.1)
                    starts.append(run.age)
                    rates[kind].append(_rate(run, first, last))
                    peaks.append(_gigabytes_when_full(run, replay))
            rates["turns"].append(_rate_in_turns(scratch, first, last))
        mt50 = None if arguments.no_mt50 else _mt50_gigabytes(scratch)
    return {
        "steps_per_second": measuring.medians(rates),
        "vs_turns": measuring.ratio(rates, "service", "turns"),
        "with_evaluation": measuring.ratio(rates, "service", "no_evaluation"),
        **measuring.medians({"seconds_to_first_update": starts}),
        "peak_gigabytes_with_full_replay": {"mt10": max(peaks), "mt50": mt50},
    }


def _gigabytes_when_full(run: TrainerProcess, replay: Tensor) -> float:
    """Replay takes memory only as it fills, so the rest is added to the measured peak."""
    unfilled = replay.nbytes - replay[0, 0].nbytes * int(run.latest("replay"))
    return round((run.peak_bytes + unfilled) / 1e9, 2)


def _rate(run: TrainerProcess, first: int, last: int) -> float:
    run.wait_until(lambda: run.latest("env_steps") >= last, every=2)
    begin, end = (next(row for row in run.rows() if row["env_steps"] >= steps) for steps in (first, last))
    return float((end["env_steps"] - begin["env_steps"]) / (end["seconds"] - begin["seconds"]))


def _rate_in_turns(scratch: Path, first: int, last: int) -> float:
    turns, marks = Turns(mtsac.load_config("mt10.yaml"), scratch), []
    for steps in (first, last):
        while turns.training.pacing.steps < steps:
            turns.take_one()
        marks.append((turns.training.pacing.steps, time.monotonic()))
    return (marks[1][0] - marks[0][0]) / (marks[1][1] - marks[0][1])


def _mt50_gigabytes(scratch: Path) -> float:
    """Until every process has built all 50 tasks, which one score takes."""
    measuring.tell("measuring MT50's memory")
    replay = warm_the_cache(mtsac.load_config("mt50.yaml"), scratch).replay.stored.rows
    settings = WATCHED | {"eval.every_steps": 60_000, "eval.episodes": 1}
    with closing(TrainerProcess("mt50.yaml", scratch / "mt50", assignments(settings))) as run:
        run.wait_until(run.folder.best.exists)
        return _gigabytes_when_full(run, replay)


if __name__ == "__main__":
    parser = measuring.parser("service", __doc__, rounds=3)
    parser.add_argument("--steps", type=cli.positive_int, default=150_000, help="timed, in each run")
    parser.add_argument("--no-mt50", action="store_true", help="skip the run that measures MT50's memory")
    measuring.main(parser, measure)
