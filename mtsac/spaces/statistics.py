"""Each task's running mean and deviation of its features, by which those are standardised."""

from collections.abc import Mapping

import numpy as np

_INHERITED_COUNT = 10_000  # how many observations a saved policy's statistics stand for
_ROUNDING, _DUST = 1e-6, 1e-12  # a deviation below the first share of its mean, or below the second, is none


def moments_of(features: np.ndarray) -> np.ndarray:
    """The count, sum and sum of squares of each column: [3, features]."""
    rows = features.astype(float)
    return np.stack([np.full(rows.shape[1], len(rows)), rows.sum(0), np.einsum("ij,ij->j", rows, rows)])


class FeatureStatistics:
    def __init__(self, tasks: int, floor: np.ndarray, any_units: bool) -> None:
        """No deviation counts as less than `floor` unless features come in `any_units`, and really do vary."""
        self._moments, self._usual = np.zeros((tasks, 3, len(floor))), floor
        self._floor = np.zeros((tasks, len(floor))) + (0 if any_units else floor)

    def add(self, task: int, moments: np.ndarray) -> None:
        self._moments[task] += moments

    def mean_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        count, sums, squares = self._moments.swapaxes(0, 1)
        mean, mean_square = sums / np.maximum(count, 1), squares / np.maximum(count, 1)
        deviation = np.sqrt(np.maximum(mean_square - mean**2, 0))
        varies = deviation > np.maximum(_ROUNDING * np.abs(mean), _DUST)
        deviation = np.maximum(deviation, np.where(varies | (self._floor > 0), self._floor, self._usual))
        return mean.astype(np.float32), np.where(count > 0, 1 / deviation, 1.0).astype(np.float32)

    def inherit(self, mean: np.ndarray, scale: np.ndarray) -> None:
        """Of the first so many features."""
        known = (mean != 0).any(axis=1)
        centre, variance = mean[known].astype(float), scale[known].astype(float) ** -2
        moments = np.stack([np.ones_like(centre), centre, centre**2 + variance], 1)
        self._moments[known, :, : mean.shape[1]] = _INHERITED_COUNT * moments

    def state(self) -> dict[str, np.ndarray]:
        return {"feature_moments": self._moments, "feature_floor": self._floor}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in self.state().items():
            saved = arrays.get(name, array)
            array[: len(saved)] = saved
