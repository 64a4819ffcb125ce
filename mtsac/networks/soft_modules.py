"""Soft Modularization (Yang et al., 2020): layers of modules, mixed by a router that sees state and task."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtsac.networks.layers import Dense, Head, Modules, Stack, activate, uniform


class Router(nn.Module):
    """Gives mixes of shape [batch, targets, sources]: n by n between two layers, and 1 by n after the last."""

    def __init__(self, inputs: int, n: int, layers: int, hidden: Sequence[int], layer_norm: bool) -> None:
        super().__init__()
        width = hidden[-1]
        self.sources = n
        self.trunk = Stack(inputs, hidden, layer_norm)
        self.logits = nn.ModuleList(Dense(width, size) for size in [n * n] * (layers - 1) + [n])
        self.conditions = nn.ModuleList(Dense(earlier * n * n, width) for earlier in range(1, layers))

    def forward(self, x: Tensor) -> list[Tensor]:
        context = self.trunk(x)
        mixes: list[Tensor] = []
        for index, logits in enumerate(self.logits):
            seen = context * self.conditions[index - 1](torch.cat(mixes, 1).flatten(1)) if mixes else context
            mixes.append(logits(seen.relu()).unflatten(1, (-1, self.sources)).softmax(-1))
        return mixes


class SoftModules(nn.Module):
    takes_settings = ("hidden", "layer_norm", "modules", "module_layers", "module_width", "router_hidden")
    vectorisable = True

    def __init__(
        self,
        inputs: int,
        outputs: int,
        tasks: int,
        hidden: Sequence[int],
        layer_norm: bool,
        modules: int,
        module_layers: int,
        module_width: int,
        router_hidden: Sequence[int],
    ) -> None:
        super().__init__()
        self.layer_norm = layer_norm
        self.encoder = Stack(inputs, hidden, layer_norm)
        self.task_embedding = uniform(tasks, hidden[-1], bound=1.0)  # a linear layer on the task's one-hot
        self.router = Router(hidden[-1], modules, module_layers, router_hidden, layer_norm)
        sizes = [hidden[-1]] + [module_width] * (module_layers - 1)
        self.layers = nn.ModuleList(Modules(modules, size, module_width) for size in sizes)
        self.head = Head(module_width, outputs)

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        encoded = self.encoder(features)
        mixes = self.router(activate(encoded * self.task_embedding[task], self.layer_norm))
        x = activate(encoded, self.layer_norm)[None]
        for modules, mix in zip(self.layers, mixes, strict=True):
            by_source = mix.permute(2, 1, 0)[..., None] * modules(x)[:, None]  # [sources, targets, batch, width]
            x = activate(by_source.sum(0), self.layer_norm)
        output: Tensor = self.head(x[0], task)
        return output
