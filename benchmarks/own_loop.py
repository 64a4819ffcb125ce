"""Measure a CollectorClient beside a live trainer: its time to start, and the time of `act` while weights arrive."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measuring
from benchmarks.trainer_process import TrainerProcess
from collectors.client import CollectorClient
from mtsac.cli import common

EXAMPLES = Path(__file__).parents[1] / "examples"
_CAMERA = "{shape: [96, 96, 3], dtype: uint8}"
_FIRST_EPISODE = "import os, sys, collectors.client as c; next(c.CollectorClient(sys.argv[1]).episodes()); os._exit(0)"


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    frames = np.random.default_rng(0).integers(0, 256, (2, 96, 96, 3), np.uint8)
    observation = {"hand": np.ones(3), "gripper": 0.0, "to_cube": np.ones(3), "front": frames[0], "wrist": frames[1]}
    config = str(EXAMPLES / ("robot_cameras.yaml" if arguments.cameras else "robot.yaml"))
    times = list[float]()
    versions = set()
    settings = ["train.total_steps=1e9", "eval.episodes=0", "train.updates_per_step=0.1", "train.compile=false"]
    settings += ["train.spare_updates_per_step=0", *arguments.set]
    if arguments.cameras:
        settings += [f"tasks.pick.external.observation.{name}={_CAMERA}" for name in ("front", "wrist")]
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(TrainerProcess(config, Path(scratch, "run"), settings)) as run,
    ):
        with CollectorClient(run.folder.path) as client:
            for episode in client.episodes():
                for _ in range(episode.max_steps):
                    began = time.perf_counter()
                    episode.act(observation)
                    times.append(time.perf_counter() - began)
                    time.sleep(0.002)
                episode.end(observation, success=False)
                versions.add(episode.version)
                if len(times) >= arguments.calls:
                    break
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", _FIRST_EPISODE, run.folder.path], check=True)
        start_seconds = time.perf_counter() - began
    percentiles = {"median": 50, "99.9%": 99.9, "slowest": 100}
    milliseconds = {
        name: round(1e3 * float(np.percentile(times, percentile)), 3) for name, percentile in percentiles.items()
    }
    return {
        "act_milliseconds": milliseconds,
        "versions": len(versions),
        "seconds_to_first_episode": round(start_seconds, 2),
    }


if __name__ == "__main__":
    parser = measuring.parser("own_loop", __doc__)
    parser.add_argument("--calls", type=common.positive_int, default=10_000, help="default: %(default)s")
    parser.add_argument("--cameras", action="store_true", help="the policy sees two cameras of 96 px")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting")
    measuring.main(parser, measure)
