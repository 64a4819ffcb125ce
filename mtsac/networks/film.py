"""The family `film`: feature-wise linear modulation (Perez et al., 2018)."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtsac.networks.layers import Dense, Head, Stack, activate, uniform


class Modulated(nn.Module):
    """A layer whose activations are scaled and shifted by each task's own weights."""

    def __init__(self, inputs: int, outputs: int, tasks: int, layer_norm: bool) -> None:
        super().__init__()
        self.dense = Dense(inputs, outputs)
        self.layer_norm = layer_norm
        self.task_scale = nn.Parameter(1 + uniform(tasks, outputs, bound=0.1).detach())
        self.task_shift = uniform(tasks, outputs, bound=0.1)

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        return self.task_scale[task] * activate(self.dense(x), self.layer_norm) + self.task_shift[task]


class FiLM(nn.Module):
    """A small state encoder of `Modulated` layers, and then a perceptron that also gets a learned task vector."""

    takes_settings = ("hidden", "layer_norm", "actions")
    vectorisable = True

    def __init__(
        self,
        inputs: int,
        outputs: int,
        tasks: int,
        hidden: Sequence[int],
        layer_norm: bool,
        actions: int = 0,
        encoder: Sequence[int] = (50, 50, 50),
        context: int = 50,
    ) -> None:
        super().__init__()
        self.layer_norm = layer_norm
        self.state_size = inputs - actions
        sizes = itertools.pairwise([self.state_size, *encoder])
        self.encoder = nn.ModuleList(Modulated(a, b, tasks, layer_norm) for a, b in sizes)
        self.task_vector = nn.Parameter(torch.randn(tasks, context)) if context else None
        self.trunk = Stack(encoder[-1] + context + actions, hidden, layer_norm)
        self.head = Head(hidden[-1], outputs)

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        state, action = features[:, : self.state_size], features[:, self.state_size :]
        for layer in self.encoder:
            state = layer(state, task)
        context = [] if self.task_vector is None else [self.task_vector[task]]
        hidden = self.trunk(torch.cat([state, *context, action], 1))
        output: Tensor = self.head(activate(hidden, self.layer_norm), task)
        return output
