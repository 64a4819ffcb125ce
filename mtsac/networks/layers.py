"""The layers that the built-in networks are made of.

A tensor whose name starts with `task_` has one row for each task. `--init-from` matches those rows by task name.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

HEAD_SCALE = 3e-3  # the bound of an output layer's initial weights, so that outputs start near zero
_MANY_ROWS = 64


def uniform(*shape: int, bound: float) -> nn.Parameter:
    """Return a parameter that is drawn uniformly from -`bound` to `bound`."""
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


def activate(x: Tensor, layer_norm: bool) -> Tensor:
    """Apply a ReLU, after a layer normalisation without weights if `layer_norm` is true."""
    if layer_norm:  # written out, because the compiler fuses this form better than `layer_norm`
        x = x - x.mean(-1, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5)
    return x.relu()


class Dense(nn.Module):
    """A linear layer. Under autocast, only its matrix product runs in low precision."""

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
        """Run the layers. `first_bias` is added to the first layer's outputs."""
        first, *rest = self.layers
        y: Tensor = first(x) if first_bias is None else first(x) + first_bias
        for layer in rest:
            y = layer(activate(y, self.layer_norm))
        return y


class Modules(nn.Module):
    """Several linear layers side by side, which map [modules, rows, inputs] to [modules, rows, outputs]."""

    def __init__(self, modules: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = uniform(modules, inputs, outputs, bound=1 / math.sqrt(inputs))
        self.bias = uniform(modules, 1, outputs, bound=1 / math.sqrt(inputs))

    def forward(self, x: Tensor) -> Tensor:
        return (x @ self.weight).float() + self.bias


class Experts(nn.Module):
    """Several perceptrons on the same inputs, which map [rows, inputs] to [experts, rows, outputs]."""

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
    """One output layer that all tasks share. It always runs in float32."""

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
            if x.ndim == 3 and task.shape == (len(x), 1):  # x is [tasks, rows, inputs]
                return x @ self.task_weight[task[:, 0]].mT + self.task_bias[task]
            all_heads = torch.unflatten(x @ self.task_weight.flatten(0, 1).T, -1, (tasks, outputs)) + self.task_bias
        # With few tasks, it is cheaper to run every task's head on every row and then to pick.
        is_own_head = task[..., None] == torch.arange(tasks, device=x.device)
        return torch.where(is_own_head[..., None], all_heads, 0).sum(-2)


def _has_many_rows(x: Tensor) -> bool:
    """Return whether an output layer should use a matrix product, which is faster only on many rows.

    Acting keeps the elementwise form, because stored scores depend on its exact rounding. An export keeps it too.
    """
    return all(isinstance(size, int) for size in x.shape) and x[..., 0].numel() >= _MANY_ROWS
