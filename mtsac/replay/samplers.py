"""Which of a task's rows are drawn. The base class is the sampler `uniform`."""

import math

import torch
from torch import Tensor

from mtsac.engine.part import Part, optional


class Sampler(Part):
    """`draw` is compiled with the round, and changes nothing. `add` and `update` run between rounds."""

    capacity: int  # of each task
    hooks = "draw", "add", "update"

    def draw(self, task: Tensor, uniform: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, from its task, a random number and that task's size: an index, and a weight on its losses."""
        return below(size, uniform), torch.ones_like(uniform)

    def add(self, task: int, index: Tensor, solved: Tensor) -> None:
        """These rows are new. `solved` says of each row that the task now has whether its episode succeeded."""

    @optional
    def update(self, task: Tensor, index: Tensor, losses: Tensor) -> None:
        """The critics' loss on each row of the latest round."""


def below(size: Tensor, uniform: Tensor) -> Tensor:
    return torch.minimum((uniform.clamp(max=1) * size).long(), size - 1).clamp(min=0)


class Success(Sampler):
    """Draws successful episodes more often for as long as they are rare, so that they are learned."""

    ENOUGH = 0.3  # of a task's draws
    MOST_FAVOURED = 2**15

    def __init__(self) -> None:
        self.favoured = torch.zeros(self.tasks, min(self.capacity, self.MOST_FAVOURED), dtype=torch.int32)
        self.counts, self.shares = torch.zeros(self.tasks, dtype=torch.long), torch.zeros(self.tasks)

    def draw(self, task: Tensor, uniform: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        share = self.shares[task]
        favoured = self.favoured[task, below(self.counts[task], uniform / share.clamp(min=1e-9))]
        index = torch.where(uniform < share, favoured, below(size, (uniform - share) / (1 - share)))
        return index, torch.ones_like(uniform)

    def add(self, task: int, index: Tensor, solved: Tensor) -> None:
        weight, natural = self.settings.success_weight, int(solved.count_nonzero()) / max(len(solved), 1)
        wanted = min(weight * natural / (1 + (weight - 1) * natural), self.ENOUGH)
        self.shares[task] = (wanted - natural) / (1 - natural) if wanted > natural else 0.0
        if wanted > natural:
            rows = solved.nonzero()[:, 0]
            rows = rows[:: math.ceil(len(rows) / self.favoured.shape[1])]  # thinned evenly, if there are too many
            self.favoured[task, : len(rows)], self.counts[task] = rows, len(rows)


class Prioritized(Sampler):
    """Schaul et al. (2016), within each task. The root of twice a row's loss stands for its error."""

    BLOCK = 128  # a draw finds its block by their sums, and then its row

    def __init__(self, alpha: float = 0.6, beta: float = 0.5) -> None:
        if not (0 <= alpha <= 1 and 0 <= beta <= 1):
            raise ValueError(f"alpha and beta must be from 0 to 1, not {alpha} and {beta}")
        self.alpha, self.beta = alpha, beta
        self.priorities = torch.zeros(self.tasks, math.ceil(self.capacity / self.BLOCK), self.BLOCK)
        self.sums = self.priorities.sum(2)

    def draw(self, task: Tensor, uniform: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        ends = self.sums.double().cumsum(1)
        wanted = uniform * ends[task, -1]
        block = torch.minimum((ends[task] <= wanted[:, None]).sum(1), (size - 1).clamp(min=0) // self.BLOCK)
        rest = (wanted - ends[task, block]).float() + self.sums[task, block]
        within = (self.priorities[task, block].cumsum(1) <= rest[:, None]).sum(1).clamp(max=self.BLOCK - 1)
        index = torch.minimum(block * self.BLOCK + within, size - 1).clamp(min=0)
        chance = self.priorities.flatten(1)[task, index] / ends[task, -1].float()
        weight = (size * chance) ** -self.beta
        return index, weight / weight.mean()

    def add(self, task: int, index: Tensor, solved: Tensor) -> None:
        priorities = self.priorities[task].view(-1)
        priorities[len(solved) :] = 0
        priorities[index] = float(priorities.max()) or 1.0
        self.sums[task] = self.priorities[task].sum(1)

    def update(self, task: Tensor, index: Tensor, losses: Tensor) -> None:
        self.priorities.flatten(1)[task, index] = ((2 * losses.abs()).sqrt() + 1e-4) ** self.alpha
        self.sums[task, index // self.BLOCK] = self.priorities[task, index // self.BLOCK].sum(1)
