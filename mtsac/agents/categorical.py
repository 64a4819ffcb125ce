"""SAC with categorical critics, which learn the distribution of the return (Bellemare et al., 2017).

If a body can fall over, the returns from one state lie far apart. A squared error is then mostly noise from the falls.
"""

import torch
from torch import Tensor

from mtsac.agents.nets import Nets
from mtsac.agents.sac import Objective
from mtsac.replay.batches import Batch
from mtsac.replay.buffer import LARGEST_RETURN

# Untrained critics predict a Laplace distribution with this centre and this inverse scale, where the limit is 1.
_INITIAL_CENTRE = 0.25
_INITIAL_SHARPNESS = 14.0


class CategoricalObjective(Objective):
    """The objective `categorical`: a critic's outputs are the logits of `atoms` evenly spaced returns.

    The atoms run from -`limit` to `limit`. A return beyond them is clipped.
    """

    def __init__(self, atoms: int = 80, limit: float = 1.4 * LARGEST_RETURN) -> None:
        if atoms < 2 or not limit > 0:
            raise ValueError(f"atoms must be 2 or more, and limit above 0, not {atoms} and {limit}")
        self.critic_outputs = atoms
        self.limit = limit

    def q_value(self, outputs: Tensor) -> Tensor:
        """Return the mean of each predicted distribution."""
        return (self._logits(outputs).softmax(-1) * self._atoms()).sum(-1)

    def target(self, nets: Nets, batch: Batch) -> Tensor:
        """Return the distribution of r + γ (Z̄(s', a') - α log π(a' | s')), [rows, atoms]. Z̄ is the target critics'."""
        action, log_prob = nets.act(batch.next_features)
        if nets.is_discrete:  # mix the actions' distributions by the policy's probabilities
            outputs = nets.critics_by_action(batch.next_features, target=True)
            probs = (action[..., None] * self._pooled_probs(outputs.flatten(1, 2)).view(outputs.shape[1:])).sum(1)
        else:
            probs = self._pooled_probs(nets.critics(batch.next_features, action, target=True))
        next_returns = self._atoms() - (nets.temperature[batch.task] * log_prob)[:, None]
        return self._project(batch.reward[:, None] + batch.discount[:, None] * next_returns, probs)

    def critic_loss(self, nets: Nets, batch: Batch) -> Tensor:
        """Return the KL divergence of each critic from the target distribution, summed over the critics."""
        log_probs = self._logits(nets.critics(batch.features, batch.action)).log_softmax(-1)
        return (batch.target * (batch.target.clamp(min=1e-30).log() - log_probs)).sum((0, 2))

    def _atoms(self) -> Tensor:
        return torch.linspace(-self.limit, self.limit, self.critic_outputs)

    def _logits(self, outputs: Tensor) -> Tensor:
        """Add the initial distribution's logits to a critic's outputs, which start near zero.

        That distribution is narrow, because bootstrapping shrinks a spread only by the discount at each step.
        Its centre is above zero, because with pessimistic values it would pay to fall over and end the episode.
        """
        return outputs - (_INITIAL_SHARPNESS * (self._atoms() / self.limit - _INITIAL_CENTRE)).abs()

    def _pooled_probs(self, outputs: Tensor) -> Tensor:
        """Mix the distributions of all the critics, or of the critics with the lowest value: [rows, atoms]."""
        q = self.q_value(outputs)
        chosen = torch.ones_like(q) if self.settings.twin_value == "mean" else (q <= self.pool(q)).float()
        return (self._logits(outputs).softmax(-1) * (chosen / chosen.sum(0))[..., None]).sum(0)

    def _project(self, returns: Tensor, probs: Tensor) -> Tensor:
        """Split each return's probability between the two nearest atoms, in a way that keeps the mean."""
        last = self.critic_outputs - 1
        position = ((returns / self.limit + 1) * (last / 2)).clamp(0, last)
        lower = position.long().clamp(0, last - 1)  # even a NaN must give a valid index
        upper_probs = probs * (position - lower)
        projected = torch.zeros_like(probs).scatter_add(1, lower, probs - upper_probs)
        return projected.scatter_add(1, lower + 1, upper_probs)
