"""Imitation learning without rewards: behaviour cloning of demonstrations, or DAgger (Ross et al., 2011) of a teacher.

Some observation keys, such as an object's position, may be hidden from a policy that sees images. An estimator then
learns to predict the hidden keys from the actor's inputs. That loss teaches the image encoder to find the objects.
The estimator takes no part in acting.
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
    """The algorithm `imitation`. `estimation` is the weight of the estimator's loss.

    The imitation loss is not in this class, because `nets.step` adds it to any actor's loss under `sac.imitation`.
    """

    losses = Objective

    def __init__(self, estimation: float = 1.0) -> None:
        # The columns of the features that the actor does not see.
        self.hidden = slice(self.layout.actor_number_size, self.layout.number_size)
        has_hidden_columns = self.hidden.stop > self.hidden.start
        self.estimation = estimation if has_hidden_columns and self.layout.has_images else 0.0

    def networks(self) -> dict[str, Trained]:
        rate = self.settings.actor_learning_rate
        networks = {"actor": Trained(rate)}
        if self.estimation:
            networks["estimator"] = Trained(rate, self.build_estimator, trained_with="actor")
        return networks

    def round(self, nets: Round, rows: Batch) -> None:
        for batch in rows.split(self.settings.actor_every):
            nets.step("actor", self.estimation_loss, batch)

    def estimation_loss(self, nets: Nets, batch: Batch) -> Tensor:
        """Return the estimator's error on the standardised hidden columns, for each row."""
        if not self.estimation:
            return 0 * batch.reward
        numbers = batch.features[:, : self.hidden.stop]
        if not nets.network_set.spec.acting.normalize:
            numbers = standardised(nets.inputs, numbers, batch.task)
        estimates = nets.call("estimator", nets.seen_by("actor", batch.features))
        errors = F.huber_loss(estimates, numbers[:, self.hidden], reduction="none")
        self.log("estimation_loss", errors)
        return self.estimation * errors.mean(1)

    def build_estimator(self) -> nn.Module:
        outputs = self.hidden.stop - self.hidden.start
        return MultiHead(self.seen["actor"], outputs, self.tasks, hidden=[64], layer_norm=True)
