"""The family `separate`: a perceptron for each task, so that the tasks share no weights."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtsac.networks.layers import Modules, TaskHeads, activate


class TaskLayers(nn.Module):
    """A linear layer for each task. It is `Modules` with `task_` names, which `--init-from` matches by task."""

    def __init__(self, inputs: int, outputs: int, tasks: int) -> None:
        super().__init__()
        self.task_weight, self.task_bias = Modules(tasks, inputs, outputs).parameters()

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
        self.layers = nn.ModuleList(TaskLayers(a, b, tasks) for a, b in sizes)
        self.head = TaskHeads(hidden[-1], outputs, tasks)

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        """Take features of shape [rows, inputs], or [tasks, rows, inputs] where the rows are grouped by task.

        Grouped rows pass only through their own task's perceptron. Other rows pass through all, which is slower.
        """
        if features.ndim == 3:
            hidden = self._hidden(features)
            task = task[:, None]
        else:
            hidden = self._hidden(features[None])[task, torch.arange(task.shape[0], device=task.device)]
        outputs: Tensor = self.head(hidden, task)
        return outputs

    def _hidden(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = activate(layer(x), self.layer_norm)
        return x
