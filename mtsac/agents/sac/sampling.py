"""Drawing batches from replay, inside the update."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtsac.policy.model import standardise

MOST_FAVOURED = 2**15


class Stored(NamedTuple):
    """Replay, as the update reads it. A row is features, action, reward, discount and next features."""

    rows: Tensor  # [tasks, replay_size, row]
    sizes: Tensor  # [tasks]
    cumulative_shares: Tensor  # [tasks]
    mean: Tensor  # [tasks, features]
    scale: Tensor  # [tasks, features]
    reward_scale: Tensor  # [tasks]
    favoured: Tensor  # [tasks, some]: rows that get an extra share of the draws
    favoured_counts: Tensor  # [tasks]
    favoured_shares: Tensor  # [tasks]

    @classmethod
    def empty(cls, tasks: int, size: int, features: int, actions: int) -> "Stored":
        shape = tasks, size, 2 * features + actions + 2
        # On a CPU it takes memory only as it fills, and numpy asks for large pages, which make sampling faster.
        rows = torch.from_numpy(np.empty(shape, np.float32)) if torch.ones(()).is_cpu else torch.empty(shape)
        statistics = torch.zeros(tasks, features), torch.ones(tasks, features)
        sizes, counts = torch.zeros(2, tasks, dtype=torch.long)
        favoured = torch.zeros(tasks, min(size, MOST_FAVOURED), dtype=torch.int32), counts.clone(), torch.zeros(tasks)
        return cls(rows, sizes.clone(), torch.ones(tasks), *statistics, torch.ones(tasks), *favoured)


class Batch(NamedTuple):
    task: Tensor  # [rows]: indices into the config's tasks
    features: Tensor  # [rows, features], as the networks take them
    action: Tensor  # [rows, actions], from -1 to 1; `nets` ignores the dimensions that a task does not have
    reward: Tensor  # [rows]: scaled, and summed over `sac.n_step` decisions
    discount: Tensor  # [rows], of the bootstrap: zero after a terminal step, and not after a truncated one
    next_features: Tensor
    target: Tensor  # what the objective's `target` gave for these rows; in that method itself, zeros

    def split(self, count: int) -> list["Batch"]:
        return [Batch(*columns) for columns in zip(*(column.chunk(count) for column in self), strict=True)]


def membership_of(batch: Batch, tasks: int) -> Tensor:
    """[tasks, rows], with 1 at each row's task."""
    return (batch.task == torch.arange(tasks)[:, None]).float()


def tasks_by_share(stored: Stored, offsets: Tensor, size: int) -> Tensor:
    """For batches end to end, one for each offset. Evenly spaced draws give each task its share, to within a row."""
    places = ((torch.arange(size) + offsets[:, None]) / size).clamp(max=1 - 1e-6)
    return (places.flatten()[:, None] >= stored.cumulative_shares).sum(1)


def tasks_in_groups(stored: Stored, batches: int, size: int) -> tuple[Tensor, Tensor]:
    """Equally many rows of each task, and for one batch the weights that stand in for their shares.

    A task that has no rows yet is given another's, with a weight of zero.
    """
    tasks, ends = len(stored.sizes), stored.cumulative_shares
    shares, group = ends - torch.cat([torch.zeros(1), ends[:-1]]), torch.arange(size) // (size // tasks)
    return torch.where(stored.sizes[group] > 0, group, stored.sizes.argmax()).repeat(batches), tasks * shares[group]


def sample(stored: Stored, task: Tensor, draws: Tensor, normalize: bool) -> Batch:
    """A row of each `task`, chosen by a uniform draw."""
    share = stored.favoured_shares[task]
    favoured = stored.favoured[task, _index(draws / share.clamp(min=1e-9), stored.favoured_counts[task])]
    index = torch.where(draws < share, favoured, _index((draws - share) / (1 - share), stored.sizes[task]))
    width = stored.mean.shape[1]
    widths = [width, stored.rows.shape[2] - 2 * width - 2, 1, 1, width]
    features, action, reward, discount, next_features = torch.split(stored.rows[task, index], widths, dim=1)
    if normalize:
        features, next_features = (
            standardise(x, stored.mean[task], stored.scale[task]) for x in (features, next_features)
        )
    reward = reward[:, 0] * stored.reward_scale[task]
    return Batch(task, features, action, reward, discount[:, 0], next_features, torch.zeros_like(reward))


def _index(uniform: Tensor, count: Tensor) -> Tensor:
    return torch.minimum((uniform.clamp(max=1) * count).long(), count - 1).clamp(min=0)
