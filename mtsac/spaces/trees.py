"""Operations on observations that are nested dicts and tuples of arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np


def map_arrays(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `function` to each array of `tree`, together with the arrays at the same place in `others`."""
    if isinstance(tree, np.ndarray):  # the usual case, for which optree need not even be loaded
        return function(tree, *others)
    import optree

    def visit(node: Any, *other_nodes: Any) -> Any:
        if isinstance(node, Mapping):  # one that is no dict, such as a TensorDict
            return map_arrays(function, dict(node), *map(dict, other_nodes))
        return function(node, *other_nodes)

    return optree.tree_map(visit, tree, *others, is_leaf=lambda node: not isinstance(node, dict | tuple))


def list_arrays(tree: Any) -> list[Any]:
    arrays: list[Any] = []
    map_arrays(arrays.append, tree)
    return arrays


def take_rows(tree: Any, rows: Any) -> Any:
    """Index the first axis of each array."""
    return map_arrays(lambda array: array[rows], tree)


def stack(trees: Sequence[Any]) -> Any:
    """Turn a list of observations into one observation whose arrays have a row for each."""
    return map_arrays(lambda *arrays: np.array(arrays), *trees)


def take_slots(observations: Any, slots: Any) -> Any:
    """Select from a list or a batch of observations. `slots` is an array of indices, or a slice of all."""
    if isinstance(slots, slice):
        return observations
    if isinstance(observations, list):
        return [observations[slot] for slot in slots]
    return take_rows(observations, slots)
