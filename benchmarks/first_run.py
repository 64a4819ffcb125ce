"""Measure what compiling costs: in the very first run on a machine, and in the first run of a further task."""

import argparse
import json
import os
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks import measuring
from benchmarks.small_task import train
from benchmarks.trainer_process import TrainerProcess

FIRST_TASK = "Hopper-v4"
NEW_TASKS = "Pendulum-v1", "Swimmer-v4", "Reacher-v4"  # whose observations and actions have other sizes
NEW_TASK_STEPS = 20_000


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        one_task = Path(scratch, "one-task.yaml")
        one_task.write_text(json.dumps({"tasks": [{"gym": FIRST_TASK}]}))
        figures: dict[str, Any] = {
            "seconds_until_compiled": {
                name: _seconds_until_compiled(config, Path(scratch, name))
                for name, config in (("mt10.yaml", "mt10.yaml"), (FIRST_TASK, str(one_task)))
            }
        }
        for task in NEW_TASKS:  # the cache now holds only the first task's update
            settings = {"tasks": [{"gym": task}], "train": {"total_steps": NEW_TASK_STEPS}}
            first, second = (train(settings, 1, Path(scratch, f"{task}-{run}")) for run in (1, 2))
            figures[task] = {"first_run": first, "second_run": second, "ratio": round(first / second, 2)}
    return figures


def _seconds_until_compiled(config: str, folder: Path) -> float:
    """Empty the compilers' caches, and train until the update is compiled."""
    os.environ.update(MTSAC_CACHE=f"{folder}/cache", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
    with closing(TrainerProcess(config, folder / "run", ["train.device=cpu"])) as run:
        run.wait_until(lambda: "the update is compiled" in run.output, every=0.1)
        return round(run.age, 1)


if __name__ == "__main__":
    measuring.main(measuring.parser("first_run", __doc__), measure)
