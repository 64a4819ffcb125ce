"""Train a config on several seeds, and score each run's best or last version on the unmodified tasks.

Scores are success rates, or else returns: on unseen start states and, where the suite has one, under its official
plan. The same command resumes, and skips finished runs.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import mtsac
from benchmarks import measuring
from benchmarks.trainer_process import TrainerProcess
from mtsac.envs.task_set import TaskSet
from mtsac.errors import RunError
from mtsac.records.scores import Plan
from mtsac.store.files import write_file
from mtsac.store.run_folder import RunFolder

SOLVED = 0.9


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    name, seeds = arguments.name or Path(arguments.config).stem, {}
    for seed in arguments.seeds:
        overrides = [*arguments.set, f"seed={seed}"]
        plans = TaskSet(mtsac.load_config(arguments.config, [*overrides, "eval.final_scores=true"])).final_plans()
        folder = RunFolder(arguments.runs / name / f"seed-{seed}")
        measuring.tell(f"training in {folder.path}")
        command = arguments.config, folder.path, overrides, arguments.inline
        with _caches(arguments.cold), closing(TrainerProcess(*command)) as run:
            run.finish()
            cost = {"command_minutes": round(run.age / 60, 2), "peak_gigabytes": round(run.peak_bytes / 1e9, 2)}
        scores, rows = _stock_scores(folder.final if arguments.last else folder.best, plans), folder.read_evaluations()
        seeds[f"seed {seed}"] = figures = {
            **{kind: _value(score) for kind, score in scores.items()},
            "minutes_to_90": next((round(row.seconds / 60, 2) for row in rows if (row.success or 0) >= SOLVED), None),
            "env_steps": run.latest("env_steps"),
            **cost,
        }
        if arguments.curves:
            tasks = {task: [_value(scores[kind]["tasks"][task]) for kind in scores] for task in rows[0].tasks}
            record = {
                "config": arguments.config,
                "set": overrides,
                "last": arguments.last,
                "inline": arguments.inline,
                **figures,
                "tasks": tasks,
                "curve": measuring.curve(rows),
            }
            arguments.curves.mkdir(parents=True, exist_ok=True)
            write_file(arguments.curves / f"{name}-seed-{seed}.json", f"{json.dumps(record)}\n".encode())
    means = {f"mean_{kind}": round(statistics.mean(one[kind] for one in seeds.values()), 4) for kind in plans}
    to_90 = statistics.median(one["minutes_to_90"] or float("inf") for one in seeds.values())
    return means | {"median_minutes_to_90": to_90 if to_90 < float("inf") else None} | seeds


def _value(score: dict[str, Any]) -> float:
    return round(float(score["return"] if score["success"] is None else score["success"]), 4)


@contextmanager
def _caches(empty: bool) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as scratch:
        if empty:
            os.environ.update(MTSAC_CACHE=f"{scratch}/cache", TORCHINDUCTOR_CACHE_DIR=f"{scratch}/inductor")
        yield


def _stock_scores(checkpoint: Path, plans: dict[str, Plan]) -> dict[str, Any]:
    command = [sys.executable, "-m", "collectors.evaluate", "--checkpoint", str(checkpoint), "--stock", "--json"]
    command.append("--trust-imports")  # of the config that has just been trained
    workers = {
        kind: subprocess.Popen([*command, f"--episodes={plan.episodes}", f"--seed={plan.seed}"], stdout=subprocess.PIPE)
        for kind, plan in plans.items()
    }
    outputs = {kind: worker.communicate()[0] for kind, worker in workers.items()}
    if not all(outputs.values()):  # stock physics may round otherwise than the recorded score's, which exits with 1
        raise RunError(f"scoring {checkpoint} failed. The cause is above.")
    return {kind: json.loads(output) for kind, output in outputs.items()}


if __name__ == "__main__":
    parser = measuring.parser("learning", __doc__)
    parser.add_argument("--config", default="mt10.yaml", help="default: %(default)s")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4], metavar="SEED")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting")
    parser.add_argument("--last", action="store_true", help="score the last version, which no score has chosen")
    parser.add_argument("--inline", action="store_true", help="train in one process, on one core")
    parser.add_argument("--cold", action="store_true", help="start each run with nothing compiled")
    parser.add_argument("--name", help="of this experiment (default: the config's)")
    parser.add_argument("--runs", type=Path, default=Path("runs"), metavar="DIR", help="where its run folders go")
    parser.add_argument("--curves", type=Path, metavar="DIR", help="write each seed's figures and curve here")
    measuring.main(parser, measure)
