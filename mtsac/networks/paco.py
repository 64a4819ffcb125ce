"""The family `paco`: parameter-compositional networks (Sun et al., 2022)."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtsac.extensions.logged_values import log
from mtsac.networks.layers import HEAD_SCALE, Dense, activate


class Composed(nn.Module):
    """A linear layer whose weights are a mix of several sets of weights. All the sets start with the same values."""

    def __init__(self, inputs: int, outputs: int, sets: int, bound: float | None = None) -> None:
        super().__init__()
        self.sets = Dense(inputs, outputs, bound)
        self.sets.weight = nn.Parameter(self.sets.weight.detach().repeat(sets, 1))
        self.sets.bias = nn.Parameter(self.sets.bias.detach().repeat(sets))

    def forward(self, x: Tensor, mix: Tensor) -> Tensor:
        """Mix the sets' outputs by `mix`, [rows, sets]. That equals mixing the weights, since the layer is linear."""
        by_set: Tensor = self.sets(x).unflatten(1, (mix.shape[1], -1))
        return (mix[..., None] * by_set).sum(1)


class PaCo(nn.Module):
    """A perceptron whose weights for each task are that task's own mix of a few shared sets of weights.

    A task whose loss exceeds `loss_limit` is left out of the round, and its mix is reset.
    """

    takes_settings = ("hidden", "layer_norm")
    vectorisable = True
    shared_with_critics = ("task_mix",)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        tasks: int,
        hidden: Sequence[int],
        layer_norm: bool,
        sets: int = 5,
        loss_limit: float = 3000.0,
    ) -> None:
        super().__init__()
        self.layer_norm = layer_norm
        self.loss_limit = loss_limit
        self.task_mix = nn.Parameter((2 * torch.randn(tasks, sets)).softmax(1))
        self.layers = nn.ModuleList(Composed(a, b, sets) for a, b in itertools.pairwise([inputs, *hidden]))
        self.head = Composed(hidden[-1], outputs, sets, HEAD_SCALE)

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        mix = self.task_mix[task]
        x = features
        for layer in self.layers:
            x = activate(layer(x, mix), self.layer_norm)
        output: Tensor = self.head(x, mix)
        return output

    def admit_tasks(self, losses: Tensor) -> Tensor:
        """Return whether each task's loss is small enough for the task to be trained in this round."""
        return losses <= self.loss_limit

    def revise_shared(self, shared: dict[str, Tensor], admitted: Tensor) -> dict[str, Tensor]:
        """Reset the mix of each task that was left out to a random convex combination of the other tasks' mixes."""
        log("tasks_reset", (~admitted).sum())
        mixes = shared["task_mix"]
        tasks = len(admitted)
        shares = -(1 - torch.rand(tasks, tasks)).log() * admitted  # once normalised, uniform on the simplex
        fresh = (shares[..., None] * mixes).sum(1) / shares.sum(1, keepdim=True).clamp(min=1e-30)
        keeps_mix = admitted | ~admitted.any()  # if every task was left out, there is nothing to reset from
        return {"task_mix": torch.where(keeps_mix[:, None], mixes, fresh)}
