"""Compare the default SAC of mtsac, SBX and Stable-Baselines3 on single Gymnasium tasks, for equal wall time.

Each run has the whole machine, and its start-up and compiling count towards its time. Each run's last weights are
scored with deterministic actions, from the same start states. Running the command again skips the finished runs.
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
    """Train and score one run. A peer library runs in a fresh process, so that its imports count towards its time."""
    measuring.tell(f"training {path}")
    if agent not in PEERS:
        return _train_mtsac(task, seed, minutes, path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_train_peer, PEERS[agent], task, seed, minutes).result()


def _train_mtsac(task: str, seed: int, minutes: float, folder: Path) -> dict[str, float]:
    config = folder.with_suffix(".yaml")
    config.write_text(json.dumps({"tasks": [{"gym": task}]}))
    with closing(TrainerProcess(str(config), folder, assignments({"seed": seed, "train.max_minutes": minutes}))) as run:
        run.finish()
    policy = mtsac.load_policy(run.folder.final, trust_imports=True)
    return {"return": _mean_return(task, lambda: policy.episode(task)), "steps": run.latest("env_steps")}


def _train_peer(module: str, task: str, seed: int, minutes: float) -> dict[str, float]:
    deadline = time.monotonic() + 60 * minutes
    model = importlib.import_module(module).SAC("MlpPolicy", gymnasium.make(task), seed=seed)
    model.learn(10**9, callback=lambda *_: time.monotonic() < deadline)
    mean_return = _mean_return(task, lambda: lambda observation: model.predict(observation, deterministic=True)[0])
    return {"return": mean_return, "steps": model.num_timesteps}


def _mean_return(task: str, new_episode: Callable[[], Callable[[Any], Any]]) -> float:
    """Score a policy on the fixed start states. `new_episode()` returns the function that acts in one episode."""
    total = 0.0
    with gymnasium.make(task) as env:
        for seed in START_SEEDS:
            observation, _ = env.reset(seed=seed)
            act = new_episode()
            terminated = truncated = False
            while not (terminated or truncated):
                observation, reward, terminated, truncated, _ = env.step(act(observation))
                total += float(reward)
    return round(total / len(START_SEEDS), 1)


if __name__ == "__main__":
    parser = measuring.parser("peers", __doc__)
    parser.add_argument("--tasks", nargs="+", default=["HalfCheetah-v4", "Hopper-v4", "Walker2d-v4"], metavar="ID")
    parser.add_argument("--agents", nargs="+", choices=["mtsac", *PEERS], default=["mtsac", *PEERS])
    parser.add_argument("--minutes", type=float, default=10, help="for each run (default: %(default)s)")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[1, 2, 3], metavar="SEED", help="a peer runs only the first"
    )
    parser.add_argument("--runs", type=Path, default=Path("runs/peers"), metavar="DIR", help="where the runs go")
    measuring.main(parser, measure)
