"""Default SAC of mtsac, SBX and Stable-Baselines3 on one Gymnasium task at a time, each for the same wall time.

Each has the whole machine, and its start-up and compiling count. All are scored by their last weights, with
deterministic actions, from the same start states. The same command resumes, and skips finished runs.
"""

import argparse
import importlib
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import gymnasium

import mtsac
from benchmarks import measuring
from benchmarks.trainer_process import TrainerProcess, assignments
from mtsac.errors import require_extra
from mtsac.store.files import file_name

PEERS = {"sbx": "sbx", "sb3": "stable_baselines3"}
START_SEEDS = range(10**6, 10**6 + 20)


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    for name in PEERS.keys() & arguments.agents:
        require_extra(f"the peer '{name}'", PEERS[name], "peers")
    figures: dict[str, Any] = {}
    for task in arguments.tasks:
        figures[task] = {}
        for agent in arguments.agents:
            runs = {}
            for seed in arguments.seeds[: 1 if agent in PEERS else None]:
                path = arguments.runs / f"{file_name(task)}-{arguments.minutes:g}-minutes" / f"{agent}-seed-{seed}"
                file = path.with_suffix(".json")
                runs[f"seed {seed}"] = measuring.kept(file, _run, agent, task, seed, arguments.minutes, path)
            figures[task][agent] = {"mean": round(statistics.mean(run["return"] for run in runs.values()), 1)} | runs
    return figures


def _run(agent: str, task: str, seed: int, minutes: float, path: Path) -> dict[str, float]:
    measuring.tell(f"training {path}")
    if agent not in PEERS:
        return _ours(task, seed, minutes, path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peer, PEERS[agent], task, seed, minutes).result()


def _ours(task: str, seed: int, minutes: float, folder: Path) -> dict[str, float]:
    config = folder.with_suffix(".yaml")
    config.write_text(json.dumps({"tasks": [{"gym": task}]}))
    with closing(TrainerProcess(str(config), folder, assignments({"seed": seed, "train.max_minutes": minutes}))) as run:
        run.finish()
    policy = mtsac.load_policy(run.folder.final, trust_imports=True)
    return {"return": _mean_return(task, lambda: policy.episode(task)), "steps": run.latest("env_steps")}


def _peer(module: str, task: str, seed: int, minutes: float) -> dict[str, float]:
    deadline = time.monotonic() + 60 * minutes
    model = importlib.import_module(module).SAC("MlpPolicy", gymnasium.make(task), seed=seed)
    model.learn(10**9, callback=lambda *_: time.monotonic() < deadline)
    mean_return = _mean_return(task, lambda: lambda seen: model.predict(seen, deterministic=True)[0])
    return {"return": mean_return, "steps": model.num_timesteps}


def _mean_return(task: str, new_episode: Callable[[], Callable[[Any], Any]]) -> float:
    total = 0.0
    with gymnasium.make(task) as env:
        for seed in START_SEEDS:
            (observation, _), act, terminated, truncated = env.reset(seed=seed), new_episode(), False, False
            while not (terminated or truncated):
                observation, reward, terminated, truncated, _ = env.step(act(observation))
                total += float(reward)
    return round(total / len(START_SEEDS), 1)


if __name__ == "__main__":
    parser = measuring.parser("peers", __doc__)
    parser.add_argument("--tasks", nargs="+", default=["HalfCheetah-v4", "Hopper-v4", "Walker2d-v4"], metavar="ID")
    parser.add_argument("--agents", nargs="+", choices=["mtsac", *PEERS], default=["mtsac", *PEERS])
    parser.add_argument("--minutes", type=float, default=10, help="for each run (default: %(default)s)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], metavar="SEED", help="peers run the first")
    parser.add_argument("--runs", type=Path, default=Path("runs/peers"), metavar="DIR", help="where its files go")
    measuring.main(parser, measure)
