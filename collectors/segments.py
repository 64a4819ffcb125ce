"""A3C's worker job: act on one frozen model, then take the gradient on that same model."""

import numpy as np
import torch

from collectors.rollout import Rollout
from collectors.worker import TASK_ERRORS, Pulse, fault_of
from mtsac.agents.a3c.loss import loss, take_gradient
from mtsac.core.experience import Gradients
from mtsac.core.settings import Config
from mtsac.core.statistics import moments_of
from mtsac.networks.building import plain_torch
from mtsac.policy.policy import Policy
from mtsac.suites.pool import EnvPool
from mtsac.wire.messages import Act


class GradientWorker:
    def __init__(self, config: Config, pool: EnvPool, pulse: Pulse) -> None:
        self._config, self._pool, self._pulse = config, pool, pulse
        self._paused: dict[int, Rollout] = {}  # by task: its episode goes on at its next turn

    def __call__(self, work: Act, policy: Policy) -> Gradients:
        task, rng = work.tasks[0], np.random.default_rng(work.seed)
        try:
            rollout = self._paused.pop(task, None) or Rollout(task, self._config, self._pool, policy, rng)
            for _ in range(self._config.a3c.rollout_steps):
                if rollout.done or not (allowed := work.most_steps - rollout.unreported_steps):
                    break
                rollout.step(policy.decide(rollout.recorder.features[None], [task], rng)[0], allowed)
                self._pulse()
        except TASK_ERRORS:
            return Gradients(
                version=policy.version, ticket=work.ticket, spans=(), faults=(fault_of(task),), gradient=None
            )
        segment = rollout.take_trajectory()
        seen = segment.features[:, : policy.spec.sight.actor_number_size]
        if not rollout.done:
            self._paused[task] = rollout
        if len(segment.rewards):
            with torch.enable_grad(), plain_torch():
                loss(policy.model, segment, self._config.a3c).backward()  # type: ignore[no-untyped-call]
        return Gradients(
            version=policy.version,
            ticket=work.ticket,
            spans=(rollout.take_span(),),
            outcomes=(rollout.finish(),) if rollout.done else (),
            gradient=take_gradient(policy.model) if len(segment.rewards) else None,
            feature_moments=moments_of(seen) if self._config.policy.normalize else None,
        )
