"""Takes off the wrappers that scale by running statistics.

Each instance would have statistics of its own, and no checkpoint would hold them. The policy and the learner do the
same job, with statistics that are saved.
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
    """The names of their classes. It spoils `env`."""
    libraries = gymnasium.wrappers, gymnasium.wrappers.vector
    stock = tuple(kind for one in libraries for kind in (one.NormalizeObservation, one.NormalizeReward))
    return tuple(type(layer).__name__ for layer in layers(env) if isinstance(layer, stock) or _adapts(layer))


def without(names: Collection[str], env: Environment) -> Environment:
    """Also without a clip that was meant for the scaled numbers."""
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


def _adapts(layer: Any) -> bool:
    """Whether an observation wrapper slowly gets used to a new value, and takes it towards zero."""
    if not (isinstance(layer, gymnasium.ObservationWrapper) and isinstance(layer.env.observation_space, Box)):
        return False
    with suppress(Exception):  # it needs a running episode, and so is something else
        shape = layer.env.observation_space.shape
        outputs = [np.abs(layer.observation(np.full(shape, float(step >= 50)))).max() for step in range(500)]
        return bool(outputs[-1] < outputs[50] / 2 < outputs[51] and (np.diff(outputs[51:]) <= 1e-6).all())
    return False


def _only_clips(layer: Any) -> bool:
    if isinstance(layer, gymnasium.wrappers.vector.ClipReward):
        return True
    with suppress(Exception):  # it does more than that
        if isinstance(layer, gymnasium.RewardWrapper):
            return layer.reward(0.5) == 0.5 and float(layer.reward(1e9)) < 1e9
        small = np.full(layer.env.observation_space.shape, 0.5)
        return np.array_equal(layer.observation(small), small) and bool(layer.observation(small * 1e9).max() < 1e8)
    return False
