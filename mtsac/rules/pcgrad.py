"""PCGrad (Yu et al., 2020): each task's gradient loses its components against the others', in a random order."""

import torch
from torch import Tensor

from mtsac.agents.sac.gradient_rule import GradientRule


class PCGrad(GradientRule):
    def combine(self, gradients: Tensor, losses: Tensor) -> Tensor:
        # A projected gradient stays a mix of the unchanged ones, so their inner products are all that it takes.
        gram, mixes = gradients @ gradients.T, torch.eye(self.tasks)
        squares = gram.diagonal().clamp(min=1e-30)
        self.log("conflicts", (gram < 0).sum() / max(self.tasks * (self.tasks - 1), 1))
        own = torch.arange(self.tasks)
        order = (own[:, None] + 1 + torch.rand(self.tasks, self.tasks - 1).argsort(1)) % self.tasks
        for other in order.unbind(1):
            conflict = (mixes * gram[other]).sum(1).clamp(max=0) / squares[other]
            mixes = mixes - conflict[:, None] * (other[:, None] == own)
        return (mixes.mean(0)[:, None] * gradients).sum(0)
