"""Time whole commands on Pendulum, beside RLtools: at equal work, and until each has a return of -200.

Both have compiled what they need beforehand. A run's time includes starting Python and importing.
"""

import argparse
import json
import statistics
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks import measuring
from benchmarks.trainer_process import TrainerProcess
from mtsac.errors import RunError, require_extra
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.run_folder import RunFolder

GOAL = -200
PENDULUM: dict[str, Any] = {"tasks": [{"gym": "Pendulum-v1"}]}
# RLtools' defaults. mtsac keeps its layer normalisation, which RLtools does not have.
EQUAL_WORK = PENDULUM | {
    "network": {"hidden": [64, 64], "critic_hidden": [64, 64]},
    "sac": {"batch_size": 100, "actor_every": 1},
    "train": {"total_steps": 10_000, "updates_per_step": 1, "warmup_steps": 100},
    "eval": {"episodes": 0},
}
TO_THE_GOAL = PENDULUM | {"train": {"stop_at": GOAL}}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    require_extra("this benchmark", "rltools", "peers")
    with tempfile.TemporaryDirectory() as scratch:
        _compile_update(EQUAL_WORK, Path(scratch, "equal-compiling"))
        _compile_update(TO_THE_GOAL, Path(scratch, "goal-compiling"))
        _rltools(0)
        equal_work, to_the_goal = ({"mtsac": list[float](), "rltools": list[float]()} for _ in range(2))
        for seed in arguments.seeds:
            equal_work["mtsac"].append(train(EQUAL_WORK, seed, Path(scratch, f"equal-{seed}")))
            equal_work["rltools"].append(_rltools(seed))
            folder = RunFolder(Path(scratch, f"goal-{seed}"))
            to_the_goal["mtsac"].append(train(TO_THE_GOAL, seed, folder.path))
            best = read_checkpoint(folder.best)
            if not (best.evaluation and best.evaluation.mean_return >= GOAL):
                raise RunError(f"mtsac has not reached a return of {GOAL} on seed {seed}.")
            start_seeds = (best.plan.start(episode).reset_seed for episode in range(best.plan.episodes))
            to_the_goal["rltools"].append(_rltools(seed, GOAL, *start_seeds))
    return {
        name: {
            "seconds": times,
            "over_rltools": round(statistics.mean(times["mtsac"]) / statistics.mean(times["rltools"]), 2),
        }
        for name, times in (("equal_work", equal_work), ("to_the_goal", to_the_goal))
    }


def train(settings: dict[str, Any], seed: int, folder: Path) -> float:
    """Return the seconds of a whole `mtsac train` command."""
    config = _write_config(settings, folder)
    return measuring.seconds_of(
        sys.executable, "-m", "mtsac", "train", "--config", config, "--seed", seed, "--run-dir", folder
    )


def _compile_update(settings: dict[str, Any], folder: Path) -> None:
    """Train until the update for these settings is in the cache. A timed run would end before the compiler does."""
    endless = ["train.total_steps=1e9", "train.stop_at=null"]
    with closing(TrainerProcess(_write_config(settings, folder), folder, endless)) as run:
        run.wait_until(lambda: "the update is compiled" in run.output)


def _write_config(settings: dict[str, Any], folder: Path) -> str:
    file = folder.with_suffix(".yaml")
    file.write_text(json.dumps(settings))
    return str(file)


def _rltools(*arguments: int) -> float:
    return measuring.seconds_of(sys.executable, "-m", "benchmarks.rltools_run", *arguments)


if __name__ == "__main__":
    parser = measuring.parser("small_task", __doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5], metavar="SEED")
    measuring.main(parser, measure)
