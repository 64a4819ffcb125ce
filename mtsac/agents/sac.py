"""Soft actor-critic (Haarnoja et al., 2018), with a temperature for each task.

Each loss gives one value for each row of its batch, and trains only the network that `nets.step` names with it.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtsac.agents.agent import Agent, Trained
from mtsac.agents.nets import Nets
from mtsac.agents.round import Round
from mtsac.engine.plug_in import PlugIn
from mtsac.replay.batches import Batch


class Objective(PlugIn):
    """SAC's losses. To change a loss, derive a class from this one and override that method."""

    features: int  # the width of `batch.features`
    actions: int  # the width of `batch.action`
    critic_outputs = 1  # how many numbers a critic gives for one action
    hooks = "target", "critic_loss", "actor_loss", "q_value", "pool"

    def target(self, nets: Nets, batch: Batch) -> Tensor:
        """Return y = r + γ (Q̄(s', a') - α log π(a' | s')), with a' from the policy and Q̄ the target critics."""
        action, log_prob = nets.act(batch.next_features)
        value = self.pooled_q(nets, batch.next_features, action, target=True)
        return batch.reward + batch.discount * (value - nets.temperature[batch.task] * log_prob)

    def critic_loss(self, nets: Nets, batch: Batch) -> Tensor:
        """Return ½ (Q(s, a) - y)², or the Huber loss, summed over the critics."""
        q = nets.q(batch.features, batch.action)
        if self.settings.critic_loss == "huber":
            return F.huber_loss(q, batch.target.expand_as(q), reduction="none").sum(0)
        return (q - batch.target).square().sum(0) / 2

    def actor_loss(self, nets: Nets, batch: Batch) -> Tensor:
        """Return α log π(a | s) - Q(s, a), with a from the policy."""
        action, log_prob = nets.act(batch.features)
        return nets.temperature[batch.task] * log_prob - self.pooled_q(nets, batch.features, action)

    def q_value(self, outputs: Tensor) -> Tensor:
        """Turn the critics' outputs, [critics, rows, critic_outputs], into their values, [critics, rows]."""
        return outputs[..., 0]

    def pool(self, q: Tensor) -> Tensor:
        """Reduce the critics' values, [critics, rows], to their minimum or mean, as `sac.twin_value` says."""
        return q.mean(0) if self.settings.twin_value == "mean" else functools.reduce(torch.minimum, q.unbind())

    def pooled_q(self, nets: Nets, features: Tensor, action: Tensor, target: bool = False) -> Tensor:
        """Return one value for each row. Discrete actions are each pooled before the expectation over them."""
        if not nets.is_discrete:
            return self.pool(nets.q(features, action, target=target))
        q = nets.q_by_action(features, target=target)
        return (action * self.pool(q.flatten(1)).view_as(action)).sum(1)


class SAC(Agent):
    """The algorithm `sac`. A round is `sac.actor_every` critic steps, one actor step and one temperature step."""

    losses = Objective
    objective: Objective

    def networks(self) -> dict[str, Trained]:
        settings = self.settings
        return {
            "actor": Trained(settings.actor_learning_rate),
            "critics": Trained(settings.critic_learning_rate, members=settings.critics, target=True),
            "temperature": Trained(settings.temperature_learning_rate, self.log_temperatures, plain=True),
        }

    def round(self, nets: Round, rows: Batch) -> None:
        rows = nets.with_target(self.objective.target, rows)
        for batch in rows.split(self.settings.actor_every):
            nets.step("critics", self.objective.critic_loss, batch)
        nets.step("actor", self.objective.actor_loss, batch)
        nets.step("temperature", self.temperature_loss, batch)
        nets.follow("critics")

    def temperature_loss(self, nets: Nets, batch: Batch) -> Tensor:
        """Return log α (H - H̄). A task's temperature α falls while its entropy H is above the target H̄."""
        return nets.temperature.log()[batch.task] * (nets.entropy(batch) - nets.target_entropy[batch.task])

    def log_temperatures(self) -> nn.Module:
        """Build the module that holds each task's log α."""
        start = torch.full((self.tasks,), math.log(self.settings.initial_temperature))
        return nn.ParameterDict({"task_log_temperature": start})
