"""Chooses a run's recipe, and builds the run's defaults from layers of values.

The values are in `recipes/`, and the formulas are in `computed.py`. A default may depend on the tasks, on what the run
is given, on the budget, on the algorithm's declared defaults and on the machine. It never depends on the user's
override of another learning setting. The discount is the only exception: its horizon is stated in simulator steps, so
it is converted by `policy.action_repeat`.

Two arguments recur. `given` maps dotted keys to the user's settings, and includes `tasks`. `traits` maps each task's
name to what was found by making the task. It is empty until the tasks are made.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mtsac.config import computed
from mtsac.config.recipe_files import Layer, read_addition, read_shipped
from mtsac.envs.probe import TaskTraits
from mtsac.envs.task_set import suite_class
from mtsac.extensions import plugins
from mtsac.records.spec import PolicySpec
from mtsac.settings import keys
from mtsac.settings.removed import UPGRADE_STEPS
from mtsac.settings.schema import Config, OwnRecipe, Task, algorithm_of, is_off_policy

_SUITES_WITH_A_RECIPE = "metaworld", "dmc", "external"  # each recipe has its suite's name
# The run's situation: the prefixes of the user's settings that shipped defaults may depend on.
# `computed.py` sees none of the user's other settings.
_SITUATION = (
    "tasks", "metaworld.", "demonstrations", "train.teacher", "policy.base", "algorithm", "seed",
    "train.total_steps", "train.max_minutes", "train.stop_at", "workers.ray_address",
)  # fmt: skip


def defaults_for(given: dict[str, Any], traits: Mapping[str, TaskTraits]) -> dict[str, Any]:
    """Return the defaults of a run, by dotted key."""
    return _merged(layers_for(given, traits))


def layers_for(given: dict[str, Any], traits: Mapping[str, TaskTraits]) -> list[Layer]:
    """List the layers of a run's defaults. A later layer overrides an earlier one."""
    tasks = given["tasks"]
    own_recipe = _own_recipe(given)
    phases = Layer("the tasks' phases", computed.for_phases(tasks))
    stated = phases.values | own_recipe.values | given
    situation = {key: value for key, value in stated.items() if key.startswith(_SITUATION)}
    recipe_name = shipped_recipe_name(given)
    algorithm = algorithm_of(situation)
    off_policy = is_off_policy(algorithm)

    expert_additions = list(_additions_for_experts(recipe_name, situation, traits)) if off_policy else []
    written_layers = [
        *read_shipped(recipe_name),
        *map(read_addition, _additions_for_tasks(recipe_name, situation, traits)),
        _declared_by_suite(stated),
        *map(read_addition, expert_additions),
        _declared_by_algorithm(algorithm),
        phases,
        Layer("the sizes of the tasks' observations and rewards", computed.for_units(tasks, traits, off_policy)),
        own_recipe,
    ]
    recipe = _merged(written_layers) | situation
    computed_layers = list(_computed_layers(recipe_name, recipe, traits))
    if "demonstrations" in expert_additions:
        is_sparse = "demonstrations_with_sparse_rewards" in expert_additions
        computed_layers.append(Layer("the demonstrations and the budget", computed.offline_updates(recipe, is_sparse)))
    defaults_so_far = _merged(computed_layers) | recipe
    if _builds_on_general(recipe_name) and computed.suits_categorical_critics(defaults_so_far, traits):
        # The general recipe is the first layer. These additions go right after it, so that `dmc` overrides them too.
        written_layers[1:1] = map(read_addition, _additions_for_large_tasks(situation))
    # The user's action repeat converts the discount only after the critics are chosen, so it cannot change that choice.
    if "policy.action_repeat" in given and _builds_on_general(recipe_name):
        computed_layers.append(_discount_layer(traits, given["policy.action_repeat"]))
    # The computed layers come first, so that a formula never replaces a value that a file states.
    return computed_layers + written_layers


def shipped_recipe_name(given: Mapping[str, Any]) -> str:
    """Name the shipped recipe that a run uses, or that the user's own recipe builds on."""
    chosen = _chosen_recipe(given)
    name = chosen.base if isinstance(chosen, OwnRecipe) else chosen
    if name:
        return name
    if not is_off_policy(algorithm_of(_own_recipe(given).values | dict(given))):
        return "a3c"
    suite = _shared_suite(given["tasks"])
    return suite if suite in _SUITES_WITH_A_RECIPE else "general"


def stated_settings(config: Config) -> dict[str, Any]:
    """Return the settings that the user has stated, in the config or in a recipe of their own."""
    given = keys.given(config)
    return _own_recipe(given).values | given


def has_default_replay_size(config: Config) -> bool:
    """Return whether the user has left `sac.replay_size` unstated, so that a new run may fit it to the memory.

    Pass the config as it was loaded. A settled config no longer knows which of its values are defaults.
    """
    return "sac.replay_size" not in stated_settings(config)


def with_history_of(parent: PolicySpec, config: Config) -> Config:
    """Return the config with the history of the policy that it starts from, unless the user has stated one."""
    if "policy.history" in stated_settings(config):
        return config
    return keys.build(keys.given(config) | {"policy.history": parent.acting.history}, config.defaults)


