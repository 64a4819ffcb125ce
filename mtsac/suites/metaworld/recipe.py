"""The defaults of a run whose tasks are all Meta-World's."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from mtsac import machine
from mtsac.core.settings import ENDLESS, Acting, count_collected, is_off_policy
from mtsac.suites.metaworld.names import HORIZON

ANY_ALGORITHM = {
    "eval.max_steps": HORIZON,
    "eval.stop_at_success": True,
    "train.episode_steps": 160,  # most successes come sooner, and what follows them teaches little
}

FAST_SAC = {
    "policy.action_repeat": 4,
    "policy.features": "motion",
    "policy.normalize": False,  # standardised features learn these tasks more slowly
    "train.updates_per_step": 1 / 16,
    "train.balance": "success",
    "train.guided_share": 0.3,
    "train.pushed_share": 0.35,
    "train.final_learning_rate": 0.1,
    "sac.batch_size": 320,
    "sac.replay_size": 100_000,
    "sac.discount": 0.96,  # 0.99 for each simulator step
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
    "sac.success_weight": 20.0,
    "sac.rescale_extremes": False,  # its units are known
    "workers.chunk_episodes": 5,
    "workers.turn_steps": None,
}

STANDARD_SAC = {
    "policy.action_repeat": 1,
    "policy.features": "raw",
    "train.noise_hold": 4.0,
    "sac.discount": 0.99,
    "sac.n_step": 8,
    "sac.replay_size": 200_000,
    "workers.chunk_episodes": 10,
}

WITH_CAMERAS = {
    "policy.normalize": True,
    "network.hidden": [256, 256],
    "train.updates_per_step": 1 / 8,
    "train.guided_share": 0.0,
    "train.save_every_seconds": 600.0,  # replay is gigabytes
    "sac.batch_size": 64,
    "workers.chunk_episodes": 2,
}

_FEW_DECISIONS = 30  # in a training episode
_STEPS_A_TASK = {"train.total_steps": 300_000, "train.warmup_steps": 1000, "eval.every_steps": 10_000}


def recipe(given: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = dict(ANY_ALGORITHM)
    settled = ChainMap(dict(given), defaults)  # a view, which follows the defaults as they are added
    if given.get("metaworld.goals") == "fixed":
        defaults["eval.episodes"] = 1  # further ones would repeat it exactly
    if cameras := given.get("metaworld.cameras"):
        defaults["policy.sees"] = [*cameras, "hand"]
        defaults["policy.image_size"] = max(given.get("metaworld.image_size", 0), Acting().image_size)
    if is_off_policy(given.get("algorithm")):
        tasks = count_collected(given["tasks"])
        defaults |= FAST_SAC | (STANDARD_SAC if given.get("metaworld.protocol") == "standard" else {})
        if given.get("metaworld.reward_version") == "sparse":
            defaults["sac.initial_temperature"] = 0.03  # or entropy would pay more than a far success
        elif settled["train.episode_steps"] / settled["policy.action_repeat"] <= _FEW_DECISIONS:
            defaults["sac.discount"] = 0.9  # dense rewards lead the way, and a near horizon is learned sooner
        defaults |= {key: steps * tasks for key, steps in _STEPS_A_TASK.items()}
        if given.get("train.max_minutes") is not None:
            defaults["train.total_steps"] = ENDLESS
        defaults["train.warmup_steps"] = min(defaults["train.warmup_steps"], settled["train.total_steps"] // 2)
        if machine.usable_cpus() in (2, 3):  # one collector leaves the learner idle for a third of its time
            defaults["workers.collectors"] = 1 if cameras else 2
        defaults |= WITH_CAMERAS if cameras else {}
    return defaults
