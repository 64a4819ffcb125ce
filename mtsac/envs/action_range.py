"""Finds the useful actions of a task whose declared bounds are far too wide.

Many tasks declare bounds such as ±1000, and clip each action to ±1 inside `step`. A policy that explored the declared
range would hardly ever try an action between the two extremes.
"""

import math
from collections.abc import Callable
from contextlib import closing

import numpy as np
from gymnasium.spaces import Box

from mtsac.envs.env import Environment
from mtsac.envs.probe import ProbeEpisode, TaskTraits, play
from mtsac.errors import NOT_FAULTS, InputError
from mtsac.spaces.action_tree import ActionTree

_USUAL_WIDTH = 10.0  # bounds up to this width are used as they are
_WIDEST = 200.0  # wider bounds are refused, unless the task is found to clip its actions
_LARGEST_TRIED = 1e6
_SIGNS = 1, -1, -1, 1, 1  # of the actions in a test episode, which pushes both ways from both sides of its start


def find_useful_range(
    name: str, traits: TaskTraits, make: Callable[[], Environment]
) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """Return the low and high values at which the task clips its actions, or None if its own bounds will do."""
    space = traits.actions
    if not isinstance(space, Box):
        tree = ActionTree.of(space)
        _refuse_too_wide(name, tree.low[~tree.is_choice], tree.high[~tree.is_choice])
        return None
    low = space.low.astype(float).ravel()
    high = space.high.astype(float).ravel()
    wide_dimensions = np.flatnonzero(high - low > _USUAL_WIDTH).tolist()
    if not wide_dimensions:
        return None

    narrowed = False
    if traits.repeatable and not traits.keeps_state:  # otherwise two test episodes cannot be compared
        with closing(make()) as env:
            for dimension in wide_dimensions:
                limit = _find_clipping_limit(env, space, dimension)
                if limit is not None:
                    low[dimension] = max(low[dimension], -limit)
                    high[dimension] = min(high[dimension], limit)
                    narrowed = True

    _refuse_too_wide(name, low, high)
    return (tuple(low.tolist()), tuple(high.tolist())) if narrowed else None


def _refuse_too_wide(name: str, low: np.ndarray, high: np.ndarray) -> None:
    if (high - low > _WIDEST).any():
        widest = (high - low).argmax()
        raise InputError(
            f"task '{name}' takes actions from {low[widest]:.3g} to {high[widest]:.3g}, and a policy explores all of "
            "its range. Say which part is useful, as in 'action_range: [-1, 1]' in the task's entry. "
            "If all of it is useful, state the whole range."
        )


def _find_clipping_limit(env: Environment, space: Box, dimension: int) -> float | None:
    """Return the size beyond which one action dimension has no further effect.

    Return None if there is no such size within a quarter of the dimension's bound.
    """
    low = float(space.low.flat[dimension])
    high = float(space.high.flat[dimension])
    if low > 0 or high < 0:
        return None

    def play_with(size: float) -> ProbeEpisode:
        actions = [np.clip(np.zeros_like(space.low), space.low, space.high) for _ in _SIGNS]
        for action, sign in zip(actions, _SIGNS, strict=True):
            action.flat[dimension] = np.clip(sign * size, low, high)
        return play(env, actions)

    def acts_like_largest(size: float) -> bool:
        episode = play_with(size)
        if not episode.has_same_observations(largest_episode):
            return False
        # The largest action may earn less, through a control cost, but it must not earn more.
        return bool((episode.rewards >= largest_episode.rewards).all())

    try:
        largest = min(max(-low, high), _LARGEST_TRIED)
        largest_episode = play_with(largest)
        unclipped, clipped = largest * 1e-9, largest / 4
        if acts_like_largest(0.0) or not acts_like_largest(clipped):
            return None
        while clipped / unclipped > 1.002:  # bisect on a logarithmic scale
            middle = math.sqrt(unclipped * clipped)
            if acts_like_largest(middle):
                clipped = middle
            else:
                unclipped = middle
    except NOT_FAULTS:
        raise
    except Exception:  # the task does not accept such actions
        return None
    return float(f"{clipped:.2g}")
