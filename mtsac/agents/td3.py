"""TD3 (Fujimoto et al., 2018): a deterministic actor, twin critics, and target policy smoothing."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from mtsac.agents.agent import Agent, Trained
from mtsac.agents.nets import Nets
from mtsac.agents.round import Round
from mtsac.agents.sac import Objective
from mtsac.replay.batches import Batch


class SmoothedObjective(Objective):
    """TD3's losses. `noise` is the standard deviation of the smoothing noise, which is clipped to ±`noise_limit`."""

    def __init__(self, noise: float = 0.2, noise_limit: float = 0.5) -> None:
        self.noise = noise
        self.noise_limit = noise_limit

    def target(self, nets: Nets, batch: Batch) -> Tensor:
        """Return y = r + γ min Q̄(s', π̄(s') + noise), with Q̄ the target critics and π̄ the target actor."""
        action, _ = nets.act(batch.next_features, target=True)
        noise = (self.noise * torch.randn_like(action)).clamp(-self.noise_limit, self.noise_limit)
        value = self.pool(nets.q(batch.next_features, (action + noise).clamp(-1, 1), target=True))
        return batch.reward + batch.discount * value

    def actor_loss(self, nets: Nets, batch: Batch) -> Tensor:
        """Return -Q(s, π(s)), with Q the first critic."""
        action, _ = nets.act(batch.features)
        return -nets.q(batch.features, action)[0]


class TD3(Agent):
    """The algorithm `td3`. A round is `sac.actor_every` critic steps and one actor step."""

    losses = SmoothedObjective
    objective: SmoothedObjective
    head = "deterministic"
    # TD3 takes the minimum of its critics and uses the losses above, whatever the recipe says.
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
