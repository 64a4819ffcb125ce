"""A3C's worker job: act on one frozen model, then take the gradient on that same model."""

import numpy as np
import torch

from collectors.rollout import Rollout
from collectors.worker import TASK_ERRORS, Heartbeat, fault_of
from mtsac.acting.policy import Policy
from mtsac.agents.a3c.loss import loss, take_gradient
from mtsac.envs.pool import EnvPool
from mtsac.networks.building import plain_torch
from mtsac.records.experience import Gradients
from mtsac.settings.schema import Config
from mtsac.spaces.statistics import moments_of
from mtsac.wire.messages import Act


class GradientWorker:
    def __init__(self, config: Config, pool: EnvPool, heartbeat: Heartbeat) -> None:
        self._config, self._pool, self._heartbeat = config, pool, heartbeat
        self._paused: dict[int, Rollout] = {}  # by task: its episode goes on at its next turn

    def __call__(self, work: Act, policy: Policy) -> Gradients:
        task, rng = work.tasks[0], np.random.default_rng(work.seed)
        try:
            rollout = self._paused.pop(task, None) or Rollout(task, self._config, self._pool, policy, rng)
            for _ in range(self._config.a3c.rollout_steps):
                if rollout.done or not (allowed := work.most_steps - rollout.unreported_steps):
                    break
                rollout.step(policy.decide(rollout.recorder.features[None], [task], rng)[0], allowed)
                self._heartbeat()
        except TASK_ERRORS:
            return Gradients(
                version=policy.version, ticket=work.ticket, step_counts=(), faults=(fault_of(task),), gradient=None
            )
        segment = rollout.take_trajectory()
        seen = segment.features[:, : policy.spec.layout.actor_number_size]
        if not rollout.done:
            self._paused[task] = rollout
        if len(segment.rewards):
            with torch.enable_grad(), plain_torch():
                loss(policy.model, segment, self._config.a3c).backward()  # type: ignore[no-untyped-call]
        return Gradients(
            version=policy.version,
            ticket=work.ticket,
            step_counts=(rollout.take_span(),),
            outcomes=(rollout.finish(),) if rollout.done else (),
            gradient=take_gradient(policy.model) if len(segment.rewards) else None,
            feature_moments=moments_of(seen) if self._config.policy.normalize else None,
        )
