"""Drawing batches from replay, inside the update."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtsac.policy.model import standardise


class Stored(NamedTuple):
    """Replay, as the update reads it. A row is features, action, reward, discount and next features."""

    rows: Tensor  # [tasks, replay_size, row]
    sizes: Tensor  # [tasks]
    cumulative_shares: Tensor  # [tasks]
    mean: Tensor  # [tasks, features]
    scale: Tensor  # [tasks, features]
    reward_scale: Tensor  # [tasks]

    @classmethod
    def empty(cls, tasks: int, size: int, features: int, actions: int) -> "Stored":
        shape = tasks, size, 2 * features + actions + 2
        # On a CPU it takes memory only as it fills, and numpy asks for large pages, which make sampling faster.
        rows = torch.from_numpy(np.empty(shape, np.float32)) if torch.ones(()).is_cpu else torch.empty(shape)
        statistics = torch.zeros(tasks, features), torch.ones(tasks, features)
        return cls(rows, torch.zeros(tasks, dtype=torch.long), torch.ones(tasks), *statistics, torch.ones(tasks))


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


def sample(stored: Stored, uniform: Tensor, normalize: bool) -> Batch:
    """A batch for each row of `uniform`, end to end. Evenly spaced draws give each task its share, to within a row."""
    offset, draws = uniform[:, :1], uniform[:, 1:]
    size = draws.shape[1]
    places = ((torch.arange(size, device=uniform.device) + offset) / size).clamp(max=1 - 1e-6)
    task = (places.flatten()[:, None] >= stored.cumulative_shares).sum(1)
    sizes = stored.sizes[task]
    index = torch.minimum((draws.flatten() * sizes).long(), sizes - 1)
    width = stored.mean.shape[1]
    widths = [width, stored.rows.shape[2] - 2 * width - 2, 1, 1, width]
    features, action, reward, discount, next_features = torch.split(stored.rows[task, index], widths, dim=1)
    if normalize:
        features, next_features = (
            standardise(x, stored.mean[task], stored.scale[task]) for x in (features, next_features)
        )
    reward = reward[:, 0] * stored.reward_scale[task]
    return Batch(task, features, action, reward, discount[:, 0], next_features, torch.zeros_like(reward))
