"""Measure the delivery of a robot's episodes: one long camera episode over a slow link, or many short episodes."""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import measuring
from benchmarks.bad_link import BadLink
from benchmarks.trainer_process import TrainerProcess, assignments
from collectors.client import CollectorClient
from mtsac.cli import common

VGA = (480, 640, 3)
FRAMES_PER_SECOND = 30
ACTION = {"shape": [4], "low": -1, "high": 1}
SETTINGS = {
    "train": {"total_steps": 10**9, "updates_per_step": 0.01, "spare_updates_per_step": 0, "compile": False},
    "workers": {"collectors": 0, "evaluators": 0},
    "eval.episodes": 0,
    "log.every_seconds": 1,
}


def start_trainer(folder: Path, observation: dict[str, Any], steps: int) -> TrainerProcess:
    task = {"name": "arm", "external": {"observation": observation, "action": ACTION, "max_steps": steps}}
    run = TrainerProcess("smoke.yaml", folder / "run", assignments(SETTINGS | {"tasks": [task]}))
    run.wait_until(run.rows)
    return run


def camera_episode(folder: Path, seconds: int, megabits: float) -> dict[str, Any]:
    """Send two VGA cameras. Each frame is a smooth scene with sensor noise of two grey levels."""
    rng = np.random.default_rng(0)
    steps = seconds * FRAMES_PER_SECOND
    process = psutil.Process()
    scene = 128 + 80 * np.sin(np.indices(VGA).T @ [0.011, 0.017, 1.0]).T
    frames = [(scene + rng.normal(0, 2, VGA)).astype(np.uint8) for _ in range(8)]
    cameras = dict.fromkeys(("front", "wrist"), {"shape": VGA, "dtype": "uint8"})  # noqa: RUF024
    with (
        closing(start_trainer(folder, cameras, steps)) as run,
        closing(BadLink(run.folder.path / "connection.json", folder / "robot.json")) as link,
    ):
        link.bytes_a_second = megabits * 1e6 / 8
        act_seconds = []
        with CollectorClient(link.file) as client:
            episode = next(client.episodes())
            memory = [process.memory_info().rss]
            for step in range(steps):
                began = time.perf_counter()
                episode.act({"front": frames[step % 8], "wrist": frames[(step + 4) % 8]})
                act_seconds.append(time.perf_counter() - began)
                memory.append(process.memory_info().rss)
            episode.end({"front": frames[0], "wrist": frames[1]}, success=True)
            began = time.perf_counter()

            def has_arrived() -> bool:
                memory.append(process.memory_info().rss)
                return bool(run.latest("replay"))

            run.wait_until(has_arrived, every=1, patience=float("inf"))
            delivery_seconds = time.perf_counter() - began
    return {
        "episode_megabytes": round(2 * (steps + 1) * frames[0].nbytes / 1e6),
        "sent_megabytes": round(link.carried_up / 1e6),
        "minutes_to_arrive": round(delivery_seconds / 60, 1),
        "growth_of_clients_memory_megabytes": round((max(memory) - memory[0]) / 1e6),
        "median_act_milliseconds": round(1e3 * float(np.median(act_seconds)), 2),
    }


def short_episodes(folder: Path, count: int) -> dict[str, Any]:
    """Play one-step episodes as fast as the trainer takes them."""
    with closing(start_trainer(folder, {"shape": [2]}, 1)) as run, CollectorClient(run.folder.path) as client:
        ends = []
        for episode, _ in zip(client.episodes(), range(count), strict=False):
            episode.act([0, 1])
            episode.end([0, 1], success=True)
            ends.append(time.perf_counter())
    tenths = np.array_split(np.diff(ends), 10)
    return {"milliseconds_an_episode_by_tenth": [round(1e3 * float(tenth.mean()), 1) for tenth in tenths]}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.episodes:
            return short_episodes(Path(scratch), arguments.episodes)
        return camera_episode(Path(scratch), arguments.seconds, arguments.megabits)


if __name__ == "__main__":
    parser = measuring.parser("delivery", __doc__)
    parser.add_argument(
        "--seconds", type=common.positive_int, default=60, help="the camera episode's length (default: %(default)s)"
    )
    parser.add_argument(
        "--megabits", type=float, default=10, help="the link's megabits a second (default: %(default)s)"
    )
    parser.add_argument("--episodes", type=common.positive_int, help="send this many one-step episodes instead")
    measuring.main(parser, measure)
