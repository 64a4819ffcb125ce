"""Defaults that follow the tasks, the algorithm, other settings or the machine."""

from typing import Any

from mtsac.machine import usable_cpus
from mtsac.suites.metaworld.names import HORIZON

METAWORLD = {
    "eval.max_steps": HORIZON,
    "eval.stop_at_success": True,
    "train.episode_steps": 160,
}

# The fast recipe.
METAWORLD_SAC = {
    "policy.action_repeat": 4,
    "policy.features": "motion",
    "policy.normalize": False,  # standardised features learn these tasks more slowly
    "train.updates_per_step": 1 / 16,
    "train.balance": "success",
    "train.guided_share": 0.3,
    "train.final_learning_rate": 0.1,
    "sac.batch_size": 320,
    "sac.replay_size": 100_000,
    "sac.discount": 0.96,
    "sac.n_step": 2,
    "sac.actor_learning_rate": 1.5e-3,
    "sac.critic_learning_rate": 1.5e-3,
    "sac.temperature_learning_rate": 2e-3,
    "sac.target_entropy": 0.25,
    "sac.entropy_decline": 0.85,
    "sac.tau": 0.02,
    "sac.twin_value": "mean",
    "sac.critic_loss": "huber",
    "sac.normalize_rewards": True,
    "workers.chunk_episodes": 5,
}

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
    cpus = usable_cpus()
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
    sac = given.get("algorithm", "sac") == "sac"
    if all(task.gym is None for task in tasks):
        defaults |= METAWORLD
        if given.get("metaworld.goals") == "fixed":
            defaults["eval.episodes"] = 1  # further ones would repeat it exactly
        if sac:
            defaults |= METAWORLD_SAC
            if cpus in (2, 3):  # one collector leaves the learner idle for a third of its time
                defaults["workers.collectors"] = 2
            defaults["train.total_steps"] = 300_000 * len(tasks)
            defaults["eval.every_steps"] = 10_000 * len(tasks)
    return defaults if sac else defaults | A3C
