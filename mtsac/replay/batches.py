"""Drawing batches from replay, inside the update. `stored` is `Replay.tensors`, or what stands for them in a trace."""

from typing import NamedTuple

import torch
from torch import Tensor

from mtsac.acting import in_torch
from mtsac.engine.part import State, holding, shaped
from mtsac.records.spec import PolicySpec
from mtsac.replay.rows import REWARD_UNKNOWN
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
    label: Tensor  # like `action`: the one to imitate, which may be a teacher's on rows that are no demonstration's
    has_reward: Tensor  # [rows]: false, and so ignored by critics, for a demonstration from before a task changed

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
    return in_torch.standardised(features, stored["mean"][task], stored["scale"][task])


def sample(stored: State, sampler: Sampler, task: Tensor, weight: Tensor, uniform: Tensor, spec: PolicySpec) -> Batch:
    with holding(sampler, stored, "sampler"):
        index, correction = sampler.draw(task, uniform, stored["sizes"][task])
    weight = weight * shaped(correction, task.shape, "draw", "an index and a weight for each row")

    def features(slot: Tensor) -> Tensor:
        is_all_bytes = spec.byte_size and not spec.layout.has_images  # which are standardised like other numbers
        numbers = stored["pixels"][task, slot] / 255 if is_all_bytes else stored["numbers"][task, slot]
        numbers = standardised(stored, numbers, task) if spec.acting.normalize else numbers
        if not spec.layout.has_images:
            return numbers
        pixels = stored["pixels"][task, slot] / 255
        return torch.cat([numbers, pixels], 1) if numbers.numel() else pixels

    steps, ahead, shown = (stored[name][task, index] for name in ("steps", "ahead", "demonstration"))
    action, label = steps[:, : spec.action_size], steps[:, -2 - spec.action_size : -2]
    reward, discount = steps[:, -2] * stored["reward_scale"][task], steps[:, -1].clamp(min=0)
    has_reward = steps[:, -1] != REWARD_UNKNOWN
    now, later = features(index), features(ahead.long())
    target = torch.zeros_like(reward)
    return Batch(task, now, action, reward, discount, later, target, shown, weight, index, label, has_reward)
