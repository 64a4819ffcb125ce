"""Aggregates over runs, with 95% intervals.

A run's tasks rise and fall together, so the unit is the whole run. With the few runs that a study has, a bootstrap is
far too narrow: it cannot reach beyond the runs that were drawn. So the intervals are Student's. For a mean, their
standard error is exactly that of the jackknife, which leaves out one run at a time.
"""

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
