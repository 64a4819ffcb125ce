"""Notices rewards and observations in extreme units, and makes up for them or says so."""

import logging

import numpy as np

from mtsac.core.settings import SacSettings
from mtsac.core.spec import PolicySpec

log = logging.getLogger(__name__)

USUAL_REWARDS = (1e-3, 1e3)  # of the largest in an episode
_ROUNDING, _ENOUGH_OBSERVATIONS = 1e-6, 500


class Units:
    def __init__(self, spec: PolicySpec, settings: SacSettings) -> None:
        self._names, self._floor = spec.task_names, spec.features().deviation_floor()
        self._rescale, self._standardises = settings.rescale_extremes, spec.acting.normalize
        self._rewards_as_given = not settings.normalize_rewards
        self._reward_scale = settings.reward_scale
        self._largest_reward = np.zeros(len(self._names))
        self._rescaled = np.zeros(len(self._names), bool)
        self._said: set[str] = set()

    def see_rewards(self, task: int, rewards: np.ndarray) -> None:
        """Only a task's first rewards decide, so that its scale never jumps in the middle of a run."""
        first, largest = self._largest_reward[task] == 0, float(np.abs(rewards).max()) * self._reward_scale
        self._largest_reward[task] = max(self._largest_reward[task], largest)
        low, high = USUAL_REWARDS
        if not self._rewards_as_given or self._rescaled[task] or largest == 0 or low <= largest <= high:
            return
        found = f"task '{self._names[task]}' pays rewards of about {largest:.3g}"
        if first and self._rescale:
            self._rescaled[task] = True
            self._say("rescaled", f"{found}, so the learner divides them by their largest ('sac.rescale_extremes')")
        elif first or largest > 100 * high:
            self._say("extreme", f"{found}, and SAC learns best near 1. Set 'sac.reward_scale'.")

    def of_rewards(self) -> np.ndarray:
        """What each task's rewards are divided by."""
        return np.where(self._rescaled, self._largest_reward, 1.0)

    def floor(self, mean: np.ndarray, deviation: np.ndarray, count: np.ndarray) -> np.ndarray:
        """The least deviation that each task's features are divided by."""
        if not (self._rescale and self._standardises):
            return self._floor
        deviation = np.where(deviation > _ROUNDING * np.abs(mean), deviation, 0.0)
        widest = deviation.max(axis=1, keepdims=True)
        floor = self._floor * np.where((widest > 1e-20) & (widest < self._floor.min()), widest, 1.0)
        faint = (deviation > _ROUNDING * widest) & (deviation < floor / 30) & (count > _ENOUGH_OBSERVATIONS)
        if faint.any():
            task, feature = np.argwhere(faint)[0]
            self._say(
                "faint",
                f"observation {feature} of task '{self._names[task]}' varies by only {deviation[task, feature]:.1g}, "
                "far less than the others, and is taken for noise. If it matters, scale it up.",
            )
        return floor

    def state(self) -> dict[str, np.ndarray]:
        return {"largest_reward": self._largest_reward, "rescaled": self._rescaled}

    def _say(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning(text)
