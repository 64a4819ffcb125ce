"""Train HalfCheetah and Hopper without their velocities: with a history, without one, and beside the whole task.

The history spans 0.15 s of the task's time, and all other settings are the defaults.
A run's last version is scored on unseen starts.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import mtsac
from benchmarks import measuring
from mtsac.store.checkpoint import read_checkpoint


class PositionsOnly(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Drops the joints' velocities, which are the last numbers of a MuJoCo body's observation."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._size = env.observation_space.shape[0] - env.unwrapped.model.nv
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (self._size,), np.float64)

    def observation(self, observation: Any) -> Any:
        return observation[: self._size]


_WITHOUT_VELOCITIES = [{"class": "benchmarks.hidden_state:PositionsOnly"}]
_ARMS = "velocities", "history", "neither"
_HISTORY_SECONDS = 0.15


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        f"{task}, {arm}": {f"seed {seed}": _one_run(task, arm, seed, arguments) for seed in arguments.seeds}
        for task in arguments.tasks
        for arm in arguments.arms
    }


def _one_run(task: str, arm: str, seed: int, arguments: argparse.Namespace) -> dict[str, int]:
    wrappers = [] if arm == "velocities" else _WITHOUT_VELOCITIES
    history = _history_of(task) if arm == "history" else 1
    settings = {"tasks": [{"gym": task, "wrappers": wrappers}], "policy.history": history, "seed": seed}
    config = mtsac.load_config(settings | {"train.max_minutes": arguments.minutes})
    with tempfile.TemporaryDirectory() as scratch:
        last = read_checkpoint(mtsac.run(config, Path(scratch, "run"), inline=arguments.inline).final_file)
    figures = {"return": round(last.scores["unseen"].mean_return), "steps": last.snapshot.env_steps}
    measuring.tell(f"{task}, {arm}, seed {seed}: {figures}")
    return figures


def _history_of(task: str) -> int:
    with gymnasium.make(task) as env:
        step_seconds: float = env.get_wrapper_attr("dt")
    return 1 + round(_HISTORY_SECONDS / step_seconds)


if __name__ == "__main__":
    parser = measuring.parser("hidden_state", __doc__)
    parser.add_argument("--tasks", nargs="+", default=["HalfCheetah-v4", "Hopper-v4"], metavar="ID")
    parser.add_argument("--arms", nargs="+", choices=_ARMS, default=_ARMS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], metavar="SEED")
    parser.add_argument("--minutes", type=float, default=10, help="of each run (default: %(default)s)")
    parser.add_argument("--inline", action="store_true", help="train in one process, on one core")
    measuring.main(parser, measure)
