"""Critics that learn the distribution of the return (Bellemare et al., 2017), for SAC.

Where a body can fall, returns from one state lie far apart. A squared error is then mostly noise from the falls.
"""

import torch
from torch import Tensor

from mtsac.agents.nets import Nets
from mtsac.agents.sac import Objective
from mtsac.replay.batches import Batch
from mtsac.replay.buffer import LARGEST_RETURN

_FIRST_GUESS, _FIRST_SHARPNESS = 0.25, 14.0  # of a Laplace distribution, in units of the limit


class CategoricalObjective(Objective):
    """A critic's outputs are the logits of `atoms` evenly spaced returns. Any beyond ±`limit` count as that."""

    def __init__(self, atoms: int = 80, limit: float = 1.4 * LARGEST_RETURN) -> None:
        if atoms < 2 or not limit > 0:
            raise ValueError(f"atoms must be 2 or more, and limit above 0, not {atoms} and {limit}")
        self.critic_outputs, self.limit = atoms, limit

    def q_value(self, outputs: Tensor) -> Tensor:
        return (self._logits(outputs).softmax(-1) * self._returns()).sum(-1)

    def target(self, nets: Nets, batch: Batch) -> Tensor:
        """[rows, atoms]: the chances of r + γ (Z̄(s', a') - α log π(a' | s'))."""
        action, log_prob = nets.act(batch.next_features)
        if nets.is_discrete:  # the mixture of the actions' distributions, each as likely as its action
            outputs = nets.critics_by_action(batch.next_features, target=True)
            chances = (action[..., None] * self._pooled(outputs.flatten(1, 2)).view(outputs.shape[1:])).sum(1)
        else:
            chances = self._pooled(nets.critics(batch.next_features, action, target=True))
        ahead = self._returns() - (nets.temperature[batch.task] * log_prob)[:, None]
        return self._on_atoms(batch.reward[:, None] + batch.discount[:, None] * ahead, chances)

    def critic_loss(self, nets: Nets, batch: Batch) -> Tensor:
        """The divergence from the target, summed over the critics."""
        log_chances = self._logits(nets.critics(batch.features, batch.action)).log_softmax(-1)
        return (batch.target * (batch.target.clamp(min=1e-30).log() - log_chances)).sum((0, 2))

    def _returns(self) -> Tensor:
        return torch.linspace(-self.limit, self.limit, self.critic_outputs)

    def _logits(self, outputs: Tensor) -> Tensor:
        """Critics start narrow, since a width fades only at the discount's pace, and hopeful, or a fall would pay."""
        return outputs - (_FIRST_SHARPNESS * (self._returns() / self.limit - _FIRST_GUESS)).abs()

    def _pooled(self, outputs: Tensor) -> Tensor:
        """The mixture of all the critics, or of those whose value is least."""
        q = self.q_value(outputs)
        counts = torch.ones_like(q) if self.settings.twin_value == "mean" else (q <= self.pool(q)).float()
        return (self._logits(outputs).softmax(-1) * (counts / counts.sum(0))[..., None]).sum(0)

    def _on_atoms(self, returns: Tensor, chances: Tensor) -> Tensor:
        """Each chance is split between the two nearest atoms, so that the mean stays."""
        last = self.critic_outputs - 1
        places = ((returns / self.limit + 1) * (last / 2)).clamp(0, last)
        below = places.long().clamp(0, last - 1)  # a NaN too has to give an index
        upper = chances * (places - below)
        return torch.zeros_like(chances).scatter_add(1, below, chances - upper).scatter_add(1, below + 1, upper)
