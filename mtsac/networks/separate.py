"""A perceptron for each task, so that tasks share nothing."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtsac.networks.layers import HEAD_SCALE, activate, uniform


class TaskLayers(nn.Module):
    """A linear layer for each task: [tasks, rows, inputs] to [tasks, rows, outputs]."""

    def __init__(self, inputs: int, outputs: int, tasks: int, bound: float) -> None:
        super().__init__()
        self.task_weight = uniform(tasks, inputs, outputs, bound=bound)
        self.task_bias = uniform(tasks, 1, outputs, bound=bound)

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.task_weight).float() + self.task_bias


class Separate(nn.Module):
    takes_settings = ("hidden", "layer_norm")
    vectorisable = True
    takes_rows_by_task = True

    def __init__(self, inputs: int, outputs: int, tasks: int, hidden: Sequence[int], layer_norm: bool) -> None:
        super().__init__()
        self.layer_norm = layer_norm
        sizes = itertools.pairwise([inputs, *hidden])
        self.layers = nn.ModuleList(TaskLayers(a, b, tasks, 1 / math.sqrt(a)) for a, b in sizes)
        self.head = TaskLayers(hidden[-1], outputs, tasks, HEAD_SCALE)

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        """Rows in any order pass through every task's network. Rows by task, [tasks, rows, inputs], through one."""
        if features.ndim == 3:
            return self._by_task(features)
        outputs = self._by_task(features[None])
        return (outputs * (task == torch.arange(len(outputs), device=task.device)[:, None])[..., None]).sum(0)

    def _by_task(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = activate(layer(x), self.layer_norm)
        return (x[..., None, :] * self.head.task_weight.mT[:, None]).sum(-1) + self.head.task_bias  # in full precision
