"""SAC's losses. An own objective derives from them, and overrides what it changes."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from mtsac.agents.sac.nets import Nets
from mtsac.agents.sac.part import Part
from mtsac.agents.sac.sampling import Batch


class Objective(Part):
    """`target`, `critic_loss` and `actor_loss` each give one value for each row of the batch."""

    features: int
    actions: int
    critic_outputs = 1
    hooks = "target", "critic_loss", "actor_loss", "q_value", "pool"

    def target(self, nets: Nets, batch: Batch) -> Tensor:
        action, log_prob = nets.act(batch.next_features, batch.task)
        value = self.pool(nets.q(batch.next_features, action, batch.task, target=True))
        return batch.reward + batch.discount * (value - nets.temperature[batch.task] * log_prob)

    def critic_loss(self, nets: Nets, batch: Batch) -> Tensor:
        q = nets.q(batch.features, batch.action, batch.task)
        if self.settings.critic_loss == "huber":
            return F.huber_loss(q, batch.target.expand_as(q), reduction="none").sum(0)
        return (q - batch.target).square().sum(0) / 2

    def actor_loss(self, nets: Nets, batch: Batch) -> Tensor:
        action, log_prob = nets.act(batch.features, batch.task)
        return nets.temperature[batch.task] * log_prob - self.pool(nets.q(batch.features, action, batch.task))

    def q_value(self, outputs: Tensor) -> Tensor:
        """From the critics' outputs, [critics, rows, critic_outputs], to their values, [critics, rows]."""
        return outputs[..., 0]

    def pool(self, q: Tensor) -> Tensor:
        """From the critics' values to one for each row."""
        return q.mean(0) if self.settings.twin_value == "mean" else functools.reduce(torch.minimum, q.unbind())
