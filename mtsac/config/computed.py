"""The defaults that a recipe file cannot state, because they depend on the tasks, the budget or the machine.

Most functions here take `recipe`, which maps dotted keys to values. It holds the recipe's own values and the run's
situation: the tasks, the demonstrations, the teacher and the budget. It never holds the user's override of a learning
setting, so such an override cannot change a default.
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
    has_phases,
    is_off_policy,
)
from mtsac.spaces.action_tree import ActionTree

# The steps for each task, if the user gives no budget.
_GENERAL_STEPS = 500_000
_METAWORLD_STEPS = 300_000
_EXTERNAL_STEPS = 20_000

_WANTED_UPDATES = 50_000  # in a whole run, so a small budget gets more updates for each step
_UPDATES_PER_DECISION = 0.1, 0.5  # the lowest and the highest rate
_WARMUP_EPISODES = 5  # of each task, because a whole episode explores in one way
_STEPS_PER_SCORED_STEP = 3  # in a run that stops at a score
_HORIZONS_PER_EPISODE = 5
_DISCOUNT_RANGE = 0.95, 0.995
_MANY_JOINTS = 7  # action dimensions
_LONG_EPISODE = 500  # decisions
_OFFLINE_UPDATES = 1000, 10_000  # the fewest and the most
_STEPS_PER_OFFLINE_UPDATE = 5

# Observations and rewards whose largest magnitude is in these ranges need no rescaling.
_ORDINARY_OBSERVATIONS = 0.001, 100.0
_ORDINARY_REWARDS = 0.0001, 100.0


def top_level(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the settings that belong to no section."""
    return {"seed": 0, "algorithm": algorithm_of(recipe), "algorithm_kwargs": {}, "demonstrations": []}


