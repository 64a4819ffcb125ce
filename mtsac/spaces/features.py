"""From an environment's raw observation to a network's input."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


CLIP = 8.0  # of standardised features


def standardise(features: Any, mean: Any, scale: Any) -> Any:
    """Of arrays or tensors."""
    return ((features - mean) * scale).clip(-CLIP, CLIP)


def packed(features: Floats, byte_size: int) -> tuple[Floats, NDArray[np.uint8]]:
    """Rows as they are sent and stored: their last `byte_size` features are bytes again."""
    numbers, fractions = np.split(features, [features.shape[1] - byte_size], axis=1)
    return numbers, np.rint(255 * fractions).astype(np.uint8)


def unpacked(numbers: Floats, pixels: NDArray[np.uint8]) -> Floats:
    return np.concatenate([numbers, pixels / np.float32(255)], axis=1) if pixels.size else numbers


class Features:
    """`raw`: the observation, flattened and padded with zeros.

    An instance serves one episode: call it once for each decision, in order.
    """

    uses_previous = False  # the observation at the decision before. Features are linear in the two.

    def __init__(self, shape: tuple[int, ...], in_bytes: bool, width: int, structure: dict[str, Any] | None) -> None:
        self._shape, self._in_bytes, self._width, self._structure = shape, in_bytes, width, structure

    def __call__(self, observation: Any) -> Floats:
        if self._structure and not (isinstance(observation, np.ndarray) and observation.shape == self._shape):
            observation = self._flatten(observation)
        seen = np.array(observation, dtype=np.float64)
        if seen.shape != self._shape:
            raise ValueError(f"expected an observation of shape {self._shape}, not {seen.shape}")
        return self.derive(seen)

    @property
    def size(self) -> int:
        return self._width

    def derive(self, observation: NDArray[np.float64]) -> Floats:
        features = np.zeros(self._width, np.float32)
        features[: observation.size] = (observation / 255 if self._in_bytes else observation).ravel()
        return features

    def deviation_floor(self) -> Floats:
        """Keeps a feature that has barely moved yet from being blown up."""
        return np.full(self.size, 0.03, np.float32)

    @functools.cached_property
    def _flatten(self) -> Callable[[Any], Any]:
        from gymnasium.spaces import flatten  # not at the top, since inspecting a checkpoint does without

        from mtsac.spaces.structure import rebuild

        assert self._structure is not None
        return functools.partial(flatten, rebuild(self._structure))
