"""Means over runs, with 95% confidence intervals.

The scores of a run's tasks rise and fall together, so one sample is one whole run. The intervals are Student's t
intervals. A bootstrap would be far too narrow for the few runs of a typical study, because it cannot reach beyond them.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

Matrix = NDArray[np.float64]  # scores, with a row for each run
Curve = tuple[np.ndarray, np.ndarray]  # x and y

GRID_POINTS = 200


class Estimate(NamedTuple):
    """A value and the ends of its 95% interval. A single run gives no interval."""

    value: float
    low: float | None
    high: float | None

    def within(self, least: float, most: float) -> "Estimate":
        """Clip the interval to the values that are possible."""
        if self.low is None or self.high is None:
            return self
        return Estimate(self.value, max(self.low, least), min(self.high, most))


def mean(scores: Matrix) -> Estimate:
    """Estimate the mean of scores with the shape [runs, tasks]."""
    return _with_interval(float(scores.mean()), scores.mean(1), degrees_of_freedom=len(scores) - 1)


def iqm(scores: Matrix) -> Estimate:
    """Estimate the interquartile mean, which is the mean of the middle half, of scores with the shape [runs, tasks].

    As in Yuen's test, the standard error comes from the winsorised scores, which are clipped to that middle half.
    """
    ordered = np.sort(scores, axis=None)
    quarter = len(ordered) // 4
    middle = ordered[quarter : len(ordered) - quarter]

    runs = len(scores)
    runs_kept = runs - 2 * (runs // 4)
    winsorised = scores.clip(middle[0], middle[-1])
    if np.allclose(winsorised.mean(1), winsorised.mean()) and not np.allclose(scores.mean(1), scores.mean()):
        return Estimate(float(middle.mean()), None, None)  # so few scores are left that clipping has hidden all spread
    correction = len(ordered) / len(middle) * np.sqrt(runs_kept * (runs - 1) / (runs * max(runs_kept - 1, 1)))
    return _with_interval(float(middle.mean()), correction * winsorised.mean(1), degrees_of_freedom=runs_kept - 1)


def curve(x: Sequence[float], y: Sequence[float | None]) -> Curve:
    """Make a curve from the points that have a value. Sort them by x, because steps fall back after a kill."""
    points = np.array([x, y], float).reshape(2, -1)
    points = points[:, ~np.isnan(points[1])]
    return tuple(points[:, np.argsort(points[0], kind="stable")])


def mean_and_band(curves: Sequence[Curve], hold: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Average the runs' curves where all have data. Return the grid of x, the mean, and the two ends of its band.

    With `hold`, a run that ends early keeps its last value. The mean then ends at the value in the summary table.
    """
    start = max(x[0] for x, _ in curves)
    ends = [x[-1] for x, _ in curves]
    end = max(ends) if hold else min(ends)
    grid = np.linspace(start, end, GRID_POINTS if start <= end else 0)
    values = np.array([np.interp(grid, x, y) for x, y in curves])
    centre = values.mean(0)
    half_width = _half_width(values, degrees_of_freedom=len(values) - 1)
    return grid, centre, centre - half_width, centre + half_width


def _with_interval(value: float, by_run: Matrix, degrees_of_freedom: int) -> Estimate:
    if len(by_run) == 1:
        return Estimate(value, None, None)
    half_width = float(_half_width(by_run, degrees_of_freedom))
    return Estimate(value, value - half_width, value + half_width)


def _half_width(by_run: Matrix, degrees_of_freedom: int) -> Matrix:
    """Return half the width of the 95% interval of the mean over the first axis."""
    standard_error = by_run.std(0, ddof=1) / np.sqrt(len(by_run))
    return np.asarray(_t_quantile(degrees_of_freedom) * standard_error)


@functools.cache
def _t_quantile(degrees_of_freedom: int) -> float:
    return float(special.stdtrit(degrees_of_freedom, 0.975))  # scipy.stats would take long to import
