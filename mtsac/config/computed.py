"""The defaults that no file can state, because they follow the tasks, the budget or the machine.

Each `recipe` here holds, by dotted key, the recipe's own values and the run's situation: its tasks, help and budget.
It never holds the user's override of a learning setting.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mtsac import machine
from mtsac.envs.external import TRAINING_OVER_SCORING
from mtsac.envs.probe import TaskTraits
from mtsac.settings.schema import (
    ENDLESS,
    MAX_EPISODE_STEPS,
    EvalSettings,
    PolicySettings,
    Task,
    TrainSettings,
    algorithm_of,
    count_collected,
    take_turns,
)

_GENERAL_STEPS, _METAWORLD_STEPS, _EXTERNAL_STEPS = 500_000, 300_000, 20_000  # for each task, if no budget is given
_WANTED_UPDATES, _UPDATES_A_DECISION = 50_000, (0.1, 0.5)  # a small budget of steps gets more updates for each
_HORIZONS_AN_EPISODE, _DISCOUNTS = 5, (0.95, 0.995)
_MANY_JOINTS = 7
_PLAIN_OBSERVATIONS, _PLAIN_REWARDS = (0.001, 100.0), (0.0001, 100.0)  # the sizes that A3C takes as they come


def top_level(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the settings that are in no section. A teacher makes the algorithm imitation."""
    return {"seed": 0, "algorithm": algorithm_of(recipe), "algorithm_kwargs": {}, "demonstrations": []}


