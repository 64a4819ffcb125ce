"""Defaults that follow the tasks, the algorithm, other settings or the machine.

Each follows values, and never whether a key was given: to write a default out changes nothing.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mtsac import machine
from mtsac.core import keys, parts
from mtsac.core.settings import (
    ENDLESS,
    MAX_EPISODE_STEPS,
    Eval,
    Network,
    Task,
    algorithm_of,
    count_collected,
    is_off_policy,
    take_turns,
)
from mtsac.suites.probe import Traits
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

WITH_DEMONSTRATIONS = {
    "train.warmup_steps": 0,
    "train.offline_updates": 1000,
    "sac.success_weight": 1000.0,
    "sac.imitation": 1.0,
}

WITH_A_TEACHER = {"train.warmup_steps": 0, "sac.imitation": 1.0, "sac.success_weight": 1.0}

IMITATION = {
    "train.guided_share": 0.0,
    "train.pushed_share": 0.0,
    "train.final_learning_rate": 0.02,
    "sac.batch_size": 64,
    "sac.actor_every": 1,
    "sac.actor_learning_rate": 1e-3,
}
_STEPS_A_TASK = 500_000
_WANTED_UPDATES, _UPDATES_A_DECISION = 50_000, (0.1, 0.5)  # a small budget of steps gets more updates for each
_GOAL_RECIPE = {"sac.n_step": 1, "sac.twin_value": "mean", "sac.target_entropy": 0.3, "train.noise_hold": 2.0}
_GOALS_WITH_DEMONSTRATIONS = {"sac.imitation": 10.0, "sac.target_entropy": -0.5}
_USUAL_HINDSIGHT = 4
_MANY_JOINTS = 7
_HORIZONS_AN_EPISODE, _DISCOUNTS = 5, (0.95, 0.995)
_PLAIN_OBSERVATIONS, _PLAIN_REWARDS = (0.001, 100.0), (0.0001, 100.0)  # the sizes that A3C takes as they come


def defaults_for(given: dict[str, Any], traits: Mapping[str, Traits]) -> dict[str, Any]:
    """`given` holds the user's settings by dotted key, `tasks` among them. `traits` is empty until those are made."""
    cpus, a3c = machine.usable_cpus(), not is_off_policy(given.get("algorithm"))
    defaults: dict[str, Any] = {
        "seed": 0,
        "algorithm": algorithm_of(given),
        "algorithm_kwargs": {},
        "demonstrations": [],
        "metaworld.goal_seed": given.get("seed", 0),
        "workers.collectors": _within(cpus // 2, 1, 8),
        "workers.evaluators": _within(cpus // 4, 1, 4),
        "train.threads": _within(cpus // 2, 1, 4),
    }
    if any(task.is_external for task in given["tasks"]):
        defaults |= {"sac.imitation": 1.0, "eval.final_scores": False}
    if given.get("workers.ray_address"):
        defaults["workers.bind"] = "0.0.0.0"  # that cluster's nodes have to reach the trainer
    turns = following_turns(given["tasks"])
    suites = recipe_for(given := turns | given)
    if not a3c and builds_on_general_recipe(given["tasks"]):
        defaults |= _general_recipe(suites | given)
    if traits:
        defaults |= _limits(traits) | ({} if a3c else _horizon_and_goals(suites | given, traits))
    with parts.blamed(f"the defaults of the algorithm '{(algorithm := algorithm_of(given))}' cannot be used"):
        own = {key: keys.convert(key, value) for key, value in parts.declared(algorithm, "defaults", {}).items()}
    defaults |= suites | (A3C if a3c else _with_help(given, traits) | (IMITATION if algorithm == "imitation" else own))
    defaults = _for_hard_bodies(defaults | given, traits) | defaults  # what a suite declares comes first
    return defaults | turns | (_units(given["tasks"], traits, a3c) if traits else {})


def following_turns(tasks: Sequence[Task]) -> dict[str, Any]:
    """A sequence ends with its last turn, and forgetting is measured by the score at the end of each."""
    end = max(task.turn.stop for task in tasks)
    return ({"eval.score_all": True} if take_turns(tasks) else {}) | (
        {"train.total_steps": end} if 0 < end < ENDLESS else {}
    )


def _with_help(given: dict[str, Any], traits: Mapping[str, Traits]) -> dict[str, Any]:
    if not given.get("demonstrations"):
        return WITH_A_TEACHER if given.get("train.teacher") else {}
    have_goals = traits and all(one.has_goals for one in traits.values())
    return WITH_DEMONSTRATIONS | (_GOALS_WITH_DEMONSTRATIONS if have_goals else {})


def _general_recipe(given: dict[str, Any]) -> dict[str, Any]:
    tasks, by_time = count_collected(given["tasks"]), given.get("train.max_minutes") is not None
    steps = given.get("train.total_steps", ENDLESS if by_time else _STEPS_A_TASK * tasks)
    fewest, most = (rate / given.get("policy.action_repeat", 1) for rate in _UPDATES_A_DECISION)
    rate = _within(_WANTED_UPDATES / steps, fewest, most)
    recipe = SAC | {
        "train.total_steps": steps,
        "train.updates_per_step": rate,
        "train.warmup_steps": min(_within(steps // 50, 1000 * tasks, 5000 * tasks), steps // 2),
        "eval.every_steps": _within(steps // 10, 5000 * tasks, 100_000 * tasks),
    }
    # Each of these gives way to another value nearby.
    if by_time and math.isclose(given.get("train.updates_per_step", rate), rate):
        recipe["train.spare_updates_per_step"] = most - rate
    if tuple(given.get("network.hidden", Network().hidden)) == Network().hidden:
        recipe["network.critic_hidden"] = [256, 256]
    recipe["sac.normalize_returns"] = given.get("sac.reward_scale", 1) == 1 and not given.get("sac.normalize_rewards")
    if (recipe | given)["sac.normalize_returns"] and not given.get("sac.normalize_rewards"):
        recipe["sac.initial_temperature"] = 0.01
    return recipe


def _limits(traits: Mapping[str, Traits]) -> dict[str, Any]:
    longest = min(max(one.time_limit or 0 for one in traits.values()), MAX_EPISODE_STEPS)
    return dict.fromkeys(("train.episode_steps", "eval.max_steps"), max(longest, Eval().max_steps))


def _horizon_and_goals(given: dict[str, Any], traits: Mapping[str, Traits]) -> dict[str, Any]:
    recipe: dict[str, Any] = {}
    limits, goals = [one.time_limit or 0 for one in traits.values()], [one.has_goals for one in traits.values()]
    if all(limits):  # a policy that looks ahead too little trades a fall for speed, and one too far learns slowly
        horizon = max(limits) / given.get("policy.action_repeat", 1) / _HORIZONS_AN_EPISODE
        recipe["sac.discount"] = round(_within(1 - 1 / horizon, *_DISCOUNTS), 4)
    if any(goals):
        recipe["sac.hindsight"] = _USUAL_HINDSIGHT
    return recipe | (_GOAL_RECIPE if all(goals) else {})


def _for_hard_bodies(settings: dict[str, Any], traits: Mapping[str, Traits]) -> dict[str, Any]:
    """Categorical critics, for SAC from rewards alone."""
    joints = max((math.prod(one.actions.shape or ()) for one in traits.values()), default=0)
    is_plain = settings["algorithm"] == "sac" and settings.get("sac.critic_loss", "mse") == "mse"
    has_help = settings.get("sac.imitation") or settings.get("sac.hindsight")
    suits = joints >= _MANY_JOINTS and is_plain and not has_help and _values_are_bounded(settings, traits)
    return {"sac.objective": "categorical"} if suits else {}


def _values_are_bounded(settings: dict[str, Any], traits: Mapping[str, Traits]) -> bool:
    """By the largest return so far. Not if episodes end within the horizon, or grow as slowly as a batch's do."""
    steps = min(settings["train.episode_steps"], *(one.time_limit or 0 for one in traits.values()))
    beyond_the_end = settings.get("sac.discount", 1) ** (steps / settings.get("policy.action_repeat", 1))
    is_rescaled = settings.get("sac.normalize_rewards") or settings.get("sac.reward_scale", 1) != 1
    is_normalised = settings.get("sac.normalize_returns", False) and not is_rescaled
    return is_normalised and beyond_the_end < 0.1 and not any(task.vector for task in settings["tasks"])


def _units(tasks: Sequence[Task], traits: Mapping[str, Traits], a3c: bool) -> dict[str, Any]:
    """For recipes that take observations and rewards as they come, where those are far from 1."""
    recipe: dict[str, Any] = {}
    sizes, reward = (one.largest_observation for one in traits.values()), max(t.largest_reward for t in traits.values())
    if any(task.unwrap for task in tasks) or any(
        size and size != _within(size, *_PLAIN_OBSERVATIONS) for size in sizes
    ):
        recipe["policy.normalize"] = True
    if a3c and 0 < reward < math.inf and reward != _within(reward, *_PLAIN_REWARDS):
        recipe["a3c.reward_scale"] = 10.0 ** -round(math.log10(reward))
    return recipe


def _within(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
