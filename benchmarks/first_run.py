"""Measure what compiling costs: the first minutes of mt10.yaml with an empty cache (cold), and then again (warm)."""

import argparse
import os
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks import measuring
from benchmarks.trainer_process import TrainerProcess, assignments
from mtsac.cli import common

SETTINGS = {"log.every_seconds": 1, "train.stop_at": None, "train.device": "cpu"}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(MTSAC_CACHE=f"{scratch}/cache", TORCHINDUCTOR_CACHE_DIR=f"{scratch}/inductor")
        cold, warm = (_watch(Path(scratch, name), arguments.seconds) for name in ("cold", "warm"))
    return {"cold_share_of_warm_steps": round(cold["steps"] / warm["steps"], 3), "cold": cold, "warm": warm}


def _watch(folder: Path, seconds: int) -> dict[str, Any]:
    """Train for this many seconds, and return how far the run got and when its scores arrived."""
    measuring.tell(f"the {folder.name} run")
    arrivals: dict[int, float] = {}  # for each version, the run's age when its score was first seen
    with closing(TrainerProcess("mt10.yaml", folder, assignments(SETTINGS))) as run:

        def time_is_up() -> bool:
            for row in run.folder.read_evaluations():
                arrivals.setdefault(row.version, run.age)
            return run.age > seconds + 1

        run.wait_until(time_is_up, every=1)
    rows = [row for row in run.rows() if row["seconds"] <= seconds]
    scores = run.folder.read_evaluations()
    delays = [round(arrivals[row.version] - row.seconds) for row in scores if row.version in arrivals]
    return {
        "steps": rows[-1]["env_steps"],
        "seconds_to_first_update": next((round(row["seconds"]) for row in rows if row["updates"]), None),
        "seconds_to_compiled": next((round(row["seconds"]) for row in rows if row["engine"] == "compiled"), None),
        "seconds_to_first_score": round(min(arrivals.values())) if arrivals else None,
        "seconds_from_each_version_to_its_score": delays,
        "scores": [row.success for row in scores],
    }


if __name__ == "__main__":
    parser = measuring.parser("first_run", __doc__)
    parser.add_argument("--seconds", type=common.positive_int, default=240, help="for each run (default: %(default)s)")
    measuring.main(parser, measure)
