"""Features: the numbers that a network takes in the place of a raw observation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

CLIP = 8.0  # standardised features stay within this many standard deviations


def standardise(features: Any, mean: Any, scale: Any) -> Any:
    """Centre, scale and clip features, which may be numpy arrays or torch tensors."""
    return ((features - mean) * scale).clip(-CLIP, CLIP)


def packed(features: Floats, byte_size: int) -> tuple[Floats, NDArray[np.uint8]]:
    """Split rows of features for sending and storing. The last `byte_size` features are pixels, and become bytes."""
    numbers, fractions = np.split(features, [features.shape[1] - byte_size], axis=1)
    return numbers, np.rint(255 * fractions).astype(np.uint8)


def unpacked(numbers: Floats, pixels: NDArray[np.uint8]) -> Floats:
    """Join what `packed` has split."""
    return np.concatenate([numbers, pixels / np.float32(255)], axis=1) if pixels.size else numbers


class Features:
    """Derives features from `width` numbers of an observation. This base class is `policy.features: raw`."""

    uses_previous = False  # whether `derive` reads the numbers of the decision before

    def __init__(self, width: int) -> None:
        self.width = width

    @property
    def size(self) -> int:
        return self.width

    def derive(self, current: NDArray[np.float64], previous: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return a row of features for each row of numbers. It must be linear, so that an export can copy it."""
        return current

    def deviation_floor(self) -> Floats:
        """Return each feature's smallest standard deviation, so that one that has barely moved is not blown up."""
        return np.full(self.size, 0.03, np.float32)
