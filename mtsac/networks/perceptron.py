"""Multi-layer perceptrons that are told the task at their first layer."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor, nn

from mtsac.networks.layers import Dense, Head, Stack, TaskHeads, activate, uniform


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

    def in_numpy(self) -> Callable[[np.ndarray, int], np.ndarray]:
        """`forward` for one row, on views of the live weights. Torch's overhead is many times this arithmetic."""
        layers = [layer for layer in self.trunk.layers if isinstance(layer, Dense)]
        (first, first_bias), *rest = [(layer.weight.detach().numpy(), layer.bias.detach().numpy()) for layer in layers]
        task_input, layer_norm = self.task_input.detach().numpy(), self.layer_norm
        head, head_bias = (weights.detach().numpy() for weights in self.head.parameters())

        def activated(x: np.ndarray) -> np.ndarray:
            if layer_norm:
                x -= x.sum() / len(x)
                x *= (float(x.dot(x)) / len(x) + 1e-5) ** -0.5
            np.maximum(x, 0, out=x)
            return x

        def forward(features: np.ndarray, task: int) -> np.ndarray:
            x = activated(first.dot(features) + first_bias + task_input[task])
            for weight, bias in rest:
                x = activated(weight.dot(x) + bias)
            outputs: np.ndarray = head[task].dot(x) + head_bias[task] if head.ndim == 3 else head.dot(x) + head_bias
            return outputs

        return forward


class MultiHead(Perceptron):
    """`multihead`: an output layer for each task."""

    vectorisable = True

    def make_head(self, inputs: int, outputs: int, tasks: int) -> nn.Module:
        return TaskHeads(inputs, outputs, tasks)
