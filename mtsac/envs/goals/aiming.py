"""Gives a scratch instance of a goal task a goal of our choice, for which Gymnasium has no call."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from gymnasium import Space

from mtsac.envs.goals.episode_log import DESIRED, copy_of, replaced

_DEPTH = 3  # of attributes, as in env.task.goal


@contextmanager
def overwritten(layer: Any, goal: Any) -> Iterator[None]:
    """After each reset, whichever attributes hold the task's goal are set to `goal`."""
    reset = layer.reset

    def aimed_reset(**options: Any) -> Any:
        observation, info = reset(**options)
        old, new = _numbers(observation[DESIRED]), _numbers(goal)
        places = list(_attributes(layer.unwrapped, _DEPTH, set()))
        for owner, key in places:
            if _holds(value := owner[key], old):
                stack.enter_context(replaced(owner, {key: _shaped_like(value, new)}))
            elif (
                isinstance(value, float | np.floating) and value and (at := np.isclose(old, value, 1e-6, 0)).sum() == 1
            ):
                stack.enter_context(replaced(owner, {key: new[at].item()}))  # one coordinate of it
        return {**observation, DESIRED: copy_of(goal)}, info

    with ExitStack() as stack, replaced(vars(layer), {"reset": aimed_reset}):
        yield


@contextmanager
def redirected(layer: Any, goal: Any) -> Iterator[None]:
    """For a task that keeps its goal out of reach: its goal functions are given `goal`, and it is shown that."""

    def shown(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            observation, *rest = method(*arguments, **options)
            return {**observation, DESIRED: copy_of(goal)}, *rest

        return call

    def given(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(achieved: Any, desired: Any, *rest: Any, **options: Any) -> Any:
            return method(achieved, np.reshape(goal, np.shape(desired)) if np.ndim(desired) else goal, *rest, **options)

        return call

    changes = {"reset": shown, "step": shown, "compute_reward": given, "compute_terminated": given}
    methods = {name: change(getattr(layer, name)) for name, change in changes.items() if hasattr(layer, name)}
    with replaced(vars(layer), methods):
        yield


def _attributes(owner: Any, depth: int, seen: set[int]) -> Iterator[tuple[dict[Any, Any], Any]]:
    attributes = owner if isinstance(owner, dict) else getattr(owner, "__dict__", None)
    if (
        not depth
        or id(owner) in seen
        or not isinstance(attributes, dict)
        or isinstance(owner, Space)
        or callable(owner)
    ):
        return
    seen.add(id(owner))
    for key, value in list(attributes.items()):
        yield attributes, key
        yield from _attributes(value, depth - 1, seen)


def _numbers(value: Any) -> np.ndarray:
    parts = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
    return np.concatenate([np.zeros(0), *map(_numbers, parts)]) if parts is not None else np.ravel(value).astype(float)


def _holds(value: Any, goal: np.ndarray) -> bool:
    leaves = value if isinstance(value, list | tuple) else [value]
    numeric = all(isinstance(one, np.ndarray | np.number | int | float) and not isinstance(one, bool) for one in leaves)
    if not numeric or any(np.asarray(one).dtype.kind not in "biuf" for one in leaves):
        return False
    return (numbers := _numbers(value)).shape == goal.shape and np.allclose(numbers, goal, rtol=1e-6, atol=1e-7)


def _shaped_like(value: Any, numbers: np.ndarray) -> Any:
    if isinstance(value, list | tuple):
        parts = np.split(numbers, np.cumsum([np.size(one) for one in value])[:-1])
        return (list if isinstance(value, list) else tuple)(map(_shaped_like, value, parts))
    return (
        numbers.reshape(value.shape).astype(value.dtype) if isinstance(value, np.ndarray) else type(value)(numbers[0])
    )
