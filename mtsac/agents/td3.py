"""TD3 (Fujimoto et al., 2018): a deterministic actor, twin critics, and targets that are smoothed by noise."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from mtsac.agents.agent import Agent, Trained
from mtsac.agents.nets import Nets
from mtsac.agents.round import Round
from mtsac.agents.sac import Objective
from mtsac.replay.batches import Batch


class SmoothedObjective(Objective):
    def __init__(self, noise: float = 0.2, noise_limit: float = 0.5) -> None:
        self.noise, self.noise_limit = noise, noise_limit

    def target(self, nets: Nets, batch: Batch) -> Tensor:
        action, _ = nets.act(batch.next_features, target=True)
        noise = (self.noise * torch.randn_like(action)).clamp(-self.noise_limit, self.noise_limit)
        value = self.pool(nets.q(batch.next_features, (action + noise).clamp(-1, 1), target=True))
        return batch.reward + batch.discount * value

    def actor_loss(self, nets: Nets, batch: Batch) -> Tensor:
        return -nets.q(batch.features, nets.act(batch.features)[0])[0]


class TD3(Agent):
    losses, head = SmoothedObjective, "deterministic"
    # The minimum of the critics and its own losses define TD3, whatever the tasks' recipe has.
    defaults: ClassVar[dict[str, Any]] = {"sac.twin_value": "min", "sac.objective": "sac"}

    def networks(self) -> dict[str, Trained]:
        settings = self.settings
        return {
            "actor": Trained(settings.actor_learning_rate, target=True),
            "critics": Trained(settings.critic_learning_rate, members=settings.critics, target=True),
        }

    def round(self, nets: Round, rows: Batch) -> None:
        rows = nets.with_target(self.objective.target, rows)
        for batch in rows.split(self.settings.actor_every):
            nets.step("critics", self.objective.critic_loss, batch)
        nets.step("actor", self.objective.actor_loss, batch)
        nets.follow("actor")
        nets.follow("critics")
