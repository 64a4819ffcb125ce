"""Estimates when training will end, for the progress line."""

import bisect
import math
from typing import NamedTuple

from msgspec import UNSET

from mtsac.records.scores import Evaluation
from mtsac.settings.schema import Config
from mtsac.store.logs import Row

_SMALLEST_FAILURE_RATE = 0.005  # a trend never reaches a success rate of 1, so it aims at 1 less this


class TimeLeft(NamedTuple):
    seconds: float
    qualifier: str = ""  # "about" for a forecast of `train.stop_at`, or "at most" while there is none


class Forecast:
    """Follows a run's speed and success rate, to say when a budget will be spent or `train.stop_at` reached.

    The failure rate is taken to go on shrinking by the same factor for each step, as in the latest half of the steps.
    """

    def __init__(self, config: Config) -> None:
        self._train, self._first_score_at = config.train, config.eval.every_steps
        self._row: Row | None = None
        self._steps: list[int] = []
        self._failure_rates: list[float] = []  # the lowest that had been seen by those steps

    def add(self, row: Row, latest_score: Evaluation | None) -> None:
        """Take a row of metrics. Training episodes explore, so a score may show a higher success rate than they do."""
        self._row = row
        rates = [task["success"] for task in row["tasks"].values() if task["episodes"]]
        if not rates or None in rates or (latest_score and latest_score.normalised is not UNSET):
            return  # `train.stop_at` is no success rate
        success = max(sum(rates) / len(rates), (latest_score and latest_score.success) or 0)
        self._steps.append(row["env_steps"])
        self._failure_rates.append(min([max(1 - success, _SMALLEST_FAILURE_RATE), *self._failure_rates[-1:]]))

    def time_left(self, steps: int, seconds: float, debt: float) -> TimeLeft | None:
        """Estimate the time until training ends, if anything is known about it."""
        train, row = self._train, self._row or {}
        speed = row.get("steps_per_second")
        limits = [60 * train.max_minutes - seconds] if train.max_minutes else []
        if speed:
            limits.append((train.total_steps - steps) / speed)
        if train.is_offline and row.get("updates_per_second"):
            limits.append(debt / row["updates_per_second"])
        if not limits:
            return None
        budget_left = max(min(limits), 0)
        if train.stop_at is None:
            return TimeLeft(budget_left)
        to_goal = (max(self._steps_at_goal(train.stop_at), self._first_score_at) - steps) / speed if speed else math.inf
        return TimeLeft(max(to_goal, 0), "about") if to_goal < budget_left else TimeLeft(budget_left, "at most")

    def _steps_at_goal(self, goal: float) -> float:
        """Return the step at which the trend reaches this success rate, or infinity if there is no trend."""
        if len(self._steps) < 2:
            return math.inf
        halfway = max(bisect.bisect(self._steps, self._steps[-1] / 2) - 1, 0)
        shrunk = math.log(self._failure_rates[halfway] / self._failure_rates[-1])
        to_shrink = math.log(self._failure_rates[-1] / max(1 - goal, _SMALLEST_FAILURE_RATE))
        if not shrunk:
            return math.inf
        return self._steps[-1] + (self._steps[-1] - self._steps[halfway]) * max(to_shrink, 0) / shrunk
