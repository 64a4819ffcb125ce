"""Finds and removes the wrappers that normalise observations or rewards by running statistics.

Each instance of the task would have statistics of its own, and no checkpoint would hold them. The policy and the
learner normalise instead, with statistics that are saved.
"""

import itertools
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from mtsac.envs.env import Environment, layers


def find_normalizers(env: Any) -> tuple[str, ...]:
    """Return the class names of the normalising wrappers. The test changes their statistics, so discard `env` after."""
    known = (
        gymnasium.wrappers.NormalizeObservation,
        gymnasium.wrappers.NormalizeReward,
        gymnasium.wrappers.vector.NormalizeObservation,
        gymnasium.wrappers.vector.NormalizeReward,
    )
    return tuple(type(layer).__name__ for layer in layers(env) if isinstance(layer, known) or _normalizes(layer))


def without(names: Collection[str], env: Environment) -> Environment:
    """Remove the wrappers with these class names.

    A wrapper that only clips a removed wrapper's output goes too, since its limits were meant for normalised numbers.
    """
    kept: list[Any] = []
    for layer in layers(env):
        if type(layer).__name__ not in names:
            kept.append(layer)
        elif kept and _only_clips(kept[-1]):
            kept.pop()
    for outer, inner in itertools.pairwise(kept):
        outer.env = inner
    outermost: Environment = kept[0]
    return outermost


def _normalizes(layer: Any) -> bool:
    """Return whether a user's observation wrapper behaves like a running normaliser.

    The wrapper gets 50 zeros, and then only ones. A normaliser's output jumps, and then falls slowly towards zero.
    """
    if not (isinstance(layer, gymnasium.ObservationWrapper) and isinstance(layer.env.observation_space, Box)):
        return False
    with suppress(Exception):  # a wrapper that needs a running episode is no normaliser
        shape = layer.env.observation_space.shape
        outputs = [np.abs(layer.observation(np.full(shape, float(step >= 50)))).max() for step in range(500)]
        jump, *later = outputs[50:]
        falls_slowly = later[-1] < jump / 2 < later[0]
        return bool(falls_slowly and (np.diff(later) <= 1e-6).all())
    return False


def _only_clips(layer: Any) -> bool:
    """Return whether a wrapper leaves a small reward or observation as it is, and limits a huge one."""
    if isinstance(layer, gymnasium.wrappers.vector.ClipReward):
        return True
    with suppress(Exception):  # a wrapper that cannot take this test does more than clip
        if isinstance(layer, gymnasium.RewardWrapper):
            return layer.reward(0.5) == 0.5 and float(layer.reward(1e9)) < 1e9
        small = np.full(layer.env.observation_space.shape, 0.5)
        return np.array_equal(layer.observation(small), small) and bool(layer.observation(small * 1e9).max() < 1e8)
    return False
