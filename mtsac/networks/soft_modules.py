"""The family `soft_modules`: Soft Modularization (Yang et al., 2020)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtsac.networks.layers import Dense, Head, Modules, Stack, activate, uniform
from mtsac.settings.schema import SoftModuleSizes

_DEFAULT = SoftModuleSizes()


class Router(nn.Module):
    """The routing network, which decides how much of each module's output goes to each module of the next layer.

    It returns a mix of shape [rows, targets, sources] for each layer. The last layer's mix has a single target.
    """

    def __init__(self, inputs: int, modules: int, layers: int, hidden: Sequence[int], layer_norm: bool) -> None:
        super().__init__()
        width = hidden[-1]
        self.sources = modules
        self.trunk = Stack(inputs, hidden, layer_norm)
        mix_sizes = [modules * modules] * (layers - 1) + [modules]
        self.logits = nn.ModuleList(Dense(width, size) for size in mix_sizes)
        # Each mix after the first also depends on all the earlier mixes.
        self.conditions = nn.ModuleList(Dense(earlier * modules * modules, width) for earlier in range(1, layers))

    def forward(self, x: Tensor) -> list[Tensor]:
        context = self.trunk(x)
        mixes: list[Tensor] = []
        for index, logits in enumerate(self.logits):
            conditioned = context * self.conditions[index - 1](torch.cat(mixes, 1).flatten(1)) if mixes else context
            mixes.append(logits(conditioned.relu()).unflatten(1, (-1, self.sources)).softmax(-1))
        return mixes


class SoftModules(nn.Module):
    """Layers of small modules, connected by a router that sees the observation and the task."""

    takes_settings = ("hidden", "layer_norm")
    vectorisable = True

    def __init__(
        self,
        inputs: int,
        outputs: int,
        tasks: int,
        hidden: Sequence[int],
        layer_norm: bool,
        modules: int = _DEFAULT.modules,
        module_layers: int = _DEFAULT.module_layers,
        module_width: int = _DEFAULT.module_width,
        router_hidden: Sequence[int] = _DEFAULT.router_hidden,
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
            by_source = mix.permute(2, 1, 0)[..., None] * modules(x)[:, None]  # [sources, targets, rows, width]
            x = activate(by_source.sum(0), self.layer_norm)
        output: Tensor = self.head(x[0], task)
        return output
