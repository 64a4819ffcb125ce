"""Learning from labels alone: a teacher's on the policy's own episodes (DAgger; Ross et al., 2011), or demonstrations.

Where parts of the observation are hidden from the policy, an estimator learns to tell them from what it sees. That
trains the encoder to find the objects, and it takes no part in acting.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from mtsac.agents.agent import Agent, Trained
from mtsac.agents.nets import Nets
from mtsac.agents.round import Round
from mtsac.agents.sac import Objective
from mtsac.networks.perceptron import MultiHead
from mtsac.replay.batches import Batch, standardised


class Imitation(Agent):
    """`sac.imitation` adds the error of the action to any actor's loss, so all that is left here is the estimator's."""

    losses = Objective

    def __init__(self, estimation: float = 1.0) -> None:
        self.hidden = slice(self.layout.actor_number_size, self.layout.number_size)
        self.estimation = estimation * (self.hidden.stop > self.hidden.start) * self.layout.has_images

    def networks(self) -> dict[str, Trained]:
        rate = self.settings.actor_learning_rate
        estimator = {"estimator": Trained(rate, self.estimator, trained_with="actor")} if self.estimation else {}
        return {"actor": Trained(rate)} | estimator

    def round(self, nets: Round, rows: Batch) -> None:
        for batch in rows.split(self.settings.actor_every):
            nets.step("actor", self.estimation_loss, batch)

    def estimation_loss(self, nets: Nets, batch: Batch) -> Tensor:
        if not self.estimation:
            return 0 * batch.reward
        numbers = batch.features[:, : self.hidden.stop]
        if not nets.assembly.spec.acting.normalize:
            numbers = standardised(nets.inputs, numbers, batch.task)
        estimates = nets.call("estimator", nets.seen_by("actor", batch.features))
        self.log("estimation_loss", errors := F.huber_loss(estimates, numbers[:, self.hidden], reduction="none"))
        return self.estimation * errors.mean(1)

    def estimator(self) -> nn.Module:
        return MultiHead(self.seen["actor"], self.hidden.stop - self.hidden.start, self.tasks, [64], layer_norm=True)
