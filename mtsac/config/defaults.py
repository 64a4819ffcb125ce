"""Defaults that follow the tasks, the algorithm, other settings or the machine."""

from typing import Any

from mtsac import machine
from mtsac.suites.task_set import builds_on_general_recipe, recipe_for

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


SAC = {
    "train.final_learning_rate": 0.1,
    "train.pushed_share": 0.35,
    "sac.n_step": 2,
    "sac.tau": 0.02,
    "sac.temperature_learning_rate": 2e-3,
    "sac.target_entropy": 0.0,
    "sac.entropy_decline": 1.2,
    "sac.success_weight": 20.0,
}

_STEPS_A_TASK = 500_000
_WANTED_UPDATES, _UPDATES_A_DECISION = 50_000, (0.1, 0.5)  # a small budget of steps gets more updates for each
_ENDLESS = 10**12


def defaults_for(given: dict[str, Any]) -> dict[str, Any]:
    """`given` holds the user's settings by dotted key, `tasks` among them."""
    cpus = machine.usable_cpus()
    defaults: dict[str, Any] = {
        "seed": 0,
        "algorithm": "sac",
        "metaworld.goal_seed": given.get("seed", 0),
        "workers.collectors": min(max(cpus // 2, 1), 8),
        "workers.evaluators": min(max(cpus // 4, 1), 4),
        "train.threads": min(max(cpus // 4, 1), 4),
    }
    if given.get("workers.ray_address"):
        defaults["workers.bind"] = "0.0.0.0"  # that cluster's nodes have to reach the trainer
    suites = recipe_for(given)
    if given.get("algorithm") == "a3c":
        return defaults | suites | A3C
    return defaults | (general_recipe(suites | given) if builds_on_general_recipe(given["tasks"]) else {}) | suites


def general_recipe(given: dict[str, Any]) -> dict[str, Any]:
    tasks, by_time = len(given["tasks"]), given.get("train.max_minutes") is not None
    steps = given.get("train.total_steps", _ENDLESS if by_time else _STEPS_A_TASK * tasks)
    fewest, most = (rate / given.get("policy.action_repeat", 1) for rate in _UPDATES_A_DECISION)
    rate = _within(_WANTED_UPDATES / steps, fewest, most)
    recipe = SAC | {
        "train.total_steps": steps,
        "train.updates_per_step": rate,
        "train.warmup_steps": _within(steps // 50, 1000 * tasks, 5000 * tasks),
        "eval.every_steps": _within(steps // 10, 5000 * tasks, 100_000 * tasks),
    }
    # Each of these gives way to a user who has made a choice of their own nearby.
    if by_time and "train.updates_per_step" not in given:
        recipe["train.spare_updates_per_step"] = most - rate
    if not given.keys() & {"network.hidden", "network.family"}:
        recipe["network.critic_hidden"] = [256, 256]
    if not given.keys() & {"sac.reward_scale", "sac.normalize_rewards"} and given.get("sac.normalize_returns", True):
        recipe |= {"sac.normalize_returns": True, "sac.initial_temperature": 0.01}
    return recipe


def _within(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
