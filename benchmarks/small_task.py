"""Time whole commands on Pendulum, beside RLtools: at equal work, and until each has a return of -200.

Both have compiled what they need beforehand. A run's time includes starting Python and importing.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import mtsac
from benchmarks import measuring
from mtsac.errors import RunError, require_extra
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.run_folder import RunFolder

GOAL = -200
PENDULUM: dict[str, Any] = {"tasks": [{"gym": "Pendulum-v1"}]}
# RLtools' defaults. mtsac keeps its layer normalisation, which RLtools does not have.
EQUAL_WORK = PENDULUM | {
    "network": {"hidden": [64, 64], "critic_hidden": [64, 64]},
    "sac": {"batch_size": 100, "actor_every": 1},
    "train": {"total_steps": 10_000, "updates_per_step": 1, "warmup_steps": 100},
    "eval": {"episodes": 0},
}
TO_THE_GOAL = PENDULUM | {"train": {"stop_at": GOAL}}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    require_extra("this benchmark", "rltools", "peers")
    with tempfile.TemporaryDirectory() as scratch:
        for settings in (EQUAL_WORK, TO_THE_GOAL):
            _compile_update(settings, Path(tempfile.mkdtemp(dir=scratch)))
        _rltools(0)
        equal_work, to_the_goal = ({"mtsac": list[float](), "rltools": list[float]()} for _ in range(2))
        for seed in arguments.seeds:
            equal_work["mtsac"].append(train(EQUAL_WORK, seed, Path(scratch, f"equal-{seed}")))
            equal_work["rltools"].append(_rltools(seed))
            folder = RunFolder(Path(scratch, f"goal-{seed}"))
            to_the_goal["mtsac"].append(train(TO_THE_GOAL, seed, folder.path))
            best = read_checkpoint(folder.best)
            if not (best.evaluation and best.evaluation.mean_return >= GOAL):
                raise RunError(f"mtsac has not reached a return of {GOAL} on seed {seed}.")
            start_seeds = (best.plan.start(episode).reset_seed for episode in range(best.plan.episodes))
            to_the_goal["rltools"].append(_rltools(seed, GOAL, *start_seeds))
    return {
        name: {
            "seconds": times,
            "over_rltools": round(statistics.mean(times["mtsac"]) / statistics.mean(times["rltools"]), 2),
        }
        for name, times in (("equal_work", equal_work), ("to_the_goal", to_the_goal))
    }


def train(settings: dict[str, Any], seed: int, folder: Path) -> float:
    """Return the seconds of a whole `mtsac train` command."""
    config = folder.with_suffix(".yaml")
    config.write_text(json.dumps(settings))
    return measuring.seconds_of(
        sys.executable, "-m", "mtsac", "train", "--config", config, "--seed", seed, "--run-dir", folder
    )


def _compile_update(settings: dict[str, Any], folder: Path) -> None:
    """Leave in the cache the update that `mtsac train` will use. That update depends on the number of threads."""
    warming = {
        "train.total_steps": 10_000,
        "train.compile": True,
        "train.deterministic": True,  # such a run waits for the compiler, and has no spare threads
        "train.threads": mtsac.load_config(settings).train.most_threads,
    }
    mtsac.run(mtsac.load_config(settings, warming), folder, inline=True)


def _rltools(*arguments: int) -> float:
    return measuring.seconds_of(sys.executable, "-m", "benchmarks.rltools_run", *arguments)


if __name__ == "__main__":
    parser = measuring.parser("small_task", __doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5], metavar="SEED")
    measuring.main(parser, measure)