def for_machine(recipe: Mapping[str, Any], is_metaworld: bool) -> dict[str, Any]:
    """Share the CPUs among the workers and the learner."""
    cpus = machine.usable_cpus()
    values: dict[str, Any] = {
        "workers.collectors": _within(cpus // 2, 1, 8),
        "workers.evaluators": _within(cpus // 4, 1, 4),
        "train.threads": _within(cpus // 2, 1, 4),
    }
    if is_metaworld and cpus in (2, 3) and not recipe.get("metaworld.cameras"):
        values["workers.collectors"] = 2  # one collector leaves the learner idle for a third of its time
    if recipe.get("workers.ray_address"):
        values["workers.bind"] = "0.0.0.0"  # that cluster's nodes have to reach the trainer
    return values


def following_turns(tasks: Sequence[Task]) -> dict[str, Any]:
    """End a sequence with its last turn, and score the end of each turn, which measures forgetting."""
    values: dict[str, Any] = {"eval.score_all": True} if take_turns(tasks) else {}
    if 0 < (end := max(task.turn.stop for task in tasks)) < ENDLESS:
        values["train.total_steps"] = end
    return values


def general_schedule(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Fit the updates, the warm-up and the scores to the budget."""
    tasks, steps = count_collected(recipe["tasks"]), _total_steps(recipe, _GENERAL_STEPS)
    fewest, most = (rate / recipe.get("policy.action_repeat", 1) for rate in _UPDATES_A_DECISION)
    rate = _within(_WANTED_UPDATES / steps, fewest, most)
    return {
        "train.total_steps": steps,
        "train.updates_per_step": rate,
        "train.spare_updates_per_step": most - rate if recipe.get("train.max_minutes") else 0.0,
        "train.warmup_steps": min(_within(steps // 50, 1000 * tasks, 5000 * tasks), steps // 2),
        "eval.every_steps": _within(steps // 10, 5000 * tasks, 100_000 * tasks),
    }


def metaworld_schedule(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Fit the warm-up and the scores to the number of tasks."""
    tasks, steps = count_collected(recipe["tasks"]), _total_steps(recipe, _METAWORLD_STEPS)
    return {
        "train.total_steps": steps,
        "train.warmup_steps": min(1000 * tasks, steps // 2),
        "eval.every_steps": 10_000 * tasks,
    }


def external_schedule(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Set a small budget, and space the scores so that they take a small share of a robot's time."""
    values = {"train.total_steps": _total_steps(recipe, _EXTERNAL_STEPS)}
    episodes = max(recipe.get("eval.episodes", EvalSettings().episodes), 1)
    if steps_a_score := episodes * sum(task.external.max_steps for task in recipe["tasks"] if task.external):
        values["eval.every_steps"] = TRAINING_OVER_SCORING * steps_a_score
    return values


def for_metaworld_cameras(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Show the policy its cameras at their full size, and its hand, but not the state."""
    if not (cameras := recipe.get("metaworld.cameras")):
        return {}
    size = max(recipe.get("metaworld.image_size", 0), PolicySettings().image_size)
    return {"policy.sees": [*cameras, "hand"], "policy.image_size": size}


def episode_limits(traits: Mapping[str, TaskTraits]) -> dict[str, Any]:
    """Lift the limits on an episode's length where a task's own time limit is longer."""
    longest = min(max((one.time_limit or 0 for one in traits.values()), default=0), MAX_EPISODE_STEPS)
    return (
        dict.fromkeys(("train.episode_steps", "eval.max_steps"), longest) if longest > EvalSettings().max_steps else {}
    )


def discount(traits: Mapping[str, TaskTraits], action_repeat: int) -> dict[str, Any]:
    """Look a fifth of the longest episode ahead, if every task has a time limit.

    A policy that looks ahead too little trades a fall for speed, and one that looks too far learns slowly.
    """
    limits = [one.time_limit or 0 for one in traits.values()]
    if not (limits and all(limits)):
        return {}
    horizon = max(limits) / action_repeat / _HORIZONS_AN_EPISODE
    return {"sac.discount": round(_within(1 - 1 / horizon, *_DISCOUNTS), 4)}


def for_units(tasks: Sequence[Task], traits: Mapping[str, TaskTraits], off_policy: bool) -> dict[str, Any]:
    """Rescale observations and rewards that are far from 1, for recipes that would take them as they come."""
    if not traits:
        return {}
    values: dict[str, Any] = {}
    sizes = [one.largest_observation for one in traits.values() if one.largest_observation]
    if any(task.unwrap for task in tasks) or any(size != _within(size, *_PLAIN_OBSERVATIONS) for size in sizes):
        values["policy.normalize"] = True
    reward = max(one.largest_reward for one in traits.values())
    if not off_policy and 0 < reward < math.inf and reward != _within(reward, *_PLAIN_REWARDS):
        values["a3c.reward_scale"] = 10.0 ** -round(math.log10(reward))
    return values


def suits_categorical_critics(recipe: Mapping[str, Any], traits: Mapping[str, TaskTraits]) -> bool:
    """Return whether a body has many joints, is learned from rewards alone, and has values that the atoms cover."""
    joints = max((math.prod(one.actions.shape or ()) for one in traits.values()), default=0)
    has_help = recipe.get("sac.imitation") or recipe.get("sac.hindsight")
    has_own_loss = recipe.get("sac.critic_loss", "mse") != "mse"
    is_rescaled = recipe.get("sac.normalize_rewards") or recipe.get("sac.reward_scale", 1) != 1
    is_batched = any(task.vector for task in recipe["tasks"])  # its largest return so far grows too slowly
    if joints < _MANY_JOINTS or has_help or has_own_loss or is_rescaled or is_batched:
        return False
    return bool(recipe.get("sac.normalize_returns")) and episodes_outlast_horizon(recipe, traits)


def episodes_outlast_horizon(settings: Mapping[str, Any], traits: Mapping[str, TaskTraits]) -> bool:
    """Return whether little of a value lies beyond an episode's end, so that the largest return so far bounds it."""
    cut = settings.get("train.episode_steps", TrainSettings().episode_steps)
    steps = min(cut, *(one.time_limit or 0 for one in traits.values()))
    return bool(settings.get("sac.discount", 1) ** (steps / settings.get("policy.action_repeat", 1)) < 0.1)


def _total_steps(recipe: Mapping[str, Any], steps_a_task: int) -> int:
    usual = ENDLESS if recipe.get("train.max_minutes") else steps_a_task * count_collected(recipe["tasks"])
    return int(recipe.get("train.total_steps", usual))


def _within(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)
