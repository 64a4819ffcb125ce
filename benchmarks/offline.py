"""Train offline on a log of mixed quality, go on online from there, and compare with cloning.

For Pendulum-v1 give --log, a folder of .npz episodes. For other Gymnasium tasks, `benchmarks.offline_logs` writes the
log. Each policy is a run's last version, scored on 20 unseen starts. Every run is inline, on one core.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import mtsac
from benchmarks import measuring
from benchmarks.offline_logs import write_logs
from mtsac.cli import common
from mtsac.store.run_folder import RunFolder

_EPISODES, _FIRST_SEED = 20, 10**6


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    task, out = arguments.task, arguments.runs / arguments.task
    logs = [arguments.log] if arguments.log else write_logs(task, out, steps=300_000)
    episodes = [
        (float(episode.rewards.sum()), len(episode), log, index)
        for log in logs
        for index, episode in enumerate(mtsac.read_episodes(log))
    ]
    episodes.sort(key=lambda episode: -episode[0])
    returns, lengths = np.array([episode[:2] for episode in episodes]).T
    tenth = len(episodes) // 10
    worse = {log: [index for _, _, source, index in episodes[tenth:] if source == log] for log in logs}
    in_tenth = {source for _, _, source, _ in episodes[:tenth]}
    sources = {
        "whole": [{"path": str(log)} for log in logs],
        "all": [{"path": str(log), "imitate": "all"} for log in logs],
        "tenth": [{"path": str(log), "imitate": "all", "exclude": worse[log]} for log in logs if log in in_tenth],
    }
    log_figures = {
        "episodes": len(episodes),
        "mean_return": round(returns.mean()),
        "best_tenth_of_episodes": round(returns[:tenth].mean()),
        "best_tenth_of_steps": round(returns[np.cumsum(lengths) <= lengths.sum() / 10].mean()),
    }
    seeds = {f"seed {seed}": _one_seed(arguments, sources, seed, out / f"seed-{seed}") for seed in arguments.seeds}
    return {"log": log_figures} | seeds


def _one_seed(arguments: argparse.Namespace, sources: dict[str, Any], seed: int, out: Path) -> dict[str, Any]:
    def train(name: str, source: str, settings: dict[str, Any]) -> mtsac.Result:
        config = {"tasks": [{"gym": arguments.task}], "demonstrations": sources[source], "seed": seed}
        config |= {"train.total_steps": 0, "eval.final_scores": False}
        return mtsac.run(mtsac.load_config(config | settings), out / name, inline=True)

    cloning = {"algorithm": "imitation", "eval.episodes": 0}
    began = time.monotonic()
    offline = train("offline", "whole", {})
    figures: dict[str, Any] = {"minutes": round((time.monotonic() - began) / 60, 1)}
    figures["offline"] = _score(arguments.task, offline.final_file)
    offline_score = RunFolder(offline.run_dir).read_evaluations()[-1].mean_return
    online = train(
        "offline",
        "whole",
        {"train.total_steps": arguments.online_steps, "eval.every_steps": arguments.online_steps // 10},
    )
    scores = [row.mean_return for row in RunFolder(online.run_dir).read_evaluations() if row.env_steps]
    figures |= {"last_offline_score": round(offline_score), "lowest_online_score": round(min(scores))}
    figures["online"] = _score(arguments.task, online.final_file)
    figures["cloning_all"] = _score(arguments.task, train("all", "all", cloning).final_file)
    figures["cloning_best_tenth"] = _score(arguments.task, train("tenth", "tenth", cloning).final_file)
    measuring.tell(f"seed {seed}: {figures}")
    return figures


def _score(task: str, checkpoint: Path) -> int:
    policy, returns = mtsac.load_policy(checkpoint), []
    with gymnasium.make(task) as env:
        for seed in range(_FIRST_SEED, _FIRST_SEED + _EPISODES):
            observation, _ = env.reset(seed=seed)
            act, total, has_ended = policy.episode(policy.tasks[0]), 0.0, False
            while not has_ended:
                observation, reward, terminated, truncated, _ = env.step(act(observation))
                total, has_ended = total + float(reward), terminated or truncated
            returns.append(total)
    return round(statistics.mean(returns))


if __name__ == "__main__":
    parser = measuring.parser("offline", __doc__)
    parser.add_argument("--task", default="Hopper-v4", help="a Gymnasium id (default: %(default)s)")
    parser.add_argument("--log", type=Path, metavar="PATH", help="a log of the task to use")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="SEED")
    parser.add_argument("--online-steps", type=common.positive_int, default=100_000, metavar="N")
    parser.add_argument("--runs", type=Path, default=Path("runs/offline"), metavar="DIR", help="where logs and runs go")
    measuring.main(parser, measure)
