"""PaCo (Sun et al., 2022): each task's network is its own mix of a few shared sets of weights."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mtsac.extensions.logged_values import log
from mtsac.networks.layers import HEAD_SCALE, Dense, activate


class Composed(nn.Module):
    """A linear layer with several sets of weights, which start identical."""

    def __init__(self, inputs: int, outputs: int, sets: int, bound: float | None = None) -> None:
        super().__init__()
        self.sets = Dense(inputs, outputs, bound)
        self.sets.weight = nn.Parameter(self.sets.weight.detach().repeat(sets, 1))
        self.sets.bias = nn.Parameter(self.sets.bias.detach().repeat(sets))

    def forward(self, x: Tensor, mix: Tensor) -> Tensor:
        """The layer is linear in its weights, so mixing the sets' outputs is mixing the sets."""
        by_set: Tensor = self.sets(x).unflatten(1, (mix.shape[1], -1))
        return (mix[..., None] * by_set).sum(1)


class PaCo(nn.Module):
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
        self.layer_norm, self.loss_limit = layer_norm, loss_limit
        self.task_mix = nn.Parameter((2 * torch.randn(tasks, sets)).softmax(1))
        self.layers = nn.ModuleList(Composed(a, b, sets) for a, b in itertools.pairwise([inputs, *hidden]))
        self.head = Composed(hidden[-1], outputs, sets, HEAD_SCALE)

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        x, mix = features, self.task_mix[task]
        for layer in self.layers:
            x = activate(layer(x, mix), self.layer_norm)
        output: Tensor = self.head(x, mix)
        return output

    def admit_tasks(self, losses: Tensor) -> Tensor:
        return losses <= self.loss_limit

    def revise_shared(self, shared: dict[str, Tensor], admitted: Tensor) -> dict[str, Tensor]:
        """A task that was left out starts again from a random convex mix of the others' vectors."""
        log("tasks_reset", (~admitted).sum())
        mixes, tasks = shared["task_mix"], len(admitted)
        shares = -(1 - torch.rand(tasks, tasks)).log() * admitted
        fresh = (shares[..., None] * mixes).sum(1) / shares.sum(1, keepdim=True).clamp(min=1e-30)
        return {"task_mix": torch.where((admitted | ~admitted.any())[:, None], mixes, fresh)}
