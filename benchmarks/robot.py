"""examples/robot.py in real time: ten scripted demonstrations, then the policy that it has after so much robot time.

Robot time is 0.1 s for each step after the demonstrations. The policy alone is then scored on unseen starts.
"""

import argparse
import importlib
import statistics
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

import mtsac
from benchmarks import measuring
from benchmarks.trainer_process import TrainerProcess

EXAMPLES = Path(__file__).parents[1] / "examples"
UNSEEN = 50
_PATIENCE, _TAKEOVER = 30, 20  # steps: in a training episode, a script takes over after the first, for the second


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    sys.path.insert(0, str(EXAMPLES))
    seeds = {f"seed {seed}": _one_run(seed, arguments) for seed in arguments.seeds}
    return {"mean_success": round(statistics.mean(one["success"] for one in seeds.values()), 4)} | seeds


def _one_run(seed: int, arguments: argparse.Namespace) -> dict[str, Any]:
    robot, steps = importlib.import_module("robot"), dict[Any, int]()
    np.random.seed(seed)  # from which gym-hil draws the cube's place

    def helps(episode: Any) -> bool:
        steps[episode] = steps.get(episode, 0) + 1
        return bool(
            arguments.corrections and not episode.scored and steps[episode] % (_PATIENCE + _TAKEOVER) > _PATIENCE
        )

    with tempfile.TemporaryDirectory() as scratch:
        config = EXAMPLES / ("robot_cameras.yaml" if arguments.cameras else "robot.yaml")
        command = str(config), Path(scratch, "run"), [f"seed={seed}", *arguments.set]
        with closing(TrainerProcess(*command)) as run:
            robot.main(run.folder.path, arm := robot.Arm(cameras=arguments.cameras), helps=helps)
            run.finish()
            policy, updates = mtsac.load_policy(run.folder.final), run.latest("updates")
    np.random.seed(1000 + seed)
    arm.seconds_a_step = 0
    return {
        "success": statistics.mean(_succeeds(arm, policy.episode("pick")) for _ in range(UNSEEN)),
        "robot_minutes": round(sum(steps.values()) / 600, 2),
        "of_which_scored": round(sum(count for episode, count in steps.items() if episode.scored) / 600, 2),
        "updates": updates,
    }


def _succeeds(arm: Any, act: Any) -> float:
    observation = arm.reset()
    for _ in range(100):
        observation, lifted, ended = arm.step(act(observation))
        if ended:
            break
    return float(lifted)


if __name__ == "__main__":
    parser = measuring.parser("robot", __doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="SEED")
    parser.add_argument("--corrections", action="store_true", help="a script takes over in episodes that last long")
    parser.add_argument("--cameras", action="store_true", help="the policy sees two cameras, and not the cube's place")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting")
    measuring.main(parser, measure)
