"""CAGrad (Liu et al., 2021): of the directions near the mean gradient, the one that is best for the worst-off task."""

import torch
from torch import Tensor

from mtsac.agents.sac.gradient_rule import GradientRule

_STEPS, _MOMENTUM = 20, 0.5  # of the search, as in its authors' code
_MANY_TASKS = 50  # from which on they have another rate and radius


class CAGrad(GradientRule):
    def __init__(self, c: float | None = None) -> None:
        self.rate, usual = (50.0, 0.5) if self.tasks >= _MANY_TASKS else (25.0, 0.9)
        c = usual if c is None else c
        if not c >= 0:
            raise ValueError(f"c, the radius as a share of the mean gradient's norm, must be 0 or more, not {c}")
        self.c = c

    def combine(self, gradients: Tensor, losses: Tensor) -> Tensor:
        gram = gradients @ gradients.T
        gram = gram / gram.diagonal().sqrt().mean().square().clamp(min=1e-30)  # so that one step size suits all
        radius = self.c * gram.mean().clamp(min=0).sqrt()
        mix = self._worst_mix(gram, radius)
        shares = 1 / self.tasks + radius * mix / _norm(mix, (gram * mix).sum(1))
        return (shares[:, None] * gradients).sum(0) / (1 + self.c**2)

    def _worst_mix(self, gram: Tensor, radius: Tensor) -> Tensor:
        """The convex mix g of the gradients with the least g · mean + radius |g|, by steps on its logits."""
        logits = velocity = best = torch.zeros(self.tasks)
        along_mean, least = gram.mean(1), torch.tensor(torch.inf)
        for _ in range(_STEPS + 1):
            mix = logits.softmax(0)
            products = (gram * mix).sum(1)
            slope = along_mean + radius * products / _norm(mix, products)
            value = (mix * slope).sum()
            best, least = torch.where(value < least, mix, best), torch.minimum(value, least)
            velocity = _MOMENTUM * velocity + mix * (slope - value)
            logits = logits - self.rate * velocity
        return best


def _norm(mix: Tensor, products: Tensor) -> Tensor:
    return (mix * products).sum().clamp(min=1e-8).sqrt()
