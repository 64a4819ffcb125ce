"""The settings that follow what a run's tasks turn out to be, once they are made."""

import logging
from typing import Any

import numpy as np

from mtsac.core import keys
from mtsac.core.settings import MAX_EPISODE_STEPS, Config
from mtsac.suites.probe import Traits
from mtsac.suites.task_set import TaskSet

log = logging.getLogger(__name__)

_USUAL_HINDSIGHT = 4
_GOAL_RECIPE = {"sac.n_step": 1, "sac.twin_value": "mean", "sac.target_entropy": 0.3, "train.noise_hold": 2.0}
_HORIZONS_AN_EPISODE, _DISCOUNTS = 5, (0.95, 0.995)


def fitted(config: Config, traits: dict[str, Traits]) -> Config:
    left_open = keys.defaulted(config).difference(TaskSet(config).recipe())  # by the user and by the suite
    changes = _longer_limits(config, traits, left_open) | _one_at_a_time(config, traits)
    config = keys.amended(config, changes | _hindsight(config, traits, left_open))  # the goal recipe follows this
    return keys.amended(config, _goal_recipe(config, traits, left_open) | _discount(config, traits, left_open))


def _longer_limits(config: Config, traits: dict[str, Traits], left_open: frozenset[str]) -> dict[str, Any]:
    longest = min(max(one.time_limit or 0 for one in traits.values()), MAX_EPISODE_STEPS)
    limits = {"train.episode_steps": config.train.episode_steps, "eval.max_steps": config.eval.max_steps}
    lifted = [key for key in left_open & limits.keys() if limits[key] < longest]
    for key in lifted:
        log.info(f"'{key}' is {longest:,}, the longest time limit of any task")
    return dict.fromkeys(lifted, longest)


def _hindsight(config: Config, traits: dict[str, Traits], left_open: frozenset[str]) -> dict[str, Any]:
    has_goals = any(one.has_goals for one in traits.values())
    if not (has_goals and config.algorithm == "sac" and "sac.hindsight" in left_open):
        return {}
    log.info(f"'sac.hindsight' is {_USUAL_HINDSIGHT}, since a task has Gymnasium's goal interface")
    return {"sac.hindsight": _USUAL_HINDSIGHT}


def _goal_recipe(config: Config, traits: dict[str, Traits], left_open: frozenset[str]) -> dict[str, Any]:
    if not (config.sac.hindsight and all(one.has_goals for one in traits.values())):
        return {}
    changes = {key: value for key, value in _GOAL_RECIPE.items() if key in left_open}
    if changes:
        named = ", ".join(f"'{key}' is {value}" for key, value in changes.items())
        log.info(f"{named}, since every task learns in hindsight")
    return changes


def _discount(config: Config, traits: dict[str, Traits], left_open: frozenset[str]) -> dict[str, Any]:
    """A policy that looks ahead too little trades a fall for speed, and one that looks too far learns slowly."""
    limits = [one.time_limit for one in traits.values() if one.time_limit]
    if len(limits) < len(traits) or config.algorithm != "sac" or "sac.discount" not in left_open:
        return {}
    horizon = max(limits) / config.policy.action_repeat / _HORIZONS_AN_EPISODE
    discount = round(float(np.clip(1 - 1 / horizon, *_DISCOUNTS)), 4)
    if discount != config.sac.discount:
        log.info(f"'sac.discount' is {discount}, for episodes of up to {max(limits):,} steps")
    return {"sac.discount": discount}


def _one_at_a_time(config: Config, traits: dict[str, Traits]) -> dict[str, Any]:
    sharing = [name for name, one in traits.items() if one.shares_state]
    if len(sharing) > 1 and config.algorithm == "a3c":
        log.warning(f"tasks {sharing} share state between their instances, which A3C steps in turns. Use one to a run.")
    if not sharing:
        return {}
    if config.workers.chunk_episodes > 1:
        log.warning(
            f"the instances of task '{sharing[0]}' in one process share state, so each collector runs one episode at a "
            "time. Set 'workers.chunk_episodes: 1' to say so yourself, and add collectors for speed."
        )
    return {"workers.chunk_episodes": 1, "workers.turn_steps": None}
