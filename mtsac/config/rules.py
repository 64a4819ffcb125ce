"""Rules that span settings: which combinations work, and what may change when a run resumes."""

import re
from collections.abc import Iterator

from mtsac.core.keys import flatten
from mtsac.core.settings import Config
from mtsac.errors import suggest
from mtsac.suites.metaworld.names import HORIZON

FAMILIES = ("mlp", "multihead", "soft_modules")

# The stored state or the scores depend on these. A name ending in "." stands for its section.
FIXED_ON_RESUME = (
    "tasks", "seed", "algorithm", "metaworld.reward_version", "metaworld.goals", "metaworld.goal_seed",
    "policy.", "network.", "train.init_from", "sac.replay_size", "sac.discount", "sac.n_step", "sac.reward_scale",
    "sac.normalize_rewards", "a3c.discount", "a3c.reward_scale", "a3c.optimizer",
    "eval.episodes", "eval.max_steps", "eval.stop_at_success",
)  # fmt: skip


def conflicts(config: Config) -> Iterator[tuple[str, str]]:
    """Yield the key to blame and what is wrong with it."""
    train, family = config.train, config.network.family
    gym_tasks = [task.name for task in config.tasks if task.gym]
    if config.policy.features == "motion" and gym_tasks:
        yield "policy.features", f"'motion' needs Meta-World observations, and '{gym_tasks[0]}' has none. Use 'raw'."
    if not gym_tasks:
        for key, steps in (("train.episode_steps", train.episode_steps), ("eval.max_steps", config.eval.max_steps)):
            if steps > HORIZON:
                yield key, f"is {steps}, but Meta-World ends episodes after {HORIZON} steps. Lower it."
    if family not in FAMILIES and not re.fullmatch(r"[\w.]+:[\w.]+", family):
        yield "network.family", f"must be one of {', '.join(FAMILIES)}, or 'module:Class'.{suggest(family, FAMILIES)}"
    if family in FAMILIES and config.network.kwargs:
        yield "network.kwargs", f"is for your own network, and '{family}' is built in. Remove it."
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", train.device):
        yield "train.device", f"must be auto, cpu, cuda or cuda:N, not '{train.device}'."
    if config.workers.ray_address and config.workers.launcher != "ray":
        yield "workers.ray_address", "has no effect without 'workers.launcher: ray'. Set that too."
    if train.deterministic and config.workers.collectors == 0:
        yield "workers.collectors", "is 0, but 'train.deterministic' needs a known number of collectors."
    if config.algorithm == "sac":
        if train.updates_per_step == 0:
            yield "train.updates_per_step", "is 0, so nothing would be learned. Try 0.1."
        if train.max_debt < config.sac.actor_every:
            yield (
                "train.max_debt",
                (
                    f"would deadlock: collectors would wait before the learner owes a round of "
                    f"{config.sac.actor_every} updates ('sac.actor_every'). Raise it."
                ),
            )
    else:
        if config.workers.chunk_episodes != 1:
            yield "workers.chunk_episodes", "is for SAC: an A3C worker steps one episode at a time. Remove it."
        for key in ("policy.normalize", "train.warmup_steps", "train.updates_per_step", "train.guided_share"):
            if flatten(config)[key]:
                yield key, "is for SAC: under A3C the trainer gets gradients, not transitions. Remove it."


def incomparable_changes(before: Config, after: Config) -> list[str]:
    old, new = flatten(before), flatten(after)
    fixed = [key for key in old if key in FIXED_ON_RESUME or key.partition(".")[0] + "." in FIXED_ON_RESUME]
    return [
        "'tasks'" if key == "tasks" else f"'{key}' (was {old[key]}, is {new[key]})"
        for key in fixed
        if old[key] != new[key]
    ]
