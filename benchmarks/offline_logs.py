"""Write a log of mixed quality for a Gymnasium task: equally many steps from five versions of one run.

The versions are the untrained policy, the run's best, and those nearest a quarter, a half and three quarters of the
best return. Each is recorded by `mtsac record --noise 0.1`.
"""

import math
import subprocess
import sys
from pathlib import Path

import mtsac
from mtsac.cli import common
from mtsac.store.checkpoint import read_checkpoint

_SOURCE_STEPS = 600_000
_PILOT_EPISODES = 20  # from which a version's episode length is estimated


def write_logs(task: str, out: Path, steps: int) -> list[Path]:
    """Train the source run and record it, unless `out` has that already. Return the five datasets, worst first."""
    datasets = [out / f"log-{place}" for place in range(5)]
    if all(dataset.exists() for dataset in datasets):
        return datasets
    for version, dataset in zip(_five_versions(task, out), datasets, strict=True):
        if not dataset.exists():
            pilot_steps = _record(version, dataset.with_suffix(".pilot"), _PILOT_EPISODES)
            _record(version, dataset, math.ceil(steps / len(datasets) / pilot_steps * _PILOT_EPISODES))
    return datasets


def _five_versions(task: str, out: Path) -> list[Path]:
    usual = {"tasks": [{"gym": task}], "eval": {"final_scores": False, "episodes": 3}}
    untrained = mtsac.run(mtsac.load_config(usual, ["train.total_steps=2"]), out / "untrained", inline=True)
    keep_all = [f"train.total_steps={_SOURCE_STEPS}", "eval.every_steps=15000", "eval.keep_top=100"]
    source = mtsac.run(mtsac.load_config(usual, keep_all), out / "source", inline=True)
    returns = {
        file: evaluation.mean_return
        for file in (source.run_dir / "top").glob("*.safetensors")
        if (evaluation := read_checkpoint(file).evaluation)
    }
    wanted = [share * max(returns.values()) for share in (0.25, 0.5, 0.75, 1.0)]
    return [untrained.final_file, *(min(returns, key=lambda file: abs(returns[file] - level)) for level in wanted)]


def _record(checkpoint: Path, out: Path, episodes: int) -> int:
    """Record so many episodes, and return their steps."""
    options = ["--checkpoint", str(checkpoint), "--episodes", str(episodes), "--noise", "0.1", "--out", str(out)]
    done = subprocess.run(
        [sys.executable, "-m", "collectors.record", *options], check=True, capture_output=True, text=True
    )
    return int(done.stdout.split()[1].replace(",", ""))


def main() -> None:
    parser = common.parser("benchmarks.offline_logs", __doc__)
    parser.add_argument("task", help="a Gymnasium id")
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=common.positive_int, default=300_000, help="in the whole log")
    arguments = parser.parse_args()
    write_logs(arguments.task, arguments.out, arguments.steps)


if __name__ == "__main__":
    common.use_one_thread()
    common.main(main)
