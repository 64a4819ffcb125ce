"""The settings of a run that is started again: its stored ones are the base."""

from mtsac.config.conflicts import conflicts
from mtsac.core import keys, privacy
from mtsac.core.settings import Config, Task
from mtsac.errors import InputError

# The stored state or the scores depend on these. A name ending in "." stands for its section.
FIXED_ON_RESUME = (
    "tasks", "demonstrations", "seed", "algorithm", "metaworld.reward_version", "metaworld.goals",
    "metaworld.goal_seed", "metaworld.protocol",
    "policy.", "network.", "train.init_from", "train.init_critics", "train.init_tasks",
    "sac.replay_size", "sac.discount", "sac.n_step", "sac.reward_scale",
    "sac.normalize_rewards", "sac.normalize_returns",
    "sac.rescale_extremes", "sac.critics", "sac.objective", "sac.gradient_rule", "sac.optimizer",
    "a3c.discount", "a3c.reward_scale", "a3c.optimizer", "eval.episodes", "eval.max_steps", "eval.stop_at_success",
)  # fmt: skip


def is_fixed(key: str) -> bool:
    return key in FIXED_ON_RESUME or key.partition(".")[0] + "." in FIXED_ON_RESUME


def resumed(stored: Config, asked: Config, where: str) -> Config:
    """A setting that was given wins, and any other keeps its stored value."""
    old, given = keys.flatten(stored), keys.given(privacy.restore(asked, stored))
    new = old | given | {"tasks": completed_like(stored, privacy.restore(asked, stored))}
    for key in given.keys() & {"network.kwargs", "network.critic_kwargs"}:
        new[key] = (old[key] or {}) | given[key] if given[key] is not None else old[key]
    # Without the run's private file, only their marks are known of some values.
    old = keys.flatten(privacy.restore(stored, keys.build(new)))
    new = keys.flatten(keys.build(new))
    if changes := [key for key in old if is_fixed(key) and old[key] != new[key]]:
        named = (
            "'tasks'" if key == "tasks" else f"'{key}' (was {privacy.scrub(old[key])}, is {privacy.scrub(new[key])})"
            for key in changes
        )
        raise InputError(
            f"{where} holds a run with other settings, and its state or scores depend on {'; '.join(named)}. "
            "Put them back, or choose another --run-dir."
        )
    config = keys.build(new)
    if conflict := next(conflicts(config), None):
        raise InputError("with the settings that {} began with, '{}' {}".format(where, *conflict))
    return config


def completed_like(stored: Config, asked: Config) -> tuple[Task, ...]:
    """The tasks that were asked for, with what the stored run has found out about them."""
    known = {task.name: task for task in stored.tasks}
    return tuple(task.filled_from(known.get(task.name, task)) for task in asked.tasks)
