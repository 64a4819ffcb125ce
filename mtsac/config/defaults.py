"""Defaults that follow the tasks, the algorithm, other settings or the machine."""

from typing import Any

from mtsac import machine
from mtsac.suites.task_set import recipe_for

A3C = {
    "policy.normalize": False,
    "network.hidden": [64, 64],
    "train.total_steps": 1_000_000,
    "train.warmup_steps": 0,
    "train.updates_per_step": 0,
    "train.publish_every": 1,
    "workers.chunk_episodes": 1,
    "eval.every_steps": 20_000,
}


def defaults_for(given: dict[str, Any]) -> dict[str, Any]:
    """`given` holds the user's settings by dotted key, `tasks` among them."""
    tasks = given["tasks"]
    cpus = machine.usable_cpus()
    defaults: dict[str, Any] = {
        "seed": 0,
        "algorithm": "sac",
        "metaworld.goal_seed": given.get("seed", 0),
        "workers.collectors": min(max(cpus // 2, 1), 8),
        "workers.evaluators": min(max(cpus // 4, 1), 4),
        "train.threads": min(max(cpus // 4, 1), 4),
        "train.total_steps": 100_000 * len(tasks),
        "train.warmup_steps": 1000 * len(tasks),
        "eval.every_steps": 5000 * len(tasks),
    }
    if given.get("workers.ray_address"):
        defaults["workers.bind"] = "0.0.0.0"  # that cluster's nodes have to reach the trainer
    return defaults | recipe_for(given) | (A3C if given.get("algorithm") == "a3c" else {})
