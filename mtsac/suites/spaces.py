"""The spaces that a task list shares, and the refusal of lists that share none."""

import logging
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from mtsac.core.settings import Task
from mtsac.core.spec import Spaces, TaskActions
from mtsac.errors import InputError
from mtsac.suites import gym_env

log = logging.getLogger(__name__)


def shared_spaces(tasks: Sequence[Task]) -> Spaces:
    found = {task.name: _spaces_of(task) for task in tasks}
    first_name, first = next(iter(found.items()))
    for name, spaces in found.items():
        if _outline(spaces) != _outline(first):
            raise InputError(
                f"tasks '{first_name}' and '{name}' do not fit together: the first has {_outline(first)}, "
                f"the second {_outline(spaces)}. Train them in separate runs, or wrap them to match."
            )
    actions = tuple(spaces.tasks[0] for spaces in found.values())
    return Spaces(first.observation_shape, first.observation_bytes, first.action_shape, first.choices, actions)


def _outline(spaces: Spaces) -> str:
    actions = f"{spaces.choices} discrete actions" if spaces.choices else f"actions of shape {spaces.action_shape}"
    return (
        f"{'uint8 ' if spaces.observation_bytes else ''}observations of shape {spaces.observation_shape} and {actions}"
    )


def _spaces_of(task: Task) -> Spaces:
    observations, actions = _declared_spaces(task)
    if not isinstance(observations, Box):
        raise InputError(
            f"task '{task.name}': {type(observations).__name__} observations are not supported, only Box. "
            "Wrap it in gymnasium.wrappers.FlattenObservation."
        )
    seen = (observations.shape, observations.dtype == np.uint8)
    if isinstance(actions, Discrete):
        return Spaces(*seen, (), int(actions.n), (TaskActions(task.name, (float(actions.start),), (), "int64"),))
    if not isinstance(actions, Box) or not np.issubdtype(actions.low.dtype, np.floating):
        raise InputError(f"task '{task.name}': actions in {actions} are not supported, only a float Box or Discrete.")
    low, high = _finite_bounds(task.name, actions)
    return Spaces(*seen, actions.shape, 0, (TaskActions(task.name, low, high, str(actions.dtype)),))


def _declared_spaces(task: Task) -> tuple[Space[Any], Space[Any]]:
    if task.gym is None:
        return Box(-np.inf, np.inf, (39,), np.float64), Box(-1, 1, (4,), np.float32)
    try:
        env = gym_env.make(task)
    except Exception as error:
        raise InputError(
            f"task '{task.name}': cannot make '{task.gym}': {type(error).__name__}: {error} "
            "(Your own task is 'module:Id-v0', with the module on PYTHONPATH.)"
        ) from None
    with closing(env):
        return env.observation_space, env.action_space


def _finite_bounds(name: str, actions: Box) -> tuple[tuple[float, ...], tuple[float, ...]]:
    low, high = actions.low.astype(float).ravel(), actions.high.astype(float).ravel()
    if not actions.is_bounded():
        low = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - 2, -1))
        high = np.where(np.isfinite(high), high, low + 2)
        log.warning(f"task '{name}' has unbounded actions. The policy acts between {low} and {high}.")
    return tuple(low.tolist()), tuple(high.tolist())
