"""An A3C worker's job: act on one version of the model, and compute the gradient on that same version."""

import numpy as np
import torch

from collectors.single_episodes import SingleEpisodes
from collectors.worker import Heartbeat
from mtsac.acting.policy import Policy
from mtsac.agents.a3c.loss import loss, take_gradient
from mtsac.envs.env import heartbeats_to
from mtsac.envs.pool import EnvPool
from mtsac.networks.building import plain_torch
from mtsac.records.experience import Gradients, Trajectory
from mtsac.replay.links import inputs_of
from mtsac.settings.schema import Config
from mtsac.spaces.statistics import moments_of
from mtsac.wire.messages import Act


class GradientWorker:
    """Plays a few decisions of one task at a time. Each task's episode goes on when that task is next asked for."""

    def __init__(self, config: Config, pool: EnvPool, heartbeat: Heartbeat) -> None:
        self._config, self._pool, self._heartbeat = config, pool, heartbeat
        self._episodes: SingleEpisodes | None = None

    def __call__(self, work: Act, policy: Policy) -> Gradients:
        config, rng = self._config, np.random.default_rng(work.seed)
        if self._episodes is None:
            self._episodes = SingleEpisodes(self._pool, policy, slots=len(config.tasks), explores=False)
        slice_steps = config.a3c.rollout_steps * config.policy.action_repeat
        with heartbeats_to(self._heartbeat):
            chunk = self._episodes.collect(work, policy, rng, slice_steps)
        gradient = moments = None
        if played := chunk.trajectories:
            features = inputs_of(played, policy.spec)
            segment = Trajectory(played.tasks[0], features, played.actions, played.rewards, played.terminated[0])
            with torch.enable_grad(), plain_torch():
                loss(policy.model, segment, config.a3c).backward()  # type: ignore[no-untyped-call]
            gradient = take_gradient(policy.model)
            if config.policy.normalize:
                moments = moments_of(features[:, : policy.spec.inputs.actor_number_size])
        return Gradients(
            version=policy.version,
            ticket=work.ticket,
            step_counts=chunk.step_counts,
            outcomes=chunk.outcomes,
            faults=chunk.faults,
            gradient=gradient,
            feature_moments=moments,
        )
