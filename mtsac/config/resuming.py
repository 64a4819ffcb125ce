"""The settings of a run that is started again: its stored ones are the base."""

from mtsac.config.conflicts import conflicts
from mtsac.core import keys, privacy
from mtsac.core.settings import Config, Task
from mtsac.errors import InputError


def is_fixed(key: str) -> bool:
    return any(meta.extra for meta in keys.TYPES[key].__metadata__)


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
