"""Rank the methods of benchmarks/methods.yaml on MT10, by the official score of each run's last weights.

Each seed is one sweep over all the methods, and its scores go into one file. A seed whose file exists is not run again,
so seeds can be run separately. A method is ahead of another if their 95% intervals over the seeds do not overlap.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measuring
from mtsac.errors import RunError
from mtsac.reporting import statistics
from mtsac.reporting.runs import RunLog, read_runs

VARIANTS = Path(__file__).with_suffix(".yaml")
SWEEP = ["--config=mt10_standard.yaml", "--set=train.total_steps=1e6", f"--variants={VARIANTS}"]


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    seeds = [
        measuring.kept(arguments.curves / f"methods-seed-{seed}.json", _sweep, seed, arguments.runs / f"seed-{seed}")
        for seed in arguments.seeds
    ]
    return ranking({method: [seed[method] for seed in seeds] for method in seeds[0]})


def ranking(runs: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """Summarise each method's runs, one for each seed, with the best method first."""
    scores = {
        method: np.array([list(run["tasks"].values()) for run in method_runs]) for method, method_runs in runs.items()
    }
    means = {method: statistics.mean(100 * matrix).within(0, 100) for method, matrix in scores.items()}
    order = sorted(means, key=lambda method: -means[method].value)
    return {
        method: {
            "official": round(means[method].value, 1),
            "interval": [end and round(end, 1) for end in means[method][1:]],
            "ahead_of": [other for other in order if _is_ahead(means[method], means[other])],
            "seeds": (100 * scores[method].mean(1)).round(1).tolist(),
            "minutes": round(float(np.mean([run["minutes"] for run in runs[method]])), 1),
        }
        for method in order
    }


def _is_ahead(estimate: statistics.Estimate, other: statistics.Estimate) -> bool:
    return estimate.low is not None and other.high is not None and estimate.low > other.high


def _sweep(seed: int, out: Path) -> dict[str | None, Any]:
    """Train every method with this seed, and return each run's figures by method."""
    command = [sys.executable, "-m", "mtsac.sweep", *SWEEP, f"--seeds={seed}", f"--out={out}"]
    if subprocess.run(command, stdout=sys.stderr).returncode:
        raise RunError(f"the sweep in {out} failed. The cause is above.")
    return {run.label: _figures(run) for run in read_runs([out])}


def _figures(run: RunLog) -> dict[str, Any]:
    return {
        "tasks": {task: score.success for task, score in run.last["official"].tasks.items()},
        "minutes": round(run.last["selected"].seconds / 60, 2),
        "curve": measuring.curve(run.evaluations),
    }


if __name__ == "__main__":
    parser = measuring.parser("methods", __doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5], metavar="SEED")
    parser.add_argument("--runs", type=Path, default=Path("runs/methods"), metavar="DIR", help="where the runs go")
    parser.add_argument("--curves", type=Path, default=Path("runs/methods"), metavar="DIR", help="where the scores go")
    measuring.main(parser, measure)
