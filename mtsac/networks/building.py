"""The network families. Each maps features [batch, inputs] and task indices [batch] to [batch, outputs]."""

import math
import pkgutil
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtsac.core.settings import Network
from mtsac.errors import InputError
from mtsac.networks.layers import Head, Stack, TaskHeads, activate, uniform
from mtsac.networks.soft_modules import SoftModules


class Perceptron(nn.Module):
    def __init__(self, inputs: int, outputs: int, tasks: int, hidden: Sequence[int], settings: Network) -> None:
        super().__init__()
        self.layer_norm = settings.layer_norm
        # The first layer's weights on the task's one-hot, looked up instead of multiplied.
        self.task_input = uniform(tasks, hidden[0], bound=1 / math.sqrt(inputs + tasks))
        self.trunk = Stack(inputs, hidden, settings.layer_norm)
        self.head = (
            TaskHeads(hidden[-1], outputs, tasks) if settings.family == "multihead" else Head(hidden[-1], outputs)
        )

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        output: Tensor = self.head(activate(self.trunk(features, self.task_input[task]), self.layer_norm), task)
        return output


def build_network(settings: Network, inputs: int, outputs: int, tasks: int, critic: bool = False) -> nn.Module:
    hidden = settings.critic_hidden if critic and settings.critic_hidden else settings.hidden
    if settings.family in ("mlp", "multihead"):
        return Perceptron(inputs, outputs, tasks, hidden, settings)
    if settings.family == "soft_modules":
        return SoftModules(inputs, outputs, tasks, hidden, settings)
    return _own_network(settings, inputs, outputs, tasks)


def _own_network(settings: Network, inputs: int, outputs: int, tasks: int) -> nn.Module:
    try:
        network: nn.Module = pkgutil.resolve_name(settings.family)(inputs, outputs, tasks, **settings.kwargs).eval()
        shape = tuple(network(torch.zeros(2, inputs), torch.zeros(2, dtype=torch.long)).shape)
    except Exception as error:
        raise InputError(
            f"network.family: cannot use '{settings.family}': {type(error).__name__}: {error}. It must be on "
            "PYTHONPATH, and be a torch module with __init__(inputs, outputs, tasks, **kwargs) and "
            "forward(features, task)."
        ) from None
    if shape != (2, outputs):
        raise InputError(f"network.family: '{settings.family}' must return shape (batch, {outputs}), not {shape}.")
    return network
