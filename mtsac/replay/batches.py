"""Drawing batches from replay, inside the update. `stored` is `Replay.tensors`, or what stands for them in a trace."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtsac.core.features import standardise
from mtsac.engine.part import State, holding, shaped
from mtsac.replay.samplers import Sampler


class Batch(NamedTuple):
    task: Tensor  # [rows]: indices into the config's tasks
    features: Tensor  # [rows, features], standardised, as the networks take them
    action: Tensor  # [rows, actions], from -1 to 1, or one-hot; `nets` ignores dimensions that a task does not have
    reward: Tensor  # [rows]: scaled, and summed over `sac.n_step` decisions
    discount: Tensor  # [rows], of the bootstrap: zero after a terminal step, and not after a truncated one
    next_features: Tensor
    target: Tensor  # what the objective's `target` gave for these rows; in that method itself, zeros
    demonstration: Tensor  # [rows]: true for those of a demonstration or a correction
    weight: Tensor  # [rows], by which `nets.step` multiplies their losses
    place: Tensor  # [rows], in their task's replay

    def split(self, count: int) -> list["Batch"]:
        return [Batch(*columns) for columns in zip(*(column.chunk(count) for column in self), strict=True)]


def tasks_by_share(stored: State, offsets: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """For batches end to end, one for each offset. Evenly spaced draws give each task its share, to within a row."""
    places = ((torch.arange(size) + offsets[:, None]) / size).clamp(max=1 - 1e-6).flatten()
    return (places[:, None] >= stored["cumulative_shares"]).sum(1), torch.ones_like(places)


def tasks_in_groups(stored: State, offsets: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Equally many rows of each task, with weights that stand in for their shares.

    A task that has no rows yet is given another's, with a weight of zero.
    """
    sizes, ends = stored["sizes"], stored["cumulative_shares"]
    shares, group = ends - torch.cat([torch.zeros(1), ends[:-1]]), torch.arange(size) // (size // len(sizes))
    task = torch.where(sizes[group] > 0, group, sizes.argmax())
    return task.repeat(len(offsets)), (len(sizes) * shares[group]).repeat(len(offsets))


def standardised(stored: State, features: Tensor, task: Tensor) -> Tensor:
    result: Tensor = standardise(features, stored["mean"][task], stored["scale"][task])
    return result


def sample(stored: State, sampler: Sampler, task: Tensor, weight: Tensor, uniform: Tensor, normalize: bool) -> Batch:
    with holding(sampler, stored, "sampler"):
        index, correction = sampler.draw(task, uniform, stored["sizes"][task])
    weight = weight * shaped(correction, task.shape, "draw", "an index and a weight for each row")

    def features(slot: Tensor) -> Tensor:
        numbers, pixels = stored["numbers"], stored["pixels"]
        whole = numbers[task, slot]
        if pixels.shape[2]:
            whole = torch.cat([whole, pixels[task, slot] / 255], 1)
        return standardised(stored, whole, task) if normalize else whole

    steps, ahead, shown = (stored[name][task, index] for name in ("steps", "ahead", "demonstration"))
    action, reward, discount = steps[:, :-2], steps[:, -2] * stored["reward_scale"][task], steps[:, -1]
    target = torch.zeros_like(reward)
    return Batch(task, features(index), action, reward, discount, features(ahead.long()), target, shown, weight, index)
