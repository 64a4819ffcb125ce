"""The one way in which an episode becomes experience, whoever acted in it."""

import math
import secrets
from typing import Any

import numpy as np

from mtsac.core.experience import Trajectory
from mtsac.core.features import Floats
from mtsac.core.spec import PolicySpec
from mtsac.errors import Unstable

_LARGEST_REWARD = 1e30  # so that sums of them stay finite in float32


class Recorder:
    """Serves one episode, a decision at a time. `features` are those of its latest observation."""

    def __init__(self, spec: PolicySpec, task: int, observation: Any) -> None:
        self.observe, self._task, self._key = spec.features(task), task, 1 + secrets.randbelow(10**15)
        self.features = self._finite_features(observation)
        self.decisions: list[Floats] = []
        self._seen, self._rewards, self._shown = [self.features], list[float](), list[bool]()

    def add(self, decision: Floats, reward: float, observation: Any, demonstrated: bool = False) -> None:
        """One that holds a number that is not finite is not added."""
        if not math.fabs(reward) < _LARGEST_REWARD:
            raise Unstable(f"the reward is {reward}")
        self.features = self._finite_features(observation)
        self._seen.append(self.features)
        self.decisions.append(decision)
        self._rewards.append(reward)
        self._shown.append(demonstrated)

    def take(self, terminated: bool, solved: bool) -> Trajectory:
        """What has been added since the last call."""
        features, actions, rewards = (np.array(one, np.float32) for one in (self._seen, self.decisions, self._rewards))
        shown = np.array(self._shown, bool)
        self._seen, self.decisions, self._rewards, self._shown = [self.features], [], [], []
        return Trajectory(self._task, features, actions, rewards, terminated, self._key, solved, shown)

    def _finite_features(self, observation: Any) -> Floats:
        features = self.observe(observation)
        if not np.isfinite(features).all():
            raise Unstable("an observation is not finite")
        return features
