"""The one way in which an episode becomes experience, whoever acted in it."""

import math
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from mtsac.errors import Unstable
from mtsac.records.experience import Trajectory
from mtsac.records.spec import PolicySpec
from mtsac.spaces.features import Floats

LARGEST_REWARD = 1e30  # so that sums of them stay finite in float32
_SLICE_FEATURES = 2**24  # of a long episode's, that are in memory at once


class Episode(NamedTuple):
    """A whole one, step by step, as it happened."""

    observations: Sequence[Any]  # raw, and one more than the actions
    actions: np.ndarray  # those that were executed, in the task's own bounds
    rewards: np.ndarray
    terminated: bool
    success: bool | None
    shown: np.ndarray  # for each step: whether its action is one to learn from, and not the policy's own


class Recorder:
    """Serves one episode, a decision at a time. `features` are those of its latest observation."""

    def __init__(self, spec: PolicySpec, task: int, observation: Any) -> None:
        self.observe, self._task, self._key = spec.features(task), task, 1 + secrets.randbelow(10**15)
        self.features = self._finite_features(observation)
        self.decisions: list[Floats] = []
        self._seen, self._rewards, self._shown = [self.features], list[float](), list[bool]()

    def add(self, decision: Floats, reward: float, observation: Any, demonstrated: bool = False) -> None:
        """One that holds a number that is not finite is not added."""
        if not math.fabs(reward) < LARGEST_REWARD:
            raise Unstable(f"the reward is {reward}")
        if demonstrated and not np.isfinite(decision).all():
            raise Unstable("a correction is not finite")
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


def trajectory_of(spec: PolicySpec, task: int, episode: Episode, pays_at_decisions: bool = False) -> Trajectory:
    """A held action is the mean of those that it stands for."""
    recorder, repeat = Recorder(spec, task, episode.observations[0]), spec.acting.action_repeat
    decisions = decisions_of(spec, task, episode.actions)
    for start in range(0, len(decisions), repeat):
        held = slice(start, end := min(start + repeat, len(decisions)))
        reward = episode.rewards[end - 1] if pays_at_decisions else episode.rewards[held].sum() / repeat
        recorder.add(decisions[held].mean(0), reward, episode.observations[end], bool(episode.shown[held].any()))
    return replace(recorder.take(episode.terminated, solved=bool(episode.success)), episode=0)  # it has no other pieces


def trajectories_in_slices(
    spec: PolicySpec, task: int, episode: Episode, discount: float
) -> Iterator[tuple[int, Trajectory]]:
    """Yield an episode of any length as trajectories of a bounded size, each with its number of steps."""
    length, earlier_return = max(_SLICE_FEATURES // spec.feature_size, 16) * spec.acting.action_repeat, 0.0
    for first in range(0, len(episode.actions), length):
        steps, is_last = slice(first, first + length), first + length >= len(episode.actions)
        observations, terminated = episode.observations[first : first + length + 1], episode.terminated and is_last
        actions, rewards, shown = episode.actions[steps], episode.rewards[steps], episode.shown[steps]
        trajectory = trajectory_of(
            spec, task, Episode(observations, actions, rewards, terminated, episode.success, shown)
        )
        yield len(actions), replace(trajectory, earlier_return=earlier_return)
        for reward in trajectory.rewards.tolist():
            earlier_return = discount * earlier_return + reward


def decisions_of(spec: PolicySpec, task: int, actions: np.ndarray) -> Floats:
    """The inverse of `Policy.to_env`, for rows of actions."""
    bounds, rows = spec.spaces.tasks[task], np.reshape(actions, (len(actions), -1))
    if spec.spaces.choices:
        return np.equal(rows - bounds.low[0], np.arange(spec.spaces.choices)).astype(np.float32)
    low, high, decisions = (
        np.array(bounds.low),
        np.array(bounds.high),
        np.zeros((len(rows), spec.action_size), np.float32),
    )
    decisions[:, : len(low)] = ((2 * rows - high - low) / np.where(high > low, high - low, np.inf)).clip(-1, 1)
    return decisions
