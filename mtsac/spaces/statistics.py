"""Each task's running mean and standard deviation of its features, by which the features are standardised."""

from collections.abc import Mapping

import numpy as np

_INHERITED_COUNT = 10_000  # how many observations a saved policy's statistics stand for
# A feature counts as constant if its deviation is below this share of its mean, or below this absolute size.
_RELATIVE_ROUNDING = 1e-6
_ABSOLUTE_ROUNDING = 1e-12


def moments_of(features: np.ndarray) -> np.ndarray:
    """Return the count, the sum and the sum of squares of each column, as [3, features]."""
    rows = features.astype(float)
    return np.stack([np.full(rows.shape[1], len(rows)), rows.sum(0), np.einsum("ij,ij->j", rows, rows)])


class FeatureStatistics:
    """The moments of all features that each task has given so far.

    `floor` is the least deviation of each feature, so that a feature which has barely moved yet is not blown up. With
    `any_units`, small values may be a matter of units. The floor then applies only to features that are constant.
    `weights` is the deviation that each feature is scaled to. A feature with a weight of 0 is left as it is.
    """

    def __init__(self, tasks: int, floor: np.ndarray, any_units: bool, weights: np.ndarray | None = None) -> None:
        self._weights = np.ones(len(floor)) if weights is None else weights
        self._moments = np.zeros((tasks, 3, len(floor)))
        self._floor_if_constant = floor
        self._floor = np.zeros((tasks, len(floor))) + (0 if any_units else floor)

    def add(self, task: int, moments: np.ndarray) -> None:
        """Count more observations of a task, given by their `moments_of`."""
        self._moments[task] += moments

    def mean_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean, and the weight over the deviation, as [tasks, features]. Before any data: 0 and 1."""
        count, sums, squares = self._moments.swapaxes(0, 1)
        mean = sums / np.maximum(count, 1)
        mean_square = squares / np.maximum(count, 1)
        deviation = np.sqrt(np.maximum(mean_square - mean**2, 0))
        varies = deviation > np.maximum(_RELATIVE_ROUNDING * np.abs(mean), _ABSOLUTE_ROUNDING)
        floor = np.where(varies | (self._floor > 0), self._floor, self._floor_if_constant)
        scale = np.where((count > 0) & (self._weights > 0), self._weights / np.maximum(deviation, floor), 1.0)
        return (mean * (self._weights > 0)).astype(np.float32), scale.astype(np.float32)

    def inherit(self, mean: np.ndarray, scale: np.ndarray) -> None:
        """Start from a saved policy's statistics. Those cover the first features, which are the ones its actor sees."""
        has_data = (mean != 0).any(axis=1)
        known_mean = mean[has_data].astype(float)
        variance = (self._weights[: mean.shape[1]] / scale[has_data].astype(float)) ** 2
        moments = np.stack([np.ones_like(known_mean), known_mean, known_mean**2 + variance], 1)
        self._moments[has_data, :, : mean.shape[1]] = _INHERITED_COUNT * moments

    def state(self) -> dict[str, np.ndarray]:
        """Return the arrays to save. They are not copies."""
        return {"feature_moments": self._moments, "feature_floor": self._floor}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Take saved statistics, which may be of only the first tasks. A missing array keeps its present value."""
        for name, array in self.state().items():
            saved = arrays.get(name, array)
            array[: len(saved)] = saved
