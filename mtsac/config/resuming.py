"""Works out the settings of a resumed run, from its stored settings and the ones that the user gives now."""

from collections.abc import Mapping, Sequence
from typing import Any

from mtsac.config.computed import for_phases
from mtsac.config.conflicts import conflicts
from mtsac.config.defaults import defaults_for
from mtsac.envs.probe import TaskTraits
from mtsac.errors import InputError, suggest
from mtsac.settings import keys, privacy
from mtsac.settings.schema import A3cSettings, Config, OwnRecipe, Task


def is_fixed(key: str) -> bool:
    """Return whether a resumed run must keep the stored value of this setting."""
    return any(meta.extra for meta in keys.TYPES[key].__metadata__)


def resumed(stored: Config, asked: Config, where: str) -> Config:
    """Return the config of a resumed run. A setting that the user gives wins, and any other keeps its stored value.

    Refuse a change to a fixed setting. `where` names the run folder, for error messages.
    """
    merged = keys.build(_merge_settings(stored, asked, where))
    # If the run's private file is gone, some stored values are only placeholders. Those count as unchanged.
    old = keys.flatten(privacy.restore(stored, merged))
    new = keys.flatten(merged)
    stored_network = privacy.restore(stored, merged).network.canonical
    merged_network = merged.network.canonical
    for name in ("critic_hidden", "kwargs", "critic_kwargs"):  # writing out a default is no change
        if getattr(merged_network, name) == getattr(stored_network, name):
            new[f"network.{name}"] = old[f"network.{name}"]
    if old["tasks"] != new["tasks"]:
        given = keys.given(asked)
        new |= {key: value for key, value in for_phases(asked.tasks).items() if key not in given}
    _refuse_fixed_changes(old, new, where)

    config = keys.build(new)
    if conflict := next(conflicts(config), None):
        key, problem = conflict
        raise InputError(f"with the settings that {where} began with, '{key}' {problem}")
    # Only a run's first start takes heads from `train.init_from`, so a resumed run has only its stored heads.
    stored_heads = [name for name in stored.task_names if stored.held_out.get(name, name) == name]
    unchanged = [name for name, head in stored.held_out.items() if config.held_out.get(name) == head]
    require_heads(config, stored_heads, unchanged)
    return config


def _merge_settings(stored: Config, asked: Config, where: str) -> dict[str, Any]:
    """Return the stored settings by dotted key, overridden by the settings that the user gives now."""
    old = keys.flatten(stored)
    restored = privacy.restore(asked, stored)
    given = keys.given(restored)
    new = old | given | {"tasks": tasks_filled_from(stored, restored)}
    if _recipe_name(asked) == _recipe_name(stored):  # later edits to the recipe's file are ignored
        new["recipe"] = old["recipe"]
    elif "recipe" in given:
        raise InputError(
            f"{where} began with the recipe '{_recipe_name(stored)}', and keeps its values, so 'recipe: "
            f"{_recipe_name(asked)}' would have no effect. Put it back, or choose another --run-dir."
        )
    # The stored kwargs may have more entries than the user wrote, because upgrading an old run adds some.
    for key in given.keys() & {"network.kwargs", "network.critic_kwargs"}:
        new[key] = old[key] if given[key] is None else (old[key] or {}) | given[key]
    return new


def _refuse_fixed_changes(old: Mapping[str, Any], new: Mapping[str, Any], where: str) -> None:
    changes = []
    for key in old:
        if not is_fixed(key) or old[key] == new[key]:
            continue
        if key != "tasks":
            changes.append(f"'{key}' (was {privacy.scrub(old[key])}, is {privacy.scrub(new[key])})")
        elif not _starts_with_tasks(new[key], old[key]):
            changes.append("'tasks' (new ones may follow the old)")
    if changes:
        raise InputError(
            f"{where} holds a run with other settings, and its state or scores depend on {'; '.join(changes)}. "
            "Put them back, or choose another --run-dir."
        )


def with_new_reward_scale(config: Config, as_asked: Config, traits: Mapping[str, TaskTraits]) -> Config:
    """Compute A3C's reward scale again after the tasks have changed, unless the user has set it."""
    key = "a3c.reward_scale"
    if config.off_policy or key not in as_asked.defaults:
        return config
    scale = defaults_for(keys.given(as_asked) | {"tasks": config.tasks}, traits).get(key, A3cSettings().reward_scale)
    return keys.amended(config, {key: scale})


def require_heads(config: Config, trained: Sequence[str], settled: Sequence[str] = ()) -> None:
    """Refuse a held-out task that has no trained head to act in it.

    `trained` names the heads that earlier training provides. The tasks in `settled` have been checked before.
    """
    heads = [*trained, *(task.name for task in config.tasks if task.collect)]
    for name, head in config.held_out.items():
        if head not in heads and name not in settled:
            suggestion = suggest(head, heads) if head != name else ""
            raise InputError(
                f"task '{name}' is not collected, and there is no trained head '{head}' to act in it."
                f"{suggestion} Name one, as in 'as: {heads[0]}'."
            )


def _recipe_name(config: Config) -> str:
    return config.recipe.name if isinstance(config.recipe, OwnRecipe) else config.recipe


def _starts_with_tasks(entries: Sequence[dict[str, Any]], earlier: Sequence[dict[str, Any]]) -> bool:
    """Return whether the first `entries` are the `earlier` tasks. Their `collect` and `as` may differ."""
    ignored = {"collect": None, "as": None}
    return [entry | ignored for entry in entries[: len(earlier)]] == [entry | ignored for entry in earlier]


def tasks_filled_from(stored: Config, asked: Config) -> tuple[Task, ...]:
    """Return the tasks of `asked`, with the fields that the stored run filled in when it first made them."""
    known = {task.name: task for task in stored.tasks}
    return tuple(task.filled_from(known.get(task.name, task)) for task in asked.tasks)
