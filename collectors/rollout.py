"""Training episodes: one at a time, a decision at a time."""

import math
from typing import Any

import numpy as np

from mtsac.core.features import Floats, Observer, as_seen_in
from mtsac.core.scores import Outcome
from mtsac.core.settings import Config
from mtsac.policy.policy import Policy
from mtsac.suites.env import Unstable
from mtsac.suites.pool import Suite
from mtsac.wire.messages import Guide, Trajectory

_LARGEST_REWARD = 1e30  # so that sums of them stay finite in float32


class Rollout:
    """`features` are those of the current observation. Steps are recorded until `cut` takes them."""

    def __init__(
        self,
        task: int,
        config: Config,
        suite: Suite,
        policy: Policy,
        rng: np.random.Generator,
        guide: Guide | None = None,
    ) -> None:
        self.task, self._guide = task, guide
        self.steps = 0
        self.terminated = self.done = False
        self._suite, self._policy, self._limit = suite, policy, config.train.episode_steps
        self._total_reward = 0.0
        self._success: bool | None = None
        self._void = False
        self._observe = Observer(policy.spec)
        start = suite.training_start(task, rng)
        self._env = suite.take(task)
        self.features = self._finite_features(self._env.reset(*start))
        self._recorded: tuple[list[Floats], list[Any], list[float]] = [self.features], [], []

    def question(self) -> tuple[Floats, int]:
        """The features and the task that the next decision is asked for."""
        guide = self._guide
        if guide is None or not guide.start <= self.steps < guide.stop:
            return self.features, self.task
        means = self._policy.model.task_mean.numpy()
        return as_seen_in(self._policy.spec, self.features, means[self.task], means[guide.task]), guide.task

    def step(self, decision: Any) -> None:
        """A step that goes wrong is not recorded, and the episode ends before it."""
        repeat = min(self._policy.spec.acting.action_repeat, self._limit - self.steps)
        try:
            if not np.isfinite(decision).all():
                raise Unstable("the policy's action is not finite")
            step = self._env.step(self._policy.to_env(self.task, decision), repeat)
            if not math.fabs(step.reward) < _LARGEST_REWARD:
                raise Unstable(f"the reward is {step.reward}")
            self.features = self._finite_features(step.observation)
        except Unstable:
            if self.steps == 0:
                raise  # nothing can be learned from such a task, so it counts as failing
            self._void = self.done = True
            return
        self.steps += step.steps
        self._total_reward += step.reward * repeat
        self._success = self._success or (self._success if step.success is None else step.success)
        self.terminated = step.terminated
        self.done = step.terminated or step.truncated or self.steps >= self._limit
        features, decisions, rewards = self._recorded
        features.append(self.features)
        decisions.append(decision)
        rewards.append(step.reward)

    def cut(self) -> Trajectory:
        """What was recorded since the last cut."""
        features, actions, rewards = (np.array(rows, np.float32) for rows in self._recorded)
        self._recorded = [self.features], [], []
        return Trajectory(self.task, features, actions, rewards, self.terminated)

    def finish(self) -> Outcome:
        self._suite.give_back(self.task, self._env)
        return Outcome(self.task, self.steps, self._total_reward, self._success and not self._void, self._void)

    def _finite_features(self, observation: Any) -> Floats:
        features = self._observe(observation)
        if not np.isfinite(features).all():
            raise Unstable("an observation is not finite")
        return features
