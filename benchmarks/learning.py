"""Train a config with several seeds, and score each run's best or last weights on the unmodified tasks.

A score is a success rate, or a return if the tasks report no success. It is measured on unseen start states, and also
under the suite's official plan if there is one. Running the command again resumes it, and skips the finished runs.
"""

import argparse
import json
import math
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
    name = arguments.name or Path(arguments.config).stem
    seeds = {}
    for seed in arguments.seeds:
        overrides = [*arguments.set, f"seed={seed}"]
        plans = TaskSet(mtsac.load_config(arguments.config, [*overrides, "eval.final_scores=true"])).final_plans()
        seeds[f"seed {seed}"] = _measure_run(arguments, name, seed, overrides, plans)
    means = {f"mean_{kind}": round(statistics.mean(run[kind] for run in seeds.values()), 4) for kind in plans}
    minutes = statistics.median(run["minutes_to_90"] or math.inf for run in seeds.values())
    return means | {"median_minutes_to_90": minutes if minutes < math.inf else None} | seeds


def _measure_run(
    arguments: argparse.Namespace, name: str, seed: int, overrides: list[str], plans: dict[str, Plan]
) -> dict[str, Any]:
    """Train and score one run, and return its figures. With --curves, also write them and its curve to a file."""
    folder = RunFolder(arguments.runs / name / f"seed-{seed}")
    measuring.tell(f"training in {folder.path}")
    command = arguments.config, folder.path, overrides, arguments.inline
    with _caches(arguments.cold), closing(TrainerProcess(*command)) as run:
        run.finish()
        cost = {"command_minutes": round(run.age / 60, 2), "peak_gigabytes": round(run.peak_bytes / 1e9, 2)}
    scores = _stock_scores(folder.final if arguments.last else folder.best, plans)
    evaluations = folder.read_evaluations()
    solved_minutes = (round(row.seconds / 60, 2) for row in evaluations if (row.success or 0) >= SOLVED)
    figures = {
        **{kind: _value(score) for kind, score in scores.items()},
        "minutes_to_90": next(solved_minutes, None),
        "env_steps": run.latest("env_steps"),
        **cost,
    }
    if arguments.curves:
        record = {
            "config": arguments.config,
            "set": overrides,
            "last": arguments.last,
            "inline": arguments.inline,
            **figures,
            "tasks": {task: [_value(scores[kind]["tasks"][task]) for kind in scores] for task in evaluations[0].tasks},
            "curve": measuring.curve(evaluations),
        }
        arguments.curves.mkdir(parents=True, exist_ok=True)
        write_file(arguments.curves / f"{name}-seed-{seed}.json", f"{json.dumps(record)}\n".encode())
    return figures


def _value(score: dict[str, Any]) -> float:
    """Return a score's success rate, or its return if it has no success rate."""
    return round(float(score["return"] if score["success"] is None else score["success"]), 4)


@contextmanager
def _caches(empty: bool) -> Iterator[None]:
    """With `empty`, point the runs that start inside the block at empty compiler caches."""
    with tempfile.TemporaryDirectory() as scratch:
        if empty:
            os.environ.update(MTSAC_CACHE=f"{scratch}/cache", TORCHINDUCTOR_CACHE_DIR=f"{scratch}/inductor")
        yield


def _stock_scores(checkpoint: Path, plans: dict[str, Plan]) -> dict[str, Any]:
    """Score a checkpoint under each plan on the suite's own unmodified tasks, with all the plans in parallel."""
    command = [sys.executable, "-m", "collectors.evaluate", "--checkpoint", str(checkpoint), "--stock", "--json"]
    command.append("--trust-imports")  # the modules are those of the config that was just trained
    workers = {
        kind: subprocess.Popen([*command, f"--episodes={plan.episodes}", f"--seed={plan.seed}"], stdout=subprocess.PIPE)
        for kind, plan in plans.items()
    }
    outputs = {kind: worker.communicate()[0] for kind, worker in workers.items()}
    # The exit status is ignored: it is 1 whenever the unmodified tasks do not repeat the recorded score exactly.
    if not all(outputs.values()):
        raise RunError(f"scoring {checkpoint} failed. The cause is above.")
    return {kind: json.loads(output) for kind, output in outputs.items()}


if __name__ == "__main__":
    parser = measuring.parser("learning", __doc__)
    parser.add_argument("--config", default="mt10.yaml", help="default: %(default)s")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4], metavar="SEED")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting")
    parser.add_argument("--last", action="store_true", help="score the last weights instead of the best")
    parser.add_argument("--inline", action="store_true", help="train in one process, on one core")
    parser.add_argument("--cold", action="store_true", help="start each run with nothing compiled")
    parser.add_argument("--name", help="the experiment's name (default: the config's)")
    parser.add_argument("--runs", type=Path, default=Path("runs"), metavar="DIR", help="where the runs go")
    parser.add_argument("--curves", type=Path, metavar="DIR", help="write each seed's figures and curve here")
    measuring.main(parser, measure)
