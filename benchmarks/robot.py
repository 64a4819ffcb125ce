"""Run examples/robot.py in real time, and score its policy on unseen starts: on the way, and at the end.

Robot time is 0.1 s for each step after the demonstrations, including the steps of scored episodes.
"""

import argparse
import importlib
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

import mtsac
from benchmarks import measuring
from benchmarks.trainer_process import TrainerProcess

EXAMPLES = Path(__file__).parents[1] / "examples"
UNSEEN = 50
_STEPS_A_MINUTE = 600
_MARKS = 2, 5  # minutes of robot time, at which the policy that is acting is kept for a score
_PATIENCE, _TAKEOVER = 30, 20  # steps: in a training episode, a script takes over after the first, for the second
_STRETCH = 30  # training episodes in a row, whose lowest success rate is reported
# For each case: its config, its arm, and its demonstrations.
_CASES = {
    "ideal": ("robot.yaml", "Arm", 10),
    "cameras": ("robot_cameras.yaml", "Arm", 10),
    "cheap": ("robot_cheap.yaml", "CheapArm", 20),
    "base": ("robot_base.yaml", "Arm", 0),
}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    sys.path.insert(0, str(EXAMPLES))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")]))
    seeds = {f"seed {seed}": _one_run(seed, arguments) for seed in arguments.seeds}
    return {"mean_success": round(statistics.mean(run["success"] for run in seeds.values()), 4)} | seeds


def _one_run(seed: int, arguments: argparse.Namespace) -> dict[str, Any]:
    config, arm_name, demonstrations = _CASES[arguments.case]
    arm_class = getattr(importlib.import_module("arm"), arm_name)
    arm = arm_class(arguments.period, cameras=arguments.case == "cameras")
    steps: dict[Any, int] = {}  # by episode
    policies: dict[int, Any] = {}  # by mark
    np.random.seed(seed)  # from which gym-hil draws the cube's place

    def helps(episode: Any) -> bool:
        steps[episode] = steps.get(episode, 0) + 1
        if not episode.scored and steps[episode] == 1:
            minutes = sum(steps.values()) / _STEPS_A_MINUTE
            policies.update({mark: episode.assignment.policy for mark in _MARKS if minutes <= mark})
        is_late = steps[episode] % (_PATIENCE + _TAKEOVER) > _PATIENCE
        return bool(arguments.corrections and not episode.scored and is_late)

    with tempfile.TemporaryDirectory() as scratch:
        command = str(EXAMPLES / config), Path(scratch, "run"), [f"seed={seed}", *arguments.set]
        with closing(TrainerProcess(*command)) as run:
            importlib.import_module("robot").main(run.folder.path, arm, demonstrations, helps)
            run.finish()
            last, updates = mtsac.load_policy(run.folder.final, trust_imports=True), run.latest("updates")
            played = list(mtsac.read_episodes(run.folder.path))[demonstrations:]
    successes = [bool(episode.success) for episode, live in zip(played, steps, strict=True) if not live.scored]
    stretches = (
        np.convolve(successes, np.ones(_STRETCH) / _STRETCH, "valid") if len(successes) >= _STRETCH else [np.nan]
    )
    minutes = sum(steps.values()) / _STEPS_A_MINUTE

    def score(make_act: Callable[[], Any]) -> float:
        np.random.seed(1000 + seed)
        return statistics.mean(_succeeds(arm, make_act()) for _ in range(UNSEEN))

    arm.seconds_a_step = 0
    figures = {"success": score(last.episode)}
    figures |= {f"after {mark} minutes": score(policy.episode) for mark, policy in policies.items() if mark < minutes}
    if arguments.case == "base":
        figures["base_alone"] = score(lambda: importlib.import_module("scripts").miscalibrated)
    return figures | {
        f"lowest_of_{_STRETCH}_training_episodes": round(float(min(stretches)), 2),
        "robot_minutes": round(minutes, 2),
        "of_which_scored": round(sum(count for live, count in steps.items() if live.scored) / _STEPS_A_MINUTE, 2),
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
    parser.add_argument("--case", choices=list(_CASES), default="ideal", help="which of the example's configs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="SEED")
    parser.add_argument("--corrections", action="store_true", help="a script takes over in episodes that last long")
    parser.add_argument("--period", type=float, default=0.1, metavar="SECONDS", help="that a step really takes")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting")
    measuring.main(parser, measure)
