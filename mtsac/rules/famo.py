"""FAMO (Liu et al., 2023): weighs the tasks so that their losses fall at one rate, with no per-task gradient."""

import torch
from torch import Tensor

from mtsac.agents.sac.gradient_rule import GradientRule

_LEAST = 1e-8


class FAMO(GradientRule):
    needs_positive_losses = True

    def __init__(self, learning_rate: float = 0.025, decay: float = 0.01) -> None:
        self.learning_rate, self.decay = learning_rate, decay
        self.logits, self.mean, self.square = (torch.zeros(self.tasks) for _ in range(3))
        self.steps = torch.zeros(())

    def weigh(self, losses: Tensor) -> Tensor:
        """These give the gradient of the weighted log losses, scaled so that the factors' mean is 1."""
        factors = torch.where(losses > 0, self.logits.softmax(0) / (losses + _LEAST), 0.0)
        return factors / factors.mean().clamp(min=1e-30)

    def review(self, before: Tensor, after: Tensor) -> None:
        """One step of Adam, which takes weight from the tasks that gained most."""
        gain, weights = ((before.clamp(min=0) + _LEAST) / (after.clamp(min=0) + _LEAST)).log(), self.logits.softmax(0)
        gradient = weights * (gain - (weights * gain).sum()) + self.decay * self.logits
        self.steps = self.steps + 1
        self.mean, self.square = self.mean.lerp(gradient, 0.1), self.square.lerp(gradient.square(), 0.001)
        mean, square = self.mean / (1 - 0.9**self.steps), self.square / (1 - 0.999**self.steps)
        self.logits = self.logits - self.learning_rate * mean / (square.sqrt() + 1e-8)
        self.log("largest_task_weight", weights.max())
