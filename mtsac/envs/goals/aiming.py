"""Two ways to force a goal on a task, since Gymnasium has no call that sets one.

Only the trials use these, on an instance that never collects experience. They check afterwards whether it worked.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from gymnasium import Space

from mtsac.envs.goals.episode_log import DESIRED, copy_arrays, patched

_SEARCH_DEPTH = 3  # how deep to look for the goal among attributes: `env.scene.task.goal` has depth 3


@contextmanager
def goal_in_attributes(layer: Any, goal: Any) -> Iterator[None]:
    """After each reset, find the attributes that equal the goal that the task drew, and set them to `goal`."""
    real_reset = layer.reset

    def reset_with_goal(**options: Any) -> Any:
        observation, info = real_reset(**options)
        old_goal = _as_vector(observation[DESIRED])
        new_goal = _as_vector(goal)
        for attributes, name in list(_find_attributes(layer.unwrapped, _SEARCH_DEPTH, set())):
            new_value = _with_new_goal(attributes[name], old_goal, new_goal)
            if new_value is not None:
                patches.enter_context(patched(attributes, {name: new_value}))
        return {**observation, DESIRED: copy_arrays(goal)}, info

    with ExitStack() as patches, patched(vars(layer), {"reset": reset_with_goal}):
        yield


@contextmanager
def goal_in_calls(layer: Any, goal: Any) -> Iterator[None]:
    """Pass `goal` to the task's `compute_reward` and `compute_terminated`, and put it into each observation.

    This serves a task that keeps its goal where no attribute shows it, such as inside a simulator.
    """

    def returning_goal(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            observation, *rest = method(*arguments, **options)
            return {**observation, DESIRED: copy_arrays(goal)}, *rest

        return call

    def receiving_goal(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(achieved: Any, desired: Any, *rest: Any, **options: Any) -> Any:
            new_goal = np.reshape(goal, np.shape(desired)) if np.ndim(desired) else goal
            return method(achieved, new_goal, *rest, **options)

        return call

    decorators = {
        "reset": returning_goal,
        "step": returning_goal,
        "compute_reward": receiving_goal,
        "compute_terminated": receiving_goal,
    }
    methods = {name: decorate(getattr(layer, name)) for name, decorate in decorators.items() if hasattr(layer, name)}
    with patched(vars(layer), methods):
        yield


def _find_attributes(owner: Any, depth: int, visited: set[int]) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Yield the attributes of an object, and of the objects inside it. Each is a dict and a key of that dict."""
    if not depth or id(owner) in visited or isinstance(owner, Space) or callable(owner):
        return
    attributes = owner if isinstance(owner, dict) else getattr(owner, "__dict__", None)
    if not isinstance(attributes, dict):
        return
    visited.add(id(owner))
    for name, value in list(attributes.items()):
        yield attributes, name
        yield from _find_attributes(value, depth - 1, visited)


def _with_new_goal(value: Any, old_goal: np.ndarray, new_goal: np.ndarray) -> Any:
    """Return an attribute's new value if it holds the old goal, or one coordinate of it. Otherwise return None."""
    if _is_numeric(value):
        vector = _as_vector(value)
        if vector.shape == old_goal.shape and np.allclose(vector, old_goal, rtol=1e-6, atol=1e-7):
            return _shaped_like(value, new_goal)
    if isinstance(value, float | np.floating) and value != 0:  # a zero would match too often by chance
        matches = np.isclose(old_goal, value, rtol=1e-6, atol=0)
        if matches.sum() == 1:
            return new_goal[matches].item()
    return None


def _is_numeric(value: Any) -> bool:
    """Return whether a value is a number, an array of numbers, or a list or tuple of those."""
    items = value if isinstance(value, list | tuple) else [value]
    return all(
        isinstance(item, np.ndarray | np.number | int | float)
        and not isinstance(item, bool)
        and np.asarray(item).dtype.kind in "biuf"
        for item in items
    )


def _as_vector(value: Any) -> np.ndarray:
    """Return all the numbers of a goal, or of a numeric attribute, as one flat array."""
    import optree

    if isinstance(value, dict):
        value = list(value.values())  # in the task's own order, where optree would sort the keys
    return np.concatenate([np.zeros(0), *optree.tree_leaves(value)], axis=None, dtype=float)


def _shaped_like(template: Any, vector: np.ndarray) -> Any:
    """Undo `_as_vector`: return the vector's numbers in the structure, shapes and types of `template`."""
    import optree

    leaves, structure = optree.tree_flatten(template)
    pieces = np.split(vector, np.cumsum([np.size(leaf) for leaf in leaves])[:-1])
    return structure.unflatten(
        piece.reshape(leaf.shape).astype(leaf.dtype) if isinstance(leaf, np.ndarray) else type(leaf)(piece[0])
        for leaf, piece in zip(leaves, pieces, strict=True)
    )
