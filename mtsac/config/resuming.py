"""The settings of a run that is started again: its stored ones are the base."""

from collections.abc import Mapping, Sequence
from typing import Any

from mtsac.config.computed import following_turns
from mtsac.config.conflicts import conflicts
from mtsac.config.defaults import defaults_for
from mtsac.envs.probe import TaskTraits
from mtsac.errors import InputError, suggest
from mtsac.settings import keys, privacy
from mtsac.settings.schema import A3cSettings, Config, OwnRecipe, Task


def is_fixed(key: str) -> bool:
    return any(meta.extra for meta in keys.TYPES[key].__metadata__)


def resumed(stored: Config, asked: Config, where: str) -> Config:
    """A setting that was given wins, and any other keeps its stored value."""
    old, given = keys.flatten(stored), keys.given(privacy.restore(asked, stored))
    new = old | given | {"tasks": completed_like(stored, privacy.restore(asked, stored))}
    if _recipe_name(asked) == _recipe_name(stored):  # a recipe file that has been edited since changes nothing
        new["recipe"] = old["recipe"]
    elif "recipe" in given:
        raise InputError(
            f"{where} began with the recipe '{_recipe_name(stored)}', and keeps its values, so 'recipe: "
            f"{_recipe_name(asked)}' would have no effect. Put it back, or choose another --run-dir."
        )
    for key in given.keys() & {"network.kwargs", "network.critic_kwargs"}:
        new[key] = (old[key] or {}) | given[key] if given[key] is not None else old[key]
    # Without the run's private file, only their marks are known of some values.
    old = keys.flatten(privacy.restore(stored, keys.build(new)))
    new = keys.flatten(keys.build(new))
    if old["tasks"] != new["tasks"]:
        new |= {key: value for key, value in following_turns(asked.tasks).items() if key not in given}
    if _begins_with(new["tasks"], old["tasks"]):
        old["tasks"] = new["tasks"]
    if changes := [key for key in old if is_fixed(key) and old[key] != new[key]]:
        named = (
            "'tasks' (new ones may follow the old)"
            if key == "tasks"
            else f"'{key}' (was {privacy.scrub(old[key])}, is {privacy.scrub(new[key])})"
            for key in changes
        )
        raise InputError(
            f"{where} holds a run with other settings, and its state or scores depend on {'; '.join(named)}. "
            "Put them back, or choose another --run-dir."
        )
    config = keys.build(new)
    if conflict := next(conflicts(config), None):
        raise InputError("with the settings that {} began with, '{}' {}".format(where, *conflict))
    # Only a run's first start takes heads from `init_from`.
    own = [name for name in stored.task_names if stored.held_out.get(name, name) == name]
    require_heads(config, own, [name for name, head in stored.held_out.items() if config.held_out.get(name) == head])
    return config


def with_new_reward_scale(config: Config, as_asked: Config, traits: Mapping[str, TaskTraits]) -> Config:
    """Derive A3C's reward scale again from tasks that have changed, unless the user has set it."""
    key = "a3c.reward_scale"
    if config.off_policy or key not in as_asked.defaults:
        return config
    scale = defaults_for(keys.given(as_asked) | {"tasks": config.tasks}, traits).get(key, A3cSettings().reward_scale)
    return keys.amended(config, {key: scale})


def require_heads(config: Config, trained: Sequence[str], settled: Sequence[str] = ()) -> None:
    """For each task that is not collected, other than the `settled` ones."""
    heads = [*trained, *(task.name for task in config.tasks if task.collect)]
    for name, head in config.held_out.items():
        if head not in heads and name not in settled:
            raise InputError(
                f"task '{name}' is not collected, and there is no trained head '{head}' to act in it."
                f"{suggest(head, heads) * (head != name)} Name one, as in 'as: {heads[0]}'."
            )


def _recipe_name(config: Config) -> str:
    return config.recipe.name if isinstance(config.recipe, OwnRecipe) else config.recipe


def _begins_with(entries: Sequence[dict[str, Any]], earlier: Sequence[dict[str, Any]]) -> bool:
    """Each may be collected at other times."""
    free = {"collect": None, "as": None}
    return [entry | free for entry in entries[: len(earlier)]] == [entry | free for entry in earlier]


def completed_like(stored: Config, asked: Config) -> tuple[Task, ...]:
    """The tasks that were asked for, with what the stored run has found out about them."""
    known = {task.name: task for task in stored.tasks}
    return tuple(task.filled_from(known.get(task.name, task)) for task in asked.tasks)
