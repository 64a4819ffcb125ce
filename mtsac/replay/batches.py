"""Draws training batches from replay, inside the compiled update.

In every function, `stored` is `Replay.tensors`, or the tensors that stand in for those while the update is traced.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mtsac.acting import in_torch
from mtsac.engine.plug_in import State, checked_shape, using_state
from mtsac.records.spec import PolicySpec
from mtsac.replay.rows import REWARD_UNKNOWN
from mtsac.replay.samplers import Sampler
from mtsac.replay.stacks import stacks_of


class Batch(NamedTuple):
    """The rows that an update learns from."""

    task: Tensor  # [rows]: indices into the config's tasks
    features: Tensor  # [rows, features], standardised, as the networks take them
    action: Tensor  # [rows, actions], from -1 to 1, or one-hot; `nets` ignores dimensions that a task does not have
    reward: Tensor  # [rows]: scaled, and summed over `sac.n_step` decisions
    discount: Tensor  # [rows], of the bootstrap: zero after a terminal step, but not after a truncated step
    next_features: Tensor  # like `features`, of the observation to bootstrap from
    target: Tensor  # what the objective's `target` method returned for these rows; zeros inside that method
    demonstration: Tensor  # [rows]: true for expert steps, from a demonstration or a correction
    weight: Tensor  # [rows]: `nets.step` multiplies each row's loss by this
    place: Tensor  # [rows]: each row's index in its task's replay
    label: Tensor  # like `action`: the action to imitate, which is the teacher's on rows that are no expert steps
    has_reward: Tensor  # [rows]: false for a demonstration from before its task changed, which the critics ignore

    def split(self, count: int) -> list["Batch"]:
        """Cut the rows into `count` consecutive batches."""
        return [Batch(*columns) for columns in zip(*(column.chunk(count) for column in self), strict=True)]


def tasks_by_share(stored: State, offsets: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the task and the weight of each row, for one batch of `size` rows for each random offset.

    The draws of a batch are evenly spaced, so each task gets its share of the batch to within one row.
    """
    if len(stored["sizes"]) == 1:  # the compiler can then drop every lookup by task
        return torch.zeros(len(offsets) * size, dtype=torch.long), torch.ones(len(offsets) * size)
    draws = ((torch.arange(size) + offsets[:, None]) / size).clamp(max=1 - 1e-6).flatten()
    task = (draws[:, None] >= stored["cumulative_shares"]).sum(1)
    return task, torch.ones_like(draws)


def tasks_in_groups(stored: State, offsets: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return tasks and weights as `tasks_by_share` does, but with an equally large group of rows for each task.

    The weights stand in for the tasks' shares. A task that has no rows yet gets another task's, with a weight of zero.
    """
    sizes = stored["sizes"]
    cumulative = stored["cumulative_shares"]
    shares = cumulative - torch.cat([torch.zeros(1), cumulative[:-1]])
    group = torch.arange(size) // (size // len(sizes))
    task = torch.where(sizes[group] > 0, group, sizes.argmax())
    return task.repeat(len(offsets)), (len(sizes) * shares[group]).repeat(len(offsets))


def standardised(stored: State, features: Tensor, task: Tensor) -> Tensor:
    """Standardise each row of features by the statistics of its task."""
    return in_torch.standardised(features, stored["mean"][task], stored["scale"][task])


def sample(stored: State, sampler: Sampler, task: Tensor, weight: Tensor, uniform: Tensor, spec: PolicySpec) -> Batch:
    """Draw one row for each entry of `task`. `uniform` holds a random number from 0 to 1 for each row."""
    with using_state(sampler, stored, "sampler"):
        place, correction = sampler.draw(task, uniform, stored["sizes"][task])
    weight = weight * checked_shape(correction, task.shape, "draw", "an index and a weight for each row")
    steps = stored["steps"][task, place]
    ahead = stored["ahead"][task, place].long()
    reward = steps[:, -2] * stored["reward_scale"][task]
    return Batch(
        task=task,
        features=inputs_at(stored, task, place, spec),
        action=steps[:, : spec.action_size],
        reward=reward,
        discount=steps[:, -1].clamp(min=0) ** stored["discount_power"][task],
        next_features=inputs_at(stored, task, ahead, spec),
        target=torch.zeros_like(reward),
        demonstration=stored["demonstration"][task, place],
        weight=weight,
        place=place,
        label=steps[:, -2 - spec.action_size : -2],  # the action again, if no labels are stored
        has_reward=steps[:, -1] != REWARD_UNKNOWN,
    )


def pixels_at(stored: State, task: Tensor, slot: Tensor, spec: PolicySpec) -> Tensor:
    """Return the bytes of the observations in these slots, with each stack of frames put together again."""
    unstacked = stored["pixels"][task, slot]
    if not (stacks := stacks_of(spec)):
        return unstacked
    pieces = []
    stacked_so_far = unstacked_so_far = 0
    for stack in stacks:
        unstacked_before = stack.start - stacked_so_far
        pieces.append(unstacked[:, unstacked_so_far:unstacked_before])
        entries = stored[stack.index_name][task, slot].long()
        planes = [stored[stack.name][task, entries[:, plane]] for plane in range(stack.planes)]
        pieces.append(torch.stack(planes, 2).flatten(1))
        unstacked_so_far = unstacked_before
        stacked_so_far += stack.planes * stack.plane_size
    pieces.append(unstacked[:, unstacked_so_far:])
    pieces = [piece for piece in pieces if piece.shape[1]]
    return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]


def inputs_at(stored: State, task: Tensor, slot: Tensor, spec: PolicySpec, standardise: bool = True) -> Tensor:
    """Return the networks' inputs at the observations in these slots, with their history."""
    has_images = spec.layout.has_images
    is_all_bytes = spec.byte_size and not has_images  # Bytes that are no image are standardised like other numbers.
    is_plain = spec.inputs.is_just_features
    tasks, window = (task, slot) if is_plain else _window_of(stored, task, slot, spec.acting.history)
    numbers = stored["pixels"][tasks, window] / 255 if is_all_bytes else stored["numbers"][tasks, window]
    if not is_plain:
        is_known = window[:, 1:] != window[:, :-1]  # at an episode's start, an observation is its own `behind`
        decisions = stored["steps"][tasks[:, 1:], window[:, 1:]][..., : spec.action_size] * is_known[..., None]
        numbers = spec.inputs.join_numbers(numbers, decisions)
    if standardise and spec.acting.normalize:
        numbers = standardised(stored, numbers, task)
    if not has_images:
        return numbers
    pixels = pixels_at(stored, tasks.flatten(), window.flatten(), spec)
    pixels = (pixels if is_plain else spec.inputs.join_pixels(pixels.view(*window.shape, -1))) / 255
    return torch.cat([numbers, pixels], 1) if numbers.numel() else pixels


def _window_of(stored: State, task: Tensor, slot: Tensor, history: int) -> tuple[Tensor, Tensor]:
    """Return the task and the slot of each observation in these slots' histories, as [rows, history]."""
    slots = [slot]
    for _ in range(history - 1):
        slots.append(stored["behind"][task, slots[-1]].long())
    return task[:, None].expand(-1, history), torch.stack(slots, 1)
