"""Chooses a run's recipe, and layers its defaults. The values are in `recipes/`, and the formulas in `computed.py`.

A default may depend on the tasks, on what the run is given, on the budget, on the algorithm's declared defaults and on
the machine. It never depends on the user's override of another learning setting. The one exception is the discount,
whose horizon is in simulator steps, and is converted by `policy.action_repeat`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mtsac.config import computed
from mtsac.config.recipe_files import Layer, read_addition, read_shipped
from mtsac.envs.probe import TaskTraits
from mtsac.envs.task_set import suite_class
from mtsac.extensions import plugins
from mtsac.settings import keys
from mtsac.settings.schema import Config, OwnRecipe, Task, algorithm_of, is_off_policy

_RECIPE_OF_SUITE = {"metaworld": "metaworld", "dmc": "dmc", "external": "external"}
# The user's settings that shipped defaults may follow. `computed.py` sees no others.
_SITUATION = (
    "tasks", "metaworld.", "demonstrations", "train.teacher", "algorithm", "seed", "train.total_steps",
    "train.max_minutes", "eval.episodes", "workers.ray_address",
)  # fmt: skip


def defaults_for(given: dict[str, Any], traits: Mapping[str, TaskTraits]) -> dict[str, Any]:
    """Return the defaults of a run, by dotted key. The arguments are those of `layers_for`."""
    return _merged(layers_for(given, traits))


def layers_for(given: dict[str, Any], traits: Mapping[str, TaskTraits]) -> list[Layer]:
    """List the layers of a run's defaults. A later layer overrides an earlier one.

    `given` holds the user's settings by dotted key, `tasks` among them. `traits` is empty until the tasks are made.
    """
    tasks, own = given["tasks"], _own_recipe(given)
    turns = Layer("the tasks' turns", computed.following_turns(tasks))
    stated = turns.values | own.values | given
    situation = {key: value for key, value in stated.items() if key.startswith(_SITUATION)}
    name, off_policy = shipped_recipe_name(given), is_off_policy(algorithm_of(situation))

    written = [
        *read_shipped(name),
        *map(read_addition, _additions_for_tasks(name, situation, traits)),
        _declared_by_suite(stated),
        *map(read_addition, _additions_for_help(situation, traits) if off_policy else ()),
        _declared_by_algorithm(algorithm_of(situation)),
        turns,
        Layer("the sizes of the tasks' observations and rewards", computed.for_units(tasks, traits, off_policy)),
        own,
    ]
    recipe = _merged(written) | situation
    # Computed values come first, so that a value that a file states is never replaced by a formula.
    layers = [
        Layer("the tasks and the algorithm", {"recipe": name}),
        *_computed(name, recipe, traits, given.get("policy.action_repeat")),
    ]
    if computed.suits_categorical_critics(_merged(_computed(name, recipe, traits)) | recipe, traits):
        layers.append(read_addition("many_joints"))
    return layers + written


def shipped_recipe_name(given: Mapping[str, Any]) -> str:
    """Name the shipped recipe that a run uses, or that the user's own recipe builds on."""
    chosen = _chosen_recipe(given)
    if name := chosen.base if isinstance(chosen, OwnRecipe) else chosen:
        return name
    if not is_off_policy(algorithm_of(_own_recipe(given).values | dict(given))):
        return "a3c"
    return _RECIPE_OF_SUITE.get(_shared_suite(given["tasks"]), "general")


def stated_settings(config: Config) -> dict[str, Any]:
    """Return the settings that the user has stated, in the config or in a recipe of their own."""
    given = keys.given(config)
    return _own_recipe(given).values | given


