"""Aggregates over runs, with 95% intervals.

A run's tasks rise and fall together, so the unit is the whole run. With the few runs that a study has, a bootstrap is
far too narrow: it cannot reach beyond the runs that were drawn. So the intervals are Student's. For a mean, their
standard error is exactly that of the jackknife, which leaves out one run at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Scores = NDArray[np.float64]


class Estimate(NamedTuple):
    """`low` and `high` bound the 95% interval. One run has none."""

    value: float
    low: float | None
    high: float | None

    def within(self, least: float, most: float) -> "Estimate":
        if self.low is None or self.high is None:
            return self
        return Estimate(self.value, max(self.low, least), min(self.high, most))


def mean(scores: Scores) -> Estimate:
    """Of [runs, tasks]."""
    return _around(float(scores.mean()), scores.mean(1), len(scores) - 1)


def iqm(scores: Scores) -> Estimate:
    """The mean of the middle half of [runs, tasks]. Its error comes from the winsorised scores, as in Yuen's test."""
    ordered, runs = np.sort(scores, axis=None), len(scores)
    cut, kept = len(ordered) // 4, runs - 2 * (runs // 4)
    middle = ordered[cut : len(ordered) - cut]
    factor = len(ordered) / len(middle) * np.sqrt(kept * (runs - 1) / (runs * max(kept - 1, 1)))
    return _around(float(middle.mean()), factor * scores.clip(middle[0], middle[-1]).mean(1), kept - 1)


def half_width(by_run: Scores, freedom: int) -> Scores:
    """Of the interval of the mean along the first axis."""
    return np.asarray(stats.t.ppf(0.975, freedom) * by_run.std(0, ddof=1) / np.sqrt(len(by_run)))


def _around(value: float, by_run: Scores, freedom: int) -> Estimate:
    if len(by_run) == 1:
        return Estimate(value, None, None)
    half = float(half_width(by_run, freedom))
    return Estimate(value, value - half, value + half)


POINTS = 200

Curve = tuple[np.ndarray, np.ndarray]


def curve(x: Sequence[float], y: Sequence[float | None]) -> Curve:
    """In the order of `x`, since steps fall back after a kill, and without the points that have no value."""
    points = np.array([x, y], float).reshape(2, -1)
    points = points[:, ~np.isnan(points[1])]
    return tuple(points[:, np.argsort(points[0], kind="stable")])


def mean_and_band(curves: Sequence[Curve], hold: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The grid, the mean, and its 95% interval over runs, on the stretch that all of them cover.

    With `hold`, a run that ends early keeps its last value, so that the mean ends where the table of last versions is.
    """
    start, end = max(x[0] for x, _ in curves), (max if hold else min)(x[-1] for x, _ in curves)
    grid = np.linspace(start, end, POINTS if start <= end else 0)
    values = np.array([np.interp(grid, x, y) for x, y in curves])
    mean, half = values.mean(0), half_width(values, len(values) - 1)
    return grid, mean, mean - half, mean + half
