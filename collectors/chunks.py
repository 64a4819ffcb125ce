"""Collects a chunk: whole episodes side by side, on one version, with one forward pass for all."""

from itertools import zip_longest

import numpy as np

from collectors.rollout import Rollout
from collectors.worker import TASK_ERRORS, Pulse, fault_of
from mtsac.core.experience import Fault, Trajectories, Transitions
from mtsac.core.settings import Config
from mtsac.policy.policy import Policy
from mtsac.suites.pool import EnvPool
from mtsac.wire.messages import Act


class Collector:
    def __init__(self, config: Config, pool: EnvPool, pulse: Pulse) -> None:
        self._config, self._pool, self._pulse = config, pool, pulse

    def __call__(self, work: Act, policy: Policy) -> Transitions:
        """The result depends on the work and the weights alone. A task that raises loses only its own episode."""
        rng = np.random.default_rng(work.seed)
        rollouts: list[Rollout] = []
        faults: list[Fault] = []
        for task, guide in zip_longest(work.tasks, work.guides):
            try:
                rollouts.append(Rollout(task, self._config, self._pool, policy, rng, guide))
            except TASK_ERRORS:
                faults.append(fault_of(task))
            self._pulse()

        while running := [rollout for rollout in rollouts if not rollout.done]:
            if work.random:
                decisions = rng.uniform(-1, 1, (len(running), policy.spec.action_size)).astype(np.float32)
            else:
                features, tasks = zip(*(rollout.policy_input() for rollout in running), strict=True)
                decisions = policy.decide(np.array(features), list(tasks), rng)
            for rollout, decision in zip(running, decisions, strict=True):
                try:
                    rollout.step(decision)
                except TASK_ERRORS:
                    faults.append(fault_of(rollout.task))
                    rollouts.remove(rollout)
                self._pulse()

        real, imagined = [rollout.take_trajectory() for rollout in rollouts], []
        for rollout, trajectory in zip(rollouts, real, strict=True):
            try:
                imagined += rollout.in_hindsight(trajectory, rng)
            except TASK_ERRORS:
                faults.append(fault_of(rollout.task))
        outcomes = tuple(rollout.finish() for rollout in rollouts)
        return Transitions(
            version=policy.version,
            ticket=work.ticket,
            spans=tuple(rollout.take_span() for rollout in rollouts),
            outcomes=outcomes,
            faults=tuple(faults),
            trajectories=Trajectories.join(real) if real else None,
            relabelled=Trajectories.join(imagined) if imagined else None,
        )
