"""Multi-layer perceptrons that are told the task at their first layer."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from mtsac.networks.layers import Head, Stack, TaskHeads, activate, uniform


class Perceptron(nn.Module):
    """`mlp`: one output layer for all tasks."""

    takes_settings = ("hidden", "layer_norm")
    vectorisable = True

    def __init__(self, inputs: int, outputs: int, tasks: int, hidden: Sequence[int], layer_norm: bool) -> None:
        super().__init__()
        self.layer_norm = layer_norm
        # The first layer's weights on the task's one-hot, looked up instead of multiplied.
        self.task_input = uniform(tasks, hidden[0], bound=1 / math.sqrt(inputs + tasks))
        self.trunk = Stack(inputs, hidden, layer_norm)
        self.head = self.make_head(hidden[-1], outputs, tasks)

    def make_head(self, inputs: int, outputs: int, tasks: int) -> nn.Module:
        return Head(inputs, outputs)

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        output: Tensor = self.head(activate(self.trunk(features, self.task_input[task]), self.layer_norm), task)
        return output


class MultiHead(Perceptron):
    """`multihead`: an output layer for each task."""

    vectorisable = True

    def make_head(self, inputs: int, outputs: int, tasks: int) -> nn.Module:
        return TaskHeads(inputs, outputs, tasks)
