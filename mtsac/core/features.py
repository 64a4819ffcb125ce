"""From an environment's raw observation to a network's input."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtsac.core.spec import PolicySpec

Floats = NDArray[np.float32]

CLIP = 8.0  # of standardised features

# Parts of a Meta-World observation.
_FRAME, _HAND, _OBJECT, _GOAL = slice(0, 18), slice(0, 3), slice(4, 7), slice(36, 39)
# Parts of the features.
_SCENERY = slice(7, 18)  # the object's orientation, and the second object
_CHANGE = slice(18, 36)


class Observer:
    """Makes the features of one episode. Call it once for each decision, in order."""

    def __init__(self, spec: PolicySpec) -> None:
        self._spec = spec
        self._previous: NDArray[np.float64] | None = None

    def __call__(self, observation: Any) -> Floats:
        seen = np.array(observation, dtype=np.float64)
        if seen.shape != self._spec.spaces.observation_shape:
            raise ValueError(
                f"expected an observation of shape {self._spec.spaces.observation_shape}, not {seen.shape}"
            )
        if self._spec.acting.features == "raw":
            return (seen / 255 if self._spec.spaces.observation_bytes else seen).astype(np.float32).ravel()
        frame = seen[_FRAME]
        change = frame - (frame if self._previous is None else self._previous)
        self._previous = frame
        parts = (frame, change, seen[_GOAL], seen[_OBJECT] - seen[_HAND], seen[_GOAL] - seen[_OBJECT])
        return np.concatenate(parts, dtype=np.float32)


def deviation_floor(spec: PolicySpec) -> Floats:
    """Keeps a feature that has barely moved yet from being blown up."""
    floor = np.full(spec.feature_size, 0.03, np.float32)
    if spec.acting.features == "motion":
        floor[_CHANGE] = 0.005
    return floor


def as_seen_in(spec: PolicySpec, features: Floats, own_mean: Floats, other_mean: Floats) -> Floats:
    """Features for another task's policy: hand, object and goal as they are, among the scenery that it is used to."""
    seen = features.copy()
    if spec.acting.features == "motion":
        seen[_SCENERY] += other_mean[_SCENERY] - own_mean[_SCENERY]
    return seen
