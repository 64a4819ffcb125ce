"""Curves of runs, and their mean with an interval."""

from collections.abc import Sequence

import numpy as np

from mtsac.reporting.statistics import half_width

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
