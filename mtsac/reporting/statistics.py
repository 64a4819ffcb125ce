"""Aggregates over runs and tasks, as Agarwal et al. (2021) recommend them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]  # [..., runs, tasks]

RESAMPLES = 10_000


class Estimate(NamedTuple):
    """`low` and `high` bound the 95% interval. One run has none."""

    value: float
    low: float | None
    high: float | None


def mean(scores: Scores) -> Scores:
    return np.asarray(scores.mean(axis=(-2, -1)))


def iqm(scores: Scores) -> Scores:
    """The mean of the middle half of all run-task scores."""
    ordered = np.sort(scores.reshape(*scores.shape[:-2], -1))
    cut = ordered.shape[-1] // 4
    return np.asarray(ordered[..., cut : ordered.shape[-1] - cut].mean(-1))


def band(curves: Scores) -> tuple[Scores, Scores]:
    """Of the mean of [runs, points], at each point."""
    counts = np.random.default_rng(0).multinomial(len(curves), [1 / len(curves)] * len(curves), RESAMPLES // 10)
    low, high = np.percentile(counts @ curves / len(curves), [2.5, 97.5], axis=0).reshape(2, -1)
    return low, high


def estimate(statistic: Callable[[Scores], Scores], scores: Scores) -> Estimate:
    """With a stratified bootstrap: runs are drawn again for each task on its own."""
    runs, tasks = scores.shape
    if runs == 1:
        return Estimate(float(statistic(scores)), None, None)
    drawn = np.random.default_rng(0).integers(runs, size=(RESAMPLES, runs, tasks))
    low, high = np.percentile(statistic(scores[drawn, np.arange(tasks)]), [2.5, 97.5])
    return Estimate(float(statistic(scores)), float(low), float(high))
