"""The plug-ins that choose which of a task's rows go into a batch."""

import math

import torch
from torch import Tensor

from mtsac.engine.plug_in import PlugIn, optional


class Sampler(PlugIn):
    """The base class of samplers, and itself the sampler `uniform`, which draws every row equally often.

    `draw` is compiled with the round, and must not change the sampler. `add` and `update` run between rounds.
    """

    capacity: int  # how many rows each task's replay can hold
    hooks = "draw", "add", "update"

    def draw(self, task: Tensor, uniform: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """Return, for each row of a batch, an index into its task's replay and a weight on its losses.

        The arguments give each row's task, a random number from 0 to 1, and how many rows that task has.
        """
        return _index_below(size, uniform), torch.ones_like(uniform)

    def add(self, task: int, index: Tensor, solved: Tensor) -> None:
        """Note that the task's rows at `index` are new.

        `solved` has an entry for every row that the task now has, which says whether that row's episode succeeded.
        """

    @optional
    def update(self, task: Tensor, index: Tensor, losses: Tensor) -> None:
        """Note the critics' loss on each row of the latest round."""


def _index_below(size: Tensor, uniform: Tensor) -> Tensor:
    """Turn random numbers from 0 to 1 into indices from 0 to `size - 1`."""
    return torch.minimum((uniform.clamp(max=1) * size).long(), size - 1).clamp(min=0)


class Success(Sampler):
    """A sampler that draws the rows of successful episodes more often for as long as they are rare."""

    ENOUGH = 0.3  # successes are favoured until they make up this share of a task's draws
    MOST_FAVOURED = 2**15  # rows of each task

    def __init__(self) -> None:
        # For each task: the indices of its successful rows, how many there are, and the share of draws made from them.
        self.favoured = torch.zeros(self.tasks, min(self.capacity, self.MOST_FAVOURED), dtype=torch.int32)
        self.counts = torch.zeros(self.tasks, dtype=torch.long)
        self.shares = torch.zeros(self.tasks)

    def draw(self, task: Tensor, uniform: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        # A random number below the share picks a successful row. Any other number picks among all rows.
        share = self.shares[task]
        successful_row = self.favoured[task, _index_below(self.counts[task], uniform / share.clamp(min=1e-9))]
        any_row = _index_below(size, (uniform - share) / (1 - share))
        return torch.where(uniform < share, successful_row, any_row), torch.ones_like(uniform)

    def add(self, task: int, index: Tensor, solved: Tensor) -> None:
        weight = self.settings.success_weight
        stored_share = int(solved.count_nonzero()) / max(len(solved), 1)
        wanted_share = min(weight * stored_share / (1 + (weight - 1) * stored_share), self.ENOUGH)
        if wanted_share <= stored_share:
            self.shares[task] = 0.0
            return
        # The draws among all rows find successes too, so the favoured draws supply only the rest.
        self.shares[task] = (wanted_share - stored_share) / (1 - stored_share)
        rows = solved.nonzero()[:, 0]
        rows = rows[:: math.ceil(len(rows) / self.favoured.shape[1])]  # thinned evenly, if there are too many
        self.favoured[task, : len(rows)] = rows
        self.counts[task] = len(rows)


class Prioritized(Sampler):
    """Prioritized experience replay (Schaul et al., 2016), within each task.

    The square root of twice a row's critic loss stands in for its TD error.
    """

    BLOCK = 128  # rows. A draw first picks a block by the blocks' sums of priorities, and then a row in that block.

    def __init__(self, alpha: float = 0.6, beta: float = 0.5) -> None:
        if not (0 <= alpha <= 1 and 0 <= beta <= 1):
            raise ValueError(f"alpha and beta must be from 0 to 1, not {alpha} and {beta}")
        self.alpha = alpha
        self.beta = beta
        self.priorities = torch.zeros(self.tasks, math.ceil(self.capacity / self.BLOCK), self.BLOCK)
        self.sums = self.priorities.sum(2)

    def draw(self, task: Tensor, uniform: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        # Lay a task's priorities end to end, and pick the row under a random point.
        block_ends = self.sums.double().cumsum(1)
        total = block_ends[task, -1]
        point = uniform * total
        last_block = (size - 1).clamp(min=0) // self.BLOCK
        block = torch.minimum((block_ends[task] <= point[:, None]).sum(1), last_block)
        point_in_block = (point - block_ends[task, block]).float() + self.sums[task, block]
        row_ends = self.priorities[task, block].cumsum(1)
        row_in_block = (row_ends <= point_in_block[:, None]).sum(1).clamp(max=self.BLOCK - 1)
        index = torch.minimum(block * self.BLOCK + row_in_block, size - 1).clamp(min=0)
        probability = self.priorities.flatten(1)[task, index] / total.float()
        weight = (size * probability) ** -self.beta
        return index, weight / weight.mean()

    def add(self, task: int, index: Tensor, solved: Tensor) -> None:
        priorities = self.priorities[task].view(-1)
        priorities[len(solved) :] = 0  # rows may have been dropped
        priorities[index] = float(priorities.max()) or 1.0
        self.sums[task] = self.priorities[task].sum(1)

    def update(self, task: Tensor, index: Tensor, losses: Tensor) -> None:
        errors = (2 * losses.abs()).sqrt()
        self.priorities.flatten(1)[task, index] = (errors + 1e-4) ** self.alpha
        block = index // self.BLOCK
        self.sums[task, block] = self.priorities[task, block].sum(1)
