"""The check of a run's tasks before it starts: what it refuses, what it warns of, and the limits that it lifts."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from mtsac.core import keys
from mtsac.core.settings import MAX_EPISODE_STEPS, Config
from mtsac.core.spec import Spaces
from mtsac.errors import InputError
from mtsac.suites.probe import Traits
from mtsac.suites.spaces import shared_spaces
from mtsac.suites.task_set import TaskSet

log = logging.getLogger(__name__)

_LARGE_OBSERVATION = 1000.0
_USUAL_HINDSIGHT = 4
_GOAL_RECIPE = {"sac.n_step": 1, "sac.twin_value": "mean", "sac.target_entropy": 0.3, "train.noise_hold": 2.0}
_HORIZONS_AN_EPISODE, _DISCOUNTS = 5, (0.95, 0.995)


def check_tasks(config: Config) -> tuple[Config, Spaces]:
    """Return the config as these tasks need it, and their spaces."""
    traits = traits_of(config)
    spaces = shared_spaces(traits)
    if config.sac.hindsight and not any(one.has_goals for one in traits.values()):
        raise InputError(
            "'sac.hindsight' needs a task with Gymnasium's goal interface: a Dict observation with achieved_goal and "
            "desired_goal, and compute_reward. None of these has it."
        )
    for name, one in traits.items():
        if one.largest_observation > _LARGE_OBSERVATION and not config.policy.normalize:
            log.warning(
                f"task '{name}' observes numbers as large as {one.largest_observation:.3g}, and 'policy.normalize' "
                "is off. Networks learn badly on those: scale them to about 1."
            )
    if unrepeatable := [name for name, one in traits.items() if not one.repeatable]:
        log.warning(
            f"task '{unrepeatable[0]}' plays differently from one seed, so its scores will not repeat. It keeps state "
            "between episodes, as a normalising wrapper does ('policy.normalize' is for that), or its seed does not "
            "set all of its randomness."
        )
    for rule in (_longer_limits, _one_at_a_time, _hindsight, _goal_recipe, _discount):
        config = keys.amended(config, rule(config, traits))
    return config, spaces


def traits_of(config: Config, only: Sequence[int] = ()) -> dict[str, Traits]:
    suites, tasks = TaskSet(config).suite_of, config.tasks
    with undisturbed():
        return {tasks[index].name: suites[index].traits(tasks[index]) for index in only or range(len(tasks))}


@contextmanager
def undisturbed() -> Iterator[None]:
    """Undo what tasks do to this process's folder, signal handlers and handling of warnings."""
    folder, handlers = os.getcwd(), {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        with warnings.catch_warnings(), np.errstate():
            yield
    finally:
        with suppress(OSError):  # it has been moved, with us in it
            os.chdir(folder)
        for number, handler in handlers.items():
            changed = handler is not None and signal.getsignal(number) != handler
            if changed and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)


def _left_open(config: Config) -> frozenset[str]:
    """The keys that neither the user nor a suite has set."""
    return keys.defaulted(config).difference(TaskSet(config).recipe())


def _longer_limits(config: Config, traits: dict[str, Traits]) -> dict[str, Any]:
    longest = min(max(one.time_limit or 0 for one in traits.values()), MAX_EPISODE_STEPS)
    limits = {"train.episode_steps": config.train.episode_steps, "eval.max_steps": config.eval.max_steps}
    lifted = [key for key in _left_open(config) & limits.keys() if limits[key] < longest]
    for key in lifted:
        log.info(f"'{key}' is {longest:,}, the longest time limit of any task")
    return dict.fromkeys(lifted, longest)


def _hindsight(config: Config, traits: dict[str, Traits]) -> dict[str, Any]:
    has_goals = any(one.has_goals for one in traits.values())
    if not (has_goals and config.algorithm == "sac" and "sac.hindsight" in _left_open(config)):
        return {}
    log.info(f"'sac.hindsight' is {_USUAL_HINDSIGHT}, since a task has Gymnasium's goal interface")
    return {"sac.hindsight": _USUAL_HINDSIGHT}


def _goal_recipe(config: Config, traits: dict[str, Traits]) -> dict[str, Any]:
    if not (config.sac.hindsight and all(one.has_goals for one in traits.values())):
        return {}
    changes = {key: value for key, value in _GOAL_RECIPE.items() if key in _left_open(config)}
    if changes:
        named = ", ".join(f"'{key}' is {value}" for key, value in changes.items())
        log.info(f"{named}, since every task learns in hindsight")
    return changes


def _discount(config: Config, traits: dict[str, Traits]) -> dict[str, Any]:
    """A policy that looks ahead too little trades a fall for speed, and one that looks too far learns slowly."""
    limits = [one.time_limit for one in traits.values() if one.time_limit]
    if len(limits) < len(traits) or config.algorithm != "sac" or "sac.discount" not in _left_open(config):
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
