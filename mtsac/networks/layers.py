"""Pieces that the built-in networks share.

A tensor whose name starts with `task_` has one row for each task, which is how `--init-from` matches tasks.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

HEAD_SCALE = 3e-3  # outputs start near zero
_MANY_ROWS = 64


def uniform(*shape: int, bound: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def activate(x: Tensor, layer_norm: bool) -> Tensor:
    if layer_norm:  # written out, because the compiler fuses this form better than `layer_norm`
        x = x - x.mean(-1, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)
    return x.relu()


class Dense(nn.Module):
    """A linear layer of which only the product runs in low precision under autocast."""

    def __init__(self, inputs: int, outputs: int, bound: float | None = None) -> None:
        super().__init__()
        bound = bound or 1 / math.sqrt(inputs)
        self.weight = uniform(outputs, inputs, bound=bound)
        self.bias = uniform(outputs, bound=bound)

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.weight.T).float() + self.bias


class Stack(nn.Module):
    """Linear layers with activations between them, and none after the last."""

    def __init__(self, inputs: int, widths: Sequence[int], layer_norm: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Dense(a, b) for a, b in itertools.pairwise([inputs, *widths]))
        self.layer_norm = layer_norm

    def forward(self, x: Tensor, first_bias: Tensor | None = None) -> Tensor:
        first, *rest = self.layers
        y: Tensor = first(x) if first_bias is None else first(x) + first_bias
        for layer in rest:
            y = layer(activate(y, self.layer_norm))
        return y


class Modules(nn.Module):
    """Linear modules side by side: [modules, batch, inputs] to [modules, batch, outputs]."""

    def __init__(self, modules: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = uniform(modules, inputs, outputs, bound=1 / math.sqrt(inputs))
        self.bias = uniform(modules, 1, outputs, bound=1 / math.sqrt(inputs))

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.weight).float() + self.bias


class Experts(nn.Module):
    """Several `Stack`s side by side: [batch, inputs] to [experts, batch, outputs]."""

    def __init__(self, experts: int, inputs: int, widths: Sequence[int], layer_norm: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Modules(experts, a, b) for a, b in itertools.pairwise([inputs, *widths]))
        self.layer_norm = layer_norm

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.layers
        y: Tensor = first(x[None])
        for layer in rest:
            y = layer(activate(y, self.layer_norm))
        return y


class Head(nn.Module):
    """One output layer for all tasks."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = uniform(outputs, inputs, bound=HEAD_SCALE)
        self.bias = uniform(outputs, bound=HEAD_SCALE)

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        if not _has_many_rows(x) or len(self.weight) == 1:
            return (self.weight * x[:, None]).sum(-1) + self.bias
        with torch.autocast(x.device.type, enabled=False):
            return x @ self.weight.T + self.bias


class TaskHeads(nn.Module):
    """An output layer for each task. `task` has the shape of the rows, or broadcasts to it."""

    def __init__(self, inputs: int, outputs: int, tasks: int) -> None:
        super().__init__()
        self.task_weight = uniform(tasks, outputs, inputs, bound=HEAD_SCALE)
        self.task_bias = uniform(tasks, outputs, bound=HEAD_SCALE)

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        tasks, outputs, _ = self.task_weight.shape
        if not _has_many_rows(x) or tasks >= outputs:
            return (self.task_weight[task] * x[..., None, :]).sum(-1) + self.task_bias[task]
        with torch.autocast(x.device.type, enabled=False):
            if x.ndim == 3 and task.shape == (len(x), 1):  # rows by task
                return x @ self.task_weight[task[:, 0]].mT + self.task_bias[task]
            of_all = torch.unflatten(x @ self.task_weight.flatten(0, 1).T, -1, (tasks, outputs)) + self.task_bias
        return torch.where((task[..., None] == torch.arange(tasks, device=x.device))[..., None], of_all, 0).sum(-2)


def _has_many_rows(x: Tensor) -> bool:
    """Then a matrix product pays. Not when acting, whose rounding stored scores rest on, nor in an export."""
    return all(isinstance(size, int) for size in x.shape) and x[..., 0].numel() >= _MANY_ROWS
