"""Brings rewards and observations to sizes that networks learn from, or says that they are not."""

import itertools
import logging

import numpy as np

from mtsac.core.settings import SacSettings
from mtsac.core.spec import PolicySpec

log = logging.getLogger(__name__)

USUAL_REWARDS = (1e-3, 1e3)  # of the largest in an episode
MIN_BEST_REWARD = 0.1  # under `sac.normalize_rewards`
LARGEST_RETURN = 10.0  # under `sac.normalize_returns`
_ROUNDING, _ENOUGH_OBSERVATIONS = 1e-6, 500


class Units:
    def __init__(self, spec: PolicySpec, settings: SacSettings) -> None:
        self._names, self._floor = spec.task_names, spec.features().deviation_floor()
        self._rescale, self._standardises = settings.rescale_extremes, spec.acting.normalize
        self._settings, self._largest_return = settings, np.zeros(len(self._names))
        self._best_reward = np.full(len(self._names), MIN_BEST_REWARD)
        self._said: set[str] = set()

    def see_rewards(self, task: int, rewards: np.ndarray) -> None:
        settings = self._settings
        self._best_reward[task] = max(self._best_reward[task], rewards.mean(dtype=float))
        if settings.normalize_rewards:
            return
        returns = itertools.accumulate(rewards.tolist(), lambda total, reward: settings.discount * total + reward)
        first, largest = self._largest_return[task] == 0, float(np.abs(rewards).max()) * settings.reward_scale
        self._largest_return[task] = max(self._largest_return[task], *map(abs, returns))
        low, high = USUAL_REWARDS
        if not settings.normalize_returns and (
            largest > 100 * high or (first and largest and not low < largest < high)
        ):
            self._say(
                "extreme",
                f"task '{self._names[task]}' pays rewards of about {largest:.3g}, and SAC learns best near 1. "
                "Set 'sac.reward_scale', or 'sac.normalize_returns: true'.",
            )

    def reward_scales(self) -> np.ndarray:
        """What each task's rewards are multiplied by."""
        settings, units = self._settings, np.ones(len(self._names))
        if settings.normalize_rewards:
            units = self._best_reward
        elif settings.normalize_returns:
            units = np.where(self._largest_return > 1e-30, self._largest_return / LARGEST_RETURN, 1.0)
        return settings.reward_scale / units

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
        return {"best_reward": self._best_reward, "largest_return": self._largest_return}

    def _say(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning(text)
