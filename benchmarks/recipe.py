"""Train each of eleven unlike tasks on the defaults, and compare the last version's return with the field's record.

A run has ten minutes on a CPU whose plain 2x256 update takes 8 ms, and proportionally less on a faster CPU. Returns are
from unseen starts. Running the command again skips the finished runs.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import mtsac
from benchmarks import measuring, update
from mtsac.config.task_list import entry_for
from mtsac.store.checkpoint import read_checkpoint

# The best published return of each task. docs/results/learning.md names the sources.
RECORDS = {
    "MountainCarContinuous-v0": 97,
    "Swimmer-v4": 366,
    "BipedalWalker-v3": 330,
    "dmc:acrobot-swingup": 437,
    "dmc:cartpole-swingup-sparse": 849,
    "dmc:hopper-hop": 291,
    "dmc:quadruped-run": 936,
    "dmc:dog-walk": 936,
    "Ant-v4": 7590,
    "Humanoid-v4": 12606,
}
GO1 = "Go1JoystickFlatTerrain-v1"  # from EnvPool. It has no record, and is compared with standing still.
_GO1_ENTRY = {"name": GO1, "vector": "envpool:make_gymnasium", "kwargs": {"task_id": GO1, "num_envs": 8}}
_GO1_SEEDS = range(10_000, 10_016)
_GO1_VELOCITY, _GO1_COMMAND = slice(57, 59), slice(45, 47)  # in `privileged_state`: forwards and sideways, in m/s
_REFERENCE_MINUTES, _REFERENCE_MILLISECONDS = 10.0, 8.0


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    minutes = arguments.minutes or measuring.kept(arguments.runs / "minutes.json", _minutes_on_this_cpu)
    runs = {
        (task, seed): measuring.kept(
            arguments.runs / f"{task.replace(':', '-')}-seed-{seed}-{minutes}-minutes.json", _run, task, seed, minutes
        )
        for seed in arguments.seeds
        for task in arguments.tasks
    }
    shares = [run["return"] / RECORDS[task] for (task, _), run in runs.items() if task in RECORDS]
    figures = {
        "mean_share_of_record": round(statistics.mean(shares), 3) if RECORDS.keys() <= {*arguments.tasks} else None,
        "minutes": minutes,
    }
    for task in arguments.tasks:
        figures[task] = {f"seed {seed}": runs[task, seed] for seed in arguments.seeds}
    if GO1 in arguments.tasks:
        figures[GO1]["standing still"] = _follow_commands(lambda: lambda observation: np.zeros(12, np.float32))
    return figures


def _minutes_on_this_cpu() -> float:
    milliseconds = update.plain_milliseconds("2x256")
    return round(_REFERENCE_MINUTES * min(milliseconds / _REFERENCE_MILLISECONDS, 1), 2)


def _run(task: str, seed: int, minutes: float) -> dict[str, float]:
    entry = _GO1_ENTRY if task == GO1 else entry_for(task)
    config = mtsac.load_config({"tasks": [entry], "seed": seed, "train.max_minutes": minutes})
    with tempfile.TemporaryDirectory() as scratch:
        last = mtsac.run(config, Path(scratch, "run")).final_file
        checkpoint = read_checkpoint(last)
        figures = {"return": round(checkpoint.scores["unseen"].mean_return, 1), "steps": checkpoint.snapshot.env_steps}
        if task == GO1:
            figures |= _follow_commands(mtsac.load_policy(last).episode)
    measuring.tell(f"{task}, seed {seed}: {figures}")
    return figures


def _follow_commands(new_episode: Callable[[], Callable[[Any], Any]]) -> dict[str, float]:
    """Play the Go1 task. Return the mean return, and the mean distance between the commanded and the real velocity."""
    import envpool

    total, errors = 0.0, []
    for seed in _GO1_SEEDS:
        env, act, is_over = envpool.make_gymnasium(GO1, num_envs=1, seed=seed), new_episode(), False
        observations, _ = env.reset()
        while not is_over:
            action = act({key: rows[0] for key, rows in observations.items()})
            observations, rewards, terminated, truncated, _ = env.step(action[None])
            state = observations["privileged_state"][0]
            errors.append(np.linalg.norm(state[_GO1_VELOCITY] - state[_GO1_COMMAND]))
            total += float(rewards[0])
            is_over = terminated[0] or truncated[0]
    return {"return": round(total / len(_GO1_SEEDS), 1), "velocity_error": round(float(np.mean(errors)), 2)}


if __name__ == "__main__":
    parser = measuring.parser("recipe", __doc__)
    parser.add_argument("--tasks", nargs="+", default=[*RECORDS, GO1], metavar="NAME", help="as for `mtsac train`")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12], metavar="SEED")
    parser.add_argument("--minutes", type=float, help="of each run (default: by this CPU's speed)")
    parser.add_argument("--runs", type=Path, default=Path("runs/recipe"), metavar="DIR", help="where the results go")
    measuring.main(parser, measure)
