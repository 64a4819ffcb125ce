"""FiLM (Perez et al., 2018): the task scales and shifts each layer of a small state encoder."""

import itertools
from collections.abc import Sequence

from torch import Tensor, nn

from mtsac.networks.layers import Dense, Head, Stack, activate, uniform


class Modulated(nn.Module):
    def __init__(self, inputs: int, outputs: int, tasks: int, layer_norm: bool) -> None:
        super().__init__()
        self.dense, self.layer_norm = Dense(inputs, outputs), layer_norm
        self.task_scale = nn.Parameter(1 + uniform(tasks, outputs, bound=0.1).detach())
        self.task_shift = uniform(tasks, outputs, bound=0.1)

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        return self.task_scale[task] * activate(self.dense(x), self.layer_norm) + self.task_shift[task]


class FiLM(nn.Module):
    takes_settings = ("hidden", "layer_norm")
    vectorisable = True

    def __init__(
        self,
        inputs: int,
        outputs: int,
        tasks: int,
        hidden: Sequence[int],
        layer_norm: bool,
        encoder: Sequence[int] = (50, 50),
    ) -> None:
        super().__init__()
        self.layer_norm = layer_norm
        sizes = itertools.pairwise([inputs, *encoder])
        self.encoder = nn.ModuleList(Modulated(a, b, tasks, layer_norm) for a, b in sizes)
        self.trunk = Stack(encoder[-1], hidden, layer_norm)
        self.head = Head(hidden[-1], outputs)

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        for layer in self.encoder:
            features = layer(features, task)
        output: Tensor = self.head(activate(self.trunk(features), self.layer_norm), task)
        return output
