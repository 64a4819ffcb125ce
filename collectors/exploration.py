"""How a collector explores, beyond the policy's own sampling. The action that is taken is the one that is stored.

- **Held noise.** Fresh noise at every decision averages out before a body has moved.
- **Guides.** Random actions all but never grasp and lift an object, but another task's policy that lifts objects does.
- **Pushes.** A policy in a local optimum repeats it. An offset that is held for a while leads somewhere else.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtsac.acting.policy import Policy
from mtsac.settings.schema import TrainSettings
from mtsac.spaces.features import Floats
from mtsac.wire.messages import TaskProgress

_PUSH_SIZES = (0.0, 0.5, 1.0, 2.0)  # deviations, before the tanh
_FIRST_PUSH, _PUSH_LASTS = (0.2, 0.8), (0.05, 0.2)  # shares of an episode


class Guide(NamedTuple):
    """From step `start` of an episode up to `stop`, the policy acts as it would in another task."""

    task: int
    start: int
    stop: int


def draw_guide(task: int, progress: Sequence[TaskProgress], share: float, rng: np.random.Generator) -> Guide | None:
    """Each other task is the guide in proportion to its training success."""
    skill = np.array([one.success for one in progress])
    need, skill[task] = 1 - skill[task], 0.0
    if rng.random() >= share * need * min(skill.sum(), 1.0):
        return None
    length = progress[task].episode_steps
    # Half of the guides open the episode. The others carry on from where the task's own policy has got to.
    start = rng.choice([0.0, rng.uniform(0, 0.75)])
    stop = start + rng.uniform(0.125, 0.75)
    return Guide(int(rng.choice(len(skill), p=skill / skill.sum())), round(start * length), round(stop * length))


class Explorer:
    """Serves one episode. `steps` is how far that has come."""

    def __init__(
        self, task: int, progress: Sequence[TaskProgress], settings: TrainSettings, policy: Policy, seed: int
    ) -> None:
        self._task, self._policy, self._rng = task, policy, np.random.default_rng(seed)
        self._length, self._renewal = progress[task].episode_steps, 1 / settings.noise_hold
        self._noise = policy.head.noise(self._rng)
        self._guide = draw_guide(task, progress, settings.guided_share, self._rng)
        self._push = np.zeros(policy.head.size, np.float32)
        pushed = progress[task].stuck and self._rng.random() < settings.pushed_share
        self._next_push = self._rng.uniform(*_FIRST_PUSH) * self._length if pushed else math.inf

    def policy_input(self, features: Floats, background: list[int], steps: int) -> tuple[Floats, int]:
        """The features and the task that the policy is asked about."""
        guide = self._guide
        if guide is None or not guide.start <= steps < guide.stop:
            return features, self._task
        means, seen = self._policy.tensors["task_mean"], features.copy()
        seen[background] += means[guide.task, background] - means[self._task, background]
        return seen, guide.task

    def noise(self) -> Floats:
        if self._renewal == 1 or self._rng.random() < self._renewal:
            self._noise = self._policy.head.noise(self._rng)
        return self._noise

    def push(self, steps: int) -> Floats:
        """What is added to the policy's mean."""
        if steps >= self._next_push:
            size = _PUSH_SIZES[self._rng.integers(len(_PUSH_SIZES))]
            self._push = size * self._rng.standard_normal(len(self._push), np.float32)
            self._next_push = steps + self._rng.uniform(*_PUSH_LASTS) * self._length
        return self._push


class Explorers:
    """As `Explorer`, for all the members of a batched simulator, and with no guides."""

    def __init__(self, members: int, settings: TrainSettings, policy: Policy, seed: int) -> None:
        self._settings, self._head, self._rng = settings, policy.head, np.random.default_rng(seed)
        self._noise = self._head.noise(self._rng, members)
        self._push, self._next_push = np.zeros_like(self._noise), np.full(members, math.inf)

    def begin(self, which: np.ndarray, progress: TaskProgress) -> None:
        """These members start an episode."""
        pushed = progress.stuck & (self._rng.random(len(which)) < self._settings.pushed_share)
        first = self._rng.uniform(*_FIRST_PUSH, len(which)) * progress.episode_steps
        self._push[which], self._next_push[which] = 0, np.where(pushed, first, math.inf)

    def noise(self, deciding: np.ndarray) -> Floats:
        fresh, hold = self._head.noise(self._rng, len(deciding)), self._settings.noise_hold
        if hold > 1:
            fresh = np.where((deciding & (self._rng.random(len(fresh)) < 1 / hold))[:, None], fresh, self._noise)
        self._noise = fresh
        return fresh

    def push(self, steps: np.ndarray, progress: TaskProgress) -> Floats:
        if count := np.count_nonzero(due := steps >= self._next_push):
            sizes = self._rng.choice(_PUSH_SIZES, (count, 1))
            self._push[due] = sizes * self._rng.standard_normal((count, self._head.size))
            self._next_push[due] = steps[due] + self._rng.uniform(*_PUSH_LASTS, count) * progress.episode_steps
        return self._push
