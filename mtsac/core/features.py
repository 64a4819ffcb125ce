"""From an environment's raw observation to a network's input."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Features:
    """`raw`: the observation, flattened. An instance serves one episode: call it once for each decision, in order."""

    uses_previous = False  # the observation at the decision before. Features are linear in the two.

    def __init__(self, shape: tuple[int, ...], in_bytes: bool) -> None:
        self._shape, self._in_bytes = shape, in_bytes

    def __call__(self, observation: Any) -> Floats:
        seen = np.array(observation, dtype=np.float64)
        if seen.shape != self._shape:
            raise ValueError(f"expected an observation of shape {self._shape}, not {seen.shape}")
        return self.derive(seen)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    def derive(self, observation: NDArray[np.float64]) -> Floats:
        return (observation / 255 if self._in_bytes else observation).astype(np.float32).ravel()

    def deviation_floor(self) -> Floats:
        """Keeps a feature that has barely moved yet from being blown up."""
        return np.full(self.size, 0.03, np.float32)

    def as_seen_in(self, features: Floats, own_mean: Floats, other_mean: Floats) -> Floats:
        """The features for another task's policy, given the two tasks' mean features."""
        return features
