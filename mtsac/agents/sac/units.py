"""Brings rewards to a size that critics learn from."""

import itertools

import numpy as np

from mtsac.core.settings import SacSettings

MIN_BEST_REWARD = 0.1  # under `sac.normalize_rewards`
LARGEST_RETURN = 10.0  # under `sac.normalize_returns`


class Units:
    def __init__(self, tasks: int, settings: SacSettings) -> None:
        self._settings, self._largest_return = settings, np.zeros(tasks)
        self._best_reward = np.full(tasks, MIN_BEST_REWARD)

    def see_rewards(self, task: int, rewards: np.ndarray) -> None:
        settings = self._settings
        self._best_reward[task] = max(self._best_reward[task], rewards.mean(dtype=float))
        if not settings.normalize_rewards:
            returns = itertools.accumulate(rewards.tolist(), lambda total, reward: settings.discount * total + reward)
            self._largest_return[task] = max(self._largest_return[task], *map(abs, returns))

    def reward_scales(self) -> np.ndarray:
        """What each task's rewards are multiplied by."""
        settings, units = self._settings, np.ones(len(self._best_reward))
        if settings.normalize_rewards:
            units = self._best_reward
        elif settings.normalize_returns:
            units = np.where(self._largest_return > 1e-30, self._largest_return / LARGEST_RETURN, 1.0)
        return settings.reward_scale / units

    def state(self) -> dict[str, np.ndarray]:
        return {"best_reward": self._best_reward, "largest_return": self._largest_return}
