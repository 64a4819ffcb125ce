"""The families `mlp` and `multihead`: perceptrons that get the task's one-hot vector as a further input."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from mtsac.networks.layers import Head, Stack, TaskHeads, activate, uniform


class Perceptron(nn.Module):
    """The family `mlp`, in which all tasks share one output layer."""

    takes_settings = ("hidden", "layer_norm")
    vectorisable = True

    def __init__(self, inputs: int, outputs: int, tasks: int, hidden: Sequence[int], layer_norm: bool) -> None:
        super().__init__()
        self.layer_norm = layer_norm
        # The first layer's weights for the one-hot vector. Looking up a row is faster than multiplying.
        self.task_input = uniform(tasks, hidden[0], bound=1 / math.sqrt(inputs + tasks))
        self.trunk = Stack(inputs, hidden, layer_norm)
        self.head = self.make_head(hidden[-1], outputs, tasks)

    def make_head(self, inputs: int, outputs: int, tasks: int) -> nn.Module:
        return Head(inputs, outputs)

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        hidden = self.trunk(features, self.task_input[task])
        output: Tensor = self.head(activate(hidden, self.layer_norm), task)
        return output


class MultiHead(Perceptron):
    """The family `multihead`, in which each task has its own output layer."""

    vectorisable = True

    def make_head(self, inputs: int, outputs: int, tasks: int) -> nn.Module:
        return TaskHeads(inputs, outputs, tasks)
