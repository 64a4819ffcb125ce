"""Collects a chunk: whole episodes side by side, on one version, with one forward pass for all."""

from typing import Any

import numpy as np

from collectors.rollout import Rollout
from collectors.worker import Pulse, fault_of
from mtsac.config.settings import Config
from mtsac.policy.policy import Policy
from mtsac.tasks.suite import Suite
from mtsac.wire.messages import Act, Fault, Trajectory, Transitions


class _Recording:
    def __init__(self, rollout: Rollout) -> None:
        self.rollout = rollout
        self._features, self._actions, self._rewards = [rollout.features], list[Any](), list[float]()

    def step(self, decision: Any) -> None:
        if (reward := self.rollout.step(decision)) is not None:
            self._features.append(self.rollout.features)
            self._actions.append(decision)
            self._rewards.append(reward)

    def trajectory(self) -> Trajectory:
        features, actions, rewards = (
            np.array(rows, np.float32) for rows in (self._features, self._actions, self._rewards)
        )
        return Trajectory(self.rollout.task, features, actions, rewards, self.rollout.terminated)


class Collector:
    def __init__(self, config: Config, suite: Suite, pulse: Pulse) -> None:
        self._config, self._suite, self._pulse = config, suite, pulse

    def __call__(self, work: Act, policy: Policy) -> Transitions:
        """The result depends on the work and the weights alone. A task that raises loses only its own episode."""
        rng = np.random.default_rng(work.seed)
        recordings: list[_Recording] = []
        faults: list[Fault] = []
        for task in work.tasks:
            try:
                recordings.append(_Recording(Rollout(task, self._config, self._suite, policy, rng)))
            except Exception:
                faults.append(fault_of(task))
            self._pulse()

        while running := [recording for recording in recordings if not recording.rollout.done]:
            if work.random:
                decisions = rng.uniform(-1, 1, (len(running), policy.spec.action_size)).astype(np.float32)
            else:
                features = np.array([recording.rollout.features for recording in running])
                decisions = policy.decide(features, [recording.rollout.task for recording in running], rng)
            for recording, decision in zip(running, decisions, strict=True):
                try:
                    recording.step(decision)
                except Exception:
                    faults.append(fault_of(recording.rollout.task))
                    recordings.remove(recording)
                self._pulse()

        outcomes = tuple(recording.rollout.finish() for recording in recordings)
        return Transitions(
            version=policy.version,
            ticket=work.ticket,
            steps=sum(outcome.steps for outcome in outcomes),
            outcomes=outcomes,
            faults=tuple(faults),
            trajectories=tuple(recording.trajectory() for recording in recordings),
        )
