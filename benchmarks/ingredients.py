"""What each ingredient of the fast recipe is worth: short runs of one config, each with one switched off.

Only a run's last version is scored, so no score gains from a choice among versions. Finished runs are not repeated.
"""

import argparse
import json
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import mtsac
from benchmarks import measuring
from benchmarks.trainer_process import TrainerProcess, assignments
from benchmarks.turns import warm_the_cache

WITHOUT: dict[str, dict[str, Any]] = {
    "nothing": {},
    "held-actions": {"policy.action_repeat": 1, "sac.discount": 0.99},  # the same horizon in simulator steps
    "motion-features": {"policy.features": "raw"},
    "layer-norm": {"network.layer_norm": False},
    "wide-networks": {"network.hidden": [128, 128], "train.updates_per_step": 1 / 16},  # at the same steps a second
    "short-episodes": {"train.episode_steps": 500},
    "balance": {"train.balance": "even"},
    "guides": {"train.guided_share": 0},
    "high-entropy": {"sac.target_entropy": -1, "sac.entropy_decline": 0},
    "entropy-decline": {"sac.entropy_decline": 0},
    "learning-rate-decline": {"train.final_learning_rate": 1},
    "two-step-returns": {"sac.n_step": 1},
    "mean-of-critics": {"sac.twin_value": "min"},
    "huber-loss": {"sac.critic_loss": "mse"},
    "reward-normalising": {"sac.normalize_rewards": False},
}
LAST_VERSION_ONLY = {"eval.every_steps": 10**15, "eval.episodes": 20, "eval.final_scores": False}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    figures = {}
    for ingredient in arguments.without:
        budget = {"train.max_minutes": arguments.minutes, "seed": arguments.seed}
        overrides = [*arguments.set, *assignments(WITHOUT[ingredient] | LAST_VERSION_ONLY | budget)]
        with tempfile.TemporaryDirectory() as scratch:  # or some runs would spend a minute of theirs on compiling
            warm_the_cache(mtsac.load_config(arguments.config, overrides), Path(scratch))
        name = f"{Path(arguments.config).stem}-without-{ingredient}-seed-{arguments.seed}"
        measuring.tell(f"training in {arguments.runs / name}")
        with closing(TrainerProcess(arguments.config, arguments.runs / name, overrides)) as run:
            run.finish()
        score = run.folder.read_evaluations()[-1]
        figures[ingredient] = {"success": round(score.success or 0, 4), "env_steps": score.env_steps}
        if arguments.records:
            tasks = {task: result.success for task, result in score.tasks.items()}
            record = {"config": arguments.config, "set": overrides, **figures[ingredient], "tasks": tasks}
            arguments.records.mkdir(parents=True, exist_ok=True)
            (arguments.records / f"{name}.json").write_text(json.dumps(record) + "\n")
    return {"without": figures}


if __name__ == "__main__":
    parser = measuring.parser("ingredients", __doc__)
    parser.add_argument("--config", default="mt25.yaml", help="default: %(default)s")
    parser.add_argument(
        "--without", nargs="+", choices=WITHOUT, default=list(WITHOUT), metavar="NAME", help="any of: %(choices)s"
    )
    parser.add_argument("--minutes", type=float, default=8, help="of each run (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting in all")
    parser.add_argument("--runs", type=Path, default=Path("runs"), metavar="DIR", help="where the run folders go")
    parser.add_argument("--records", type=Path, metavar="DIR", help="write each run's figures here")
    measuring.main(parser, measure)
