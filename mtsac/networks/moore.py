"""The family `moore`: a mixture of orthogonal experts (Hendawy et al., 2024)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtsac.networks.layers import Experts, TaskHeads, uniform


def orthonormal(vectors: Tensor) -> Tensor:
    """Make each row's vectors orthonormal by Gram-Schmidt. `vectors` is [experts, rows, width]."""
    basis: list[Tensor] = []
    for vector in vectors.unbind():
        for earlier in basis:
            vector = vector - (vector * earlier).sum(-1, keepdim=True) * earlier
        basis.append(vector * torch.rsqrt(vector.square().sum(-1, keepdim=True) + 1e-8))
    return torch.stack(basis)


class MOORE(nn.Module):
    """Experts whose outputs are made orthonormal, and are then mixed by each task's own weights."""

    takes_settings = ("hidden", "layer_norm")
    vectorisable = True

    def __init__(
        self, inputs: int, outputs: int, tasks: int, hidden: Sequence[int], layer_norm: bool, experts: int = 4
    ) -> None:
        super().__init__()
        if not 0 < experts <= hidden[-1]:
            raise ValueError(f"{experts} experts cannot be orthogonal in a last hidden layer of width {hidden[-1]}")
        self.experts = Experts(experts, inputs, hidden, layer_norm)
        self.task_mix = uniform(tasks, experts, bound=math.sqrt(3 / experts))
        self.head = TaskHeads(hidden[-1], outputs, tasks)

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        basis = orthonormal(self.experts(features))
        # A head would learn slowly from a unit vector's tiny entries. The last factor gives them a mean square of 1.
        mixed = (self.task_mix[task].T[..., None] * basis).sum(0) * math.sqrt(basis.shape[-1])
        output: Tensor = self.head(mixed.tanh(), task)
        return output