def _additions_for_tasks(name: str, situation: Mapping[str, Any], traits: Mapping[str, TaskTraits]) -> Iterator[str]:
    suite = _shared_suite(situation["tasks"])
    if any(task.is_external for task in situation["tasks"]):
        yield "some_external"
    if suite == "external":
        yield "all_external"
    if suite == "vector":
        yield "all_batched"
    if name != "a3c" and any(one.has_goals for one in traits.values()):
        yield "some_goals"
    if name != "a3c" and _all_have_goals(traits):
        yield "all_goals"
    if suite == "metaworld":
        yield "metaworld_episodes"
    if suite == "metaworld" and situation.get("metaworld.goals") == "fixed":
        yield "metaworld_fixed_goals"
    if name == "metaworld" and situation.get("metaworld.protocol") == "standard":
        yield "metaworld_standard"
    if name == "metaworld" and situation.get("metaworld.reward_version") == "sparse":
        yield "metaworld_sparse"
    if name == "metaworld" and situation.get("metaworld.cameras"):
        yield "metaworld_cameras"


def _additions_for_help(situation: Mapping[str, Any], traits: Mapping[str, TaskTraits]) -> Iterator[str]:
    if situation.get("demonstrations"):
        yield "demonstrations"
        if _all_have_goals(traits):
            yield "demonstrations_with_goals"
    elif situation.get("train.teacher"):
        yield "teacher"


def _computed(
    name: str, recipe: Mapping[str, Any], traits: Mapping[str, TaskTraits], action_repeat: int | None = None
) -> Iterator[Layer]:
    """Compute values from `recipe`, which holds the recipe's own values and the run's situation."""
    yield Layer("default", computed.top_level(recipe))
    yield Layer("the seed", {"metaworld.goal_seed": recipe.get("seed", 0)})
    yield Layer("the machine", computed.for_machine(recipe, is_metaworld=name == "metaworld"))
    yield Layer("the tasks' time limits", computed.episode_limits(traits))
    if _shared_suite(recipe["tasks"]) == "metaworld":
        yield Layer("the cameras", computed.for_metaworld_cameras(recipe))
    if name == "metaworld":
        yield Layer("the budget and the number of tasks", computed.metaworld_schedule(recipe))
    elif name != "a3c":
        action_repeat = action_repeat or recipe.get("policy.action_repeat", 1)
        yield Layer("the tasks' time limits and the action repeat", computed.discount(traits, action_repeat))
        yield Layer("the budget and the number of tasks", computed.general_schedule(recipe))
    if name == "external":
        yield Layer("the number and length of the external tasks", computed.external_schedule(recipe))


def _declared_by_suite(stated: Mapping[str, Any]) -> Layer:
    """Ask the tasks' suite for its defaults. A user's suite sees all of that user's settings."""
    if not (suite := _shared_suite(stated["tasks"])):
        return Layer("no suite")
    with plugins.blamed(f"the defaults of the suite '{suite}' cannot be used"):
        return Layer(f"suite {suite}", _converted(suite_class(suite).defaults(stated)))


def _declared_by_algorithm(algorithm: str) -> Layer:
    if algorithm == "imitation":
        return read_addition("imitation")
    with plugins.blamed(f"the defaults of the algorithm '{algorithm}' cannot be used"):
        return Layer(f"algorithm {algorithm}", _converted(plugins.declared(algorithm, "defaults", {})))


def _own_recipe(given: Mapping[str, Any]) -> Layer:
    if isinstance(chosen := _chosen_recipe(given), OwnRecipe):
        return Layer(f"recipe {chosen.path}", _converted(chosen.settings))
    return Layer("no recipe of the user's own")


def _chosen_recipe(given: Mapping[str, Any]) -> str | OwnRecipe | None:
    return keys.convert("recipe", given["recipe"]) if "recipe" in given else None


def _shared_suite(tasks: Sequence[Task]) -> str:
    """Name the suite of all the tasks. Tasks of several suites give an empty name."""
    first, *others = {task.served_by for task in tasks}
    return "" if others else first


def _all_have_goals(traits: Mapping[str, TaskTraits]) -> bool:
    return bool(traits) and all(one.has_goals for one in traits.values())


def _converted(values: Mapping[str, Any]) -> dict[str, Any]:
    if "recipe" in values:
        raise ValueError("'recipe' is chosen by the config, and cannot be a default")
    return {key: keys.convert(key, value) for key, value in values.items()}


def _merged(layers: Iterable[Layer]) -> dict[str, Any]:
    return {key: value for layer in layers for key, value in layer.values.items()}