def for_machine(recipe: Mapping[str, Any], is_metaworld: bool) -> dict[str, Any]:
    """Share the CPUs among the workers and the learner."""
    cpus = machine.usable_cpus()
    values: dict[str, Any] = {
        "workers.collectors": _clip(cpus // 2, 1, 8),
        "workers.evaluators": _clip(cpus // 4, 1, 4),
        "train.threads": _clip(cpus // 2, 1, 4),
    }
    if is_metaworld and cpus in (2, 3) and not recipe.get("metaworld.cameras"):
        values["workers.collectors"] = 2  # one collector leaves the learner idle for a third of its time
    # A robot's loop and a batched simulator's threads need the CPUs at times that the trainer cannot see.
    has_hidden_load = any(task.is_external or task.vector for task in recipe["tasks"])
    if cpus in (2, 3) and not (has_hidden_load or is_metaworld) and is_off_policy(algorithm_of(recipe)):
        values["train.spare_threads"] = 1  # the collector waits for the learner for most of the time
    if recipe.get("workers.ray_address"):
        values["workers.bind"] = "0.0.0.0"  # the cluster's nodes have to reach the trainer
    return values


def for_phases(tasks: Sequence[Task]) -> dict[str, Any]:
    """End a task sequence with its last phase, and skip none of its scores, since they measure forgetting."""
    values: dict[str, Any] = {"eval.score_all": True} if has_phases(tasks) else {}
    last_step = max(task.phase.stop for task in tasks)
    if 0 < last_step < ENDLESS:
        values["train.total_steps"] = last_step
    return values


def general_schedule(recipe: Mapping[str, Any], traits: Mapping[str, TaskTraits]) -> dict[str, Any]:
    """Fit the rate of updates, the warm-up and the interval between scores to the budget."""
    task_count = count_collected(recipe["tasks"])
    steps = _total_steps(recipe, _GENERAL_STEPS)
    lowest_rate, highest_rate = (rate / recipe.get("policy.action_repeat", 1) for rate in _UPDATES_PER_DECISION)
    rate = _clip(_WANTED_UPDATES / steps, lowest_rate, highest_rate)
    a_few_episodes = min(_WARMUP_EPISODES * sum(_time_limits(traits)), steps // 10)
    warmup_steps = _clip(max(steps // 50, a_few_episodes), 1000 * task_count, 5000 * task_count)
    between_scores = min(steps // 10, 100_000 * task_count)
    if recipe.get("train.stop_at") is not None and (limits := _time_limits(traits)) and all(limits):
        # Only a score can end such a run, so scores come as often as their cost allows.
        between_scores = min(between_scores, _STEPS_PER_SCORED_STEP * EvalSettings().episodes * sum(limits))
    return {
        "train.total_steps": steps,
        "train.updates_per_step": rate,
        "train.spare_updates_per_step": highest_rate - rate if recipe.get("train.max_minutes") else 0.0,
        "train.warmup_steps": min(warmup_steps, _longest_warmup(recipe, steps)),
        "eval.every_steps": max(between_scores, 5000 * task_count),
    }


def metaworld_schedule(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Fit the warm-up and the interval between scores to the number of tasks."""
    task_count = count_collected(recipe["tasks"])
    steps = _total_steps(recipe, _METAWORLD_STEPS)
    return {
        "train.total_steps": steps,
        "train.warmup_steps": min(1000 * task_count, _longest_warmup(recipe, steps)),
        "eval.every_steps": 10_000 * task_count,
    }


def external_schedule(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Set a small budget, and space the scores so that they take a small share of a robot's time."""
    values = {"train.total_steps": _total_steps(recipe, _EXTERNAL_STEPS)}
    episodes = max(recipe.get("eval.episodes", EvalSettings().episodes), 1)
    steps_per_evaluation = episodes * sum(task.external.max_steps for task in recipe["tasks"] if task.external)
    if steps_per_evaluation:
        values["eval.every_steps"] = TRAINING_OVER_SCORING * steps_per_evaluation
    return values


def offline_updates(recipe: Mapping[str, Any], is_sparse: bool) -> dict[str, Any]:
    """Choose how long a run learns from its demonstrations alone. Under sparse rewards, that follows the budget."""
    wanted = _total_steps(recipe, _GENERAL_STEPS) // _STEPS_PER_OFFLINE_UPDATE if is_sparse else 0
    return {"train.offline_updates": _clip(wanted, *_OFFLINE_UPDATES)}


def for_metaworld_cameras(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Give the policy the cameras' images at their full size and the key `hand`, but not the state."""
    if not (cameras := recipe.get("metaworld.cameras")):
        return {}
    size = max(recipe.get("metaworld.image_size", 0), PolicySettings().image_size)
    return {"policy.sees": [*cameras, "hand"], "policy.image_size": size}


def episode_limits(traits: Mapping[str, TaskTraits]) -> dict[str, Any]:
    """Raise the limits on an episode's length if a task's own time limit is longer."""
    longest = min(max(_time_limits(traits), default=0), MAX_EPISODE_STEPS)
    if longest <= EvalSettings().max_steps:
        return {}
    return {"train.episode_steps": longest, "eval.max_steps": longest}


def discount(traits: Mapping[str, TaskTraits], action_repeat: int) -> dict[str, Any]:
    """Choose the discount whose horizon, 1 / (1 - discount), is a fifth of the longest episode.

    With a shorter horizon, a body accepts a later fall to gain speed now. With a longer horizon, it learns slowly.
    Return no discount unless every task has a time limit.
    """
    limits = _time_limits(traits)
    if not (limits and all(limits)):
        return {}
    horizon = max(limits) / action_repeat / _HORIZONS_PER_EPISODE  # in decisions
    return {"sac.discount": round(_clip(1 - 1 / horizon, *_DISCOUNT_RANGE), 4)}


def for_units(tasks: Sequence[Task], traits: Mapping[str, TaskTraits], off_policy: bool) -> dict[str, Any]:
    """Rescale observations and rewards whose magnitude is far from 1, also if the recipe would not."""
    if not traits:
        return {}
    values: dict[str, Any] = {}
    magnitudes = [task.largest_observation for task in traits.values() if task.largest_observation]
    lost_normalizer = any(task.unwrap for task in tasks)
    if lost_normalizer or not all(_is_within(magnitude, _ORDINARY_OBSERVATIONS) for magnitude in magnitudes):
        values["policy.normalize"] = True
    reward = max(task.largest_reward for task in traits.values())
    if not off_policy and 0 < reward < math.inf and not _is_within(reward, _ORDINARY_REWARDS):
        values["a3c.reward_scale"] = 10.0 ** -round(math.log10(reward))
    return values


def suits_categorical_critics(recipe: Mapping[str, Any], traits: Mapping[str, TaskTraits]) -> bool:
    """Return whether the run should get categorical critics.

    They help a large task, with many joints or long episodes, that learns from rewards alone. They cover only a fixed
    range of values, so normalised returns must keep the values inside that range.
    """
    joints = most_joints(traits)
    decisions = max(_time_limits(traits), default=0) / recipe.get("policy.action_repeat", 1)
    is_large = joints >= _MANY_JOINTS or (joints > 0 and decisions >= _LONG_EPISODE)
    imitates_or_relabels = recipe.get("sac.imitation") or recipe.get("sac.hindsight")
    has_own_loss = recipe.get("sac.critic_loss", "mse") != "mse"
    has_own_loss |= recipe.get("sac.objective", "categorical") != "categorical"
    is_rescaled = recipe.get("sac.normalize_rewards") or recipe.get("sac.reward_scale", 1) != 1
    # In a batched simulator, the largest return so far grows too slowly to bound the values.
    is_batched = any(task.vector for task in recipe["tasks"])
    if not is_large or imitates_or_relabels or has_own_loss or is_rescaled or is_batched:
        return False
    return bool(recipe.get("sac.normalize_returns")) and episodes_outlast_horizon(recipe, traits)


def episodes_outlast_horizon(settings: Mapping[str, Any], traits: Mapping[str, TaskTraits]) -> bool:
    """Return whether less than a tenth of a state's value lies beyond the end of the shortest episode.

    If so, the largest return of an episode is a good bound on the values.
    """
    episode_steps = settings.get("train.episode_steps", TrainSettings().episode_steps)
    decisions = min(episode_steps, *_time_limits(traits)) / settings.get("policy.action_repeat", 1)
    return bool(settings.get("sac.discount", 1) ** decisions < 0.1)


def most_joints(traits: Mapping[str, TaskTraits]) -> int:
    """Count the continuous action dimensions of the task that has the most."""
    return max((int((~ActionTree.of(task.actions).is_choice).sum()) for task in traits.values()), default=0)


def _time_limits(traits: Mapping[str, TaskTraits]) -> list[int]:
    """List each task's time limit in steps, with 0 for a task that states none."""
    return [task.time_limit or 0 for task in traits.values()]


def _total_steps(recipe: Mapping[str, Any], steps_per_task: int) -> int:
    default = ENDLESS if recipe.get("train.max_minutes") else steps_per_task * count_collected(recipe["tasks"])
    return int(recipe.get("train.total_steps") or default)  # an offline run gets the schedule of a later online one


def _longest_warmup(recipe: Mapping[str, Any], steps: int) -> int:
    """Return half of the run, or of its first phase, so that the first task is trained too."""
    return int(min([steps, *(task.phase.stop for task in recipe["tasks"] if task.collect)]) // 2)


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _is_within(value: float, bounds: tuple[float, float]) -> bool:
    return bounds[0] <= value <= bounds[1]