def _additions_for_tasks(
    recipe_name: str, situation: Mapping[str, Any], traits: Mapping[str, TaskTraits]
) -> Iterator[str]:
    """Name the files in `recipes/additions/` that apply because of the tasks."""
    suite = _shared_suite(situation["tasks"])
    if any(task.is_external for task in situation["tasks"]):
        yield "some_external"
    if suite == "external":
        yield "all_external"
    if suite == "vector":
        yield "all_batched"
    if recipe_name != "a3c":
        if any(task.has_goals for task in traits.values()):
            yield "some_goals"
        if _all_have_goals(traits):
            yield "all_goals"
    if _builds_on_general(recipe_name) and traits and not computed.most_joints(traits):
        yield "all_discrete"
    if suite == "metaworld":
        yield "metaworld_episodes"
        if situation.get("metaworld.goals") == "fixed":
            yield "metaworld_fixed_goals"
    if recipe_name == "metaworld":
        if situation.get("metaworld.protocol") == "standard":
            yield "metaworld_standard"
        if situation.get("metaworld.reward_version") == "sparse":
            yield "metaworld_sparse"
        if situation.get("metaworld.cameras"):
            yield "metaworld_cameras"


def _additions_for_large_tasks(situation: Mapping[str, Any]) -> Iterator[str]:
    """Name the files in `recipes/additions/` that apply to a run whose large task suits categorical critics."""
    yield "large_tasks"
    if sum(bool(task.collect) for task in situation["tasks"]) == 1:
        yield "one_large_task"


def _additions_for_experts(
    recipe_name: str, situation: Mapping[str, Any], traits: Mapping[str, TaskTraits]
) -> Iterator[str]:
    """Name the files in `recipes/additions/` that apply because the run has demonstrations, a teacher or a base."""
    if situation.get("demonstrations"):
        yield "demonstrations"
        if _all_have_goals(traits):
            yield "demonstrations_with_goals"
        if situation.get("train.total_steps") == 0:
            yield "offline"
        elif _builds_on_general(recipe_name) and _all_are_sparse_simulations(situation["tasks"], traits):
            yield "demonstrations_with_sparse_rewards"
    elif situation.get("train.teacher"):
        yield "teacher"
    if situation.get("policy.base"):
        yield "base"


def _computed_layers(recipe_name: str, recipe: Mapping[str, Any], traits: Mapping[str, TaskTraits]) -> Iterator[Layer]:
    """Apply the formulas of `computed.py`. `recipe` holds the recipe's own values and the run's situation."""
    yield Layer("the tasks and the algorithm", {"recipe": recipe_name})
    yield Layer("default", computed.top_level(recipe))
    yield Layer("the seed", {"metaworld.goal_seed": recipe.get("seed", 0)})
    yield Layer("the machine", computed.for_machine(recipe, is_metaworld=recipe_name == "metaworld"))
    yield Layer("the tasks' time limits", computed.episode_limits(traits))
    if _shared_suite(recipe["tasks"]) == "metaworld":
        yield Layer("the cameras", computed.for_metaworld_cameras(recipe))
    if recipe_name == "metaworld":
        yield Layer("the budget and the number of tasks", computed.metaworld_schedule(recipe))
    if _builds_on_general(recipe_name):
        yield _discount_layer(traits, recipe.get("policy.action_repeat", 1))
        yield Layer("the budget and the number of tasks", computed.general_schedule(recipe, traits))
    if recipe_name == "external":
        yield Layer("the number and length of the external tasks", computed.external_schedule(recipe))


def _builds_on_general(recipe_name: str) -> bool:
    return recipe_name not in ("metaworld", "a3c")


def _discount_layer(traits: Mapping[str, TaskTraits], action_repeat: int) -> Layer:
    return Layer("the tasks' time limits and the action repeat", computed.discount(traits, action_repeat))


def _declared_by_suite(stated: Mapping[str, Any]) -> Layer:
    """Ask the tasks' suite for its defaults. A suite sees all the settings that the user has stated."""
    if not (suite := _shared_suite(stated["tasks"])):
        return Layer("no suite")
    with plugins.blamed(f"the defaults of the suite '{suite}' cannot be used"):
        return Layer(f"suite {suite}", _with_types(suite_class(suite).defaults(stated)))


def _declared_by_algorithm(algorithm: str) -> Layer:
    if algorithm == "imitation":
        return read_addition("imitation")
    with plugins.blamed(f"the defaults of the algorithm '{algorithm}' cannot be used"):
        return Layer(f"algorithm {algorithm}", _with_types(plugins.declared(algorithm, "defaults", {})))


def _own_recipe(given: Mapping[str, Any]) -> Layer:
    """Return the values of the user's recipe file. The layer is empty if there is no such file."""
    if isinstance(chosen := _chosen_recipe(given), OwnRecipe):
        return Layer(f"recipe {chosen.path}", _with_types(chosen.settings))
    return Layer("no recipe of the user's own")


def _chosen_recipe(given: Mapping[str, Any]) -> str | OwnRecipe | None:
    return keys.convert("recipe", given["recipe"]) if "recipe" in given else None


def _shared_suite(tasks: Sequence[Task]) -> str:
    """Name the suite that all the tasks belong to. Return "" if they belong to several suites."""
    first, *others = {task.served_by for task in tasks}
    return "" if others else first


def _all_have_goals(traits: Mapping[str, TaskTraits]) -> bool:
    return bool(traits) and all(task.has_goals for task in traits.values())


def _all_are_sparse_simulations(tasks: Sequence[Task], traits: Mapping[str, TaskTraits]) -> bool:
    """Return whether every task is simulated, has no goals, and pays the same for each step while nothing happens."""
    is_sparse = (task.idle_reward is not None and not task.has_goals for task in traits.values())
    return bool(traits) and all(is_sparse) and not any(task.is_external for task in tasks)


def _with_types(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert each default to the type of its setting."""
    if "recipe" in values:
        raise ValueError("'recipe' is chosen by the config, and cannot be a default")
    if key := next((key for key in values if key in UPGRADE_STEPS), None):
        raise ValueError(f"'{key}' {UPGRADE_STEPS[key]}")
    return {key: keys.convert(key, value) for key, value in values.items()}


def _merged(layers: Iterable[Layer]) -> dict[str, Any]:
    return {key: value for layer in layers for key, value in layer.values.items()}
