"""Tells whether an edit to a robot's code has changed its rewards, from the episodes before and after that edit.

A better policy earns other rewards too. So the rewards are compared only where the two sides have done the same: in
their successes, and at similar steps. A change that touches only a few steps, or that is small, goes unnoticed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtsac.records.experience import Trajectories

# These count episodes on each side of the edit. Those nearest to the edit come from the most similar policies.
_FEWEST_SUCCESSES = 3
_FEWEST_EPISODES = 5
_MOST_EPISODES = 20
_STEPS_PER_EPISODE = 30
_IMAGE_NUMBERS = 32  # an observation's pixels are averaged down to this many numbers
_BINS = 6
_NEIGHBOURS = 3  # of a step, on each side
_SLACK = 1.3  # a matched step's neighbours on the other side are at most this many times as far as on its own side
_RESCALED = 100.0  # a ratio of the two sides' largest rewards that points to another scale
_EVIDENT_RATIO = 10.0  # of the gap between the two sides' rewards for a success, to the spread within a side
_SMALLEST_CHANGE = 0.05  # as a share of the rewards' magnitude


class Sample(NamedTuple):
    """What the comparison needs of one episode."""

    version: int  # of the policy that acted
    steps: np.ndarray  # for some of its decisions, side by side: the observation, the action and the next observation
    rewards: np.ndarray  # of those decisions
    success_reward: float | None  # the highest reward of the episode, if it was a success

    @classmethod
    def join(cls, pieces: Sequence["Sample"]) -> "Sample":
        """Join the samples of a long episode's pieces."""
        steps = np.concatenate([piece.steps for piece in pieces])
        rewards = np.concatenate([piece.rewards for piece in pieces])
        peaks = [piece.success_reward for piece in pieces if piece.success_reward is not None]
        chosen = _evenly_spread(len(rewards))
        return cls(pieces[0].version, steps[chosen], rewards[chosen], max(peaks, default=None))

    @classmethod
    def of_trajectory(cls, version: int, trajectory: Trajectories, success: bool | None) -> "Sample":
        """Take evenly spread decisions of a single trajectory, which is an episode or a piece of one."""
        chosen = _evenly_spread(len(trajectory.rewards))
        columns = [_observed(trajectory, chosen), trajectory.actions[chosen], _observed(trajectory, chosen + 1)]
        if success is None:  # without a flag, the higher of a sparse reward's two values marks a success
            values, counts = np.unique(trajectory.rewards, return_counts=True)
            success = len(values) == 2 and counts[1] < counts[0]
        peak = float(trajectory.rewards.max()) if success else None
        return cls(version, np.column_stack(columns), trajectory.rewards[chosen].astype(float), peak)


def describe_change(before: Sequence[Sample], after: Sequence[Sample]) -> str | None:
    """Say how the rewards evidently differ between the two sides of an edit, or return None if they do not.

    Both sides are in the order in which the episodes came. Call this each time that `after` has grown.
    """
    if difference := _compare_successes(before, after):
        return difference
    count = min(len(before), len(after))
    if count < _FEWEST_EPISODES or len(after) > _MOST_EPISODES:
        return None
    return _compare_similar_steps(before[-count:], after[:count])


def _compare_successes(before: Sequence[Sample], after: Sequence[Sample]) -> str | None:
    """Compare what a success pays. This finds a change of a sparse reward, under which most steps pay the same."""
    old = [sample.success_reward for sample in before if sample.success_reward is not None][-_MOST_EPISODES:]
    new = [sample.success_reward for sample in after if sample.success_reward is not None][:_MOST_EPISODES]
    if min(len(old), len(new)) < _FEWEST_SUCCESSES:
        return None
    gap = max(min(old) - max(new), min(new) - max(old))
    spread = max(np.ptp(old), np.ptp(new))
    # A dense reward's peak creeps up as the policy improves, but by little beside that reward's whole range.
    whole_range = np.ptp(np.concatenate([sample.rewards for sample in before[-_MOST_EPISODES:]]))
    if gap <= max(_EVIDENT_RATIO * spread, 0.25 * whole_range, 0.25 * np.abs(old).max()):
        return None
    return f"a success paid about {np.median(old):.3g}, and pays about {np.median(new):.3g} now"


def _compare_similar_steps(before: Sequence[Sample], after: Sequence[Sample]) -> str | None:
    """Compare each step's reward with those of the most similar steps in other episodes, on both sides of the edit.

    A step is *matched* if the other side has about as similar steps as its own side has. It is *separated* if its
    reward, and those of its own side's similar steps, are all above or all below those of the other side's. That is
    rare if the reward is the same function on both sides.
    """
    samples = [*before, *after]
    rewards = np.concatenate([sample.rewards for sample in samples])
    lengths = [len(sample.rewards) for sample in samples]
    episode = np.repeat(np.arange(len(samples)), lengths)
    is_new = episode >= len(before)
    distances = _distances(np.concatenate([sample.steps for sample in samples]).astype(float), rewards, is_new)
    distances[episode[:, None] == episode] = np.inf

    # The steps of one episode are alike, so each other episode gives a step only one neighbour.
    columns_by_episode = np.split(np.arange(len(rewards)), np.cumsum(lengths)[:-1])
    neighbours = np.column_stack([columns[distances[:, columns].argmin(1)] for columns in columns_by_episode])
    old_rewards, old_distance = _nearest(neighbours[:, : len(before)], distances, rewards)
    new_rewards, new_distance = _nearest(neighbours[:, len(before) :], distances, rewards)
    own = np.column_stack([rewards, np.where(is_new[:, None], new_rewards, old_rewards)])
    other = np.where(is_new[:, None], old_rewards, new_rewards)
    gap = np.maximum(own.min(1) - other.max(1), other.min(1) - own.max(1))
    magnitude = np.maximum(np.abs(own).max(1), np.abs(other).max(1))
    is_separated = gap > _SMALLEST_CHANGE * magnitude
    is_matched = np.where(is_new, old_distance <= _SLACK * new_distance, new_distance <= _SLACK * old_distance)
    is_matched &= magnitude > _SMALLEST_CHANGE * magnitude.mean()  # a reward of about 0 is the same on any scale

    # A good policy earns a poor policy's rewards at an episode's start, so their largest magnitudes are alike.
    smaller, larger = sorted(np.abs(rewards[side]).max() for side in (is_new, ~is_new))
    is_rescaled = larger > _RESCALED * smaller > 0
    for counted in (is_matched & is_new, is_matched & ~is_new):
        episodes = len(set(episode[counted]))
        # A few episodes prove less than many, and a small difference less than a vast one.
        needed_share = 0.6 if is_rescaled else 0.95 if episodes < 2 * _FEWEST_EPISODES else 0.9
        if episodes < _FEWEST_EPISODES or is_separated[counted].mean() < needed_share:
            return None
    old, new = np.median(old_rewards[is_matched]), np.median(new_rewards[is_matched])
    return f"steps that paid about {old:.3g} pay about {new:.3g} now"


def _nearest(neighbours: np.ndarray, distances: np.ndarray, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return for each step the rewards of the nearest few of its neighbours, and their mean distance."""
    order = np.take_along_axis(distances, neighbours, axis=1).argsort(1)[:, :_NEIGHBOURS]
    nearest = np.take_along_axis(neighbours, order, axis=1)
    return rewards[nearest], np.take_along_axis(distances, nearest, axis=1).mean(1) + 1e-6


def _distances(steps: np.ndarray, rewards: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """Return the distance between each two steps. A column counts by how much of the rewards it explains."""
    standardised = (steps - steps.mean(0)) / (steps.std(0) + 1e-12)
    groups = is_new, ~is_new, np.ones_like(is_new)
    explained = np.max([_explained_shares(standardised[group], rewards[group]) for group in groups], axis=0)
    points = standardised * (explained + 0.02)
    squares = np.square(points).sum(1)
    distances: np.ndarray = np.sqrt(np.maximum(squares[:, None] + squares - 2 * points @ points.T, 0))
    return distances


def _explained_shares(steps: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Return for each column the share of the rewards' variance that lies between a few bins of that column."""
    centred = rewards - rewards.mean()
    edges = np.quantile(steps, np.linspace(0, 1, _BINS + 1)[1:-1], axis=0)
    bins = (steps[None] > edges[:, None]).sum(0)
    between = np.zeros(steps.shape[1])
    for number in range(_BINS):
        is_in_bin = bins == number
        between += np.square(centred @ is_in_bin) / np.maximum(is_in_bin.sum(0), 1)
    by_chance = 3 * _BINS / len(rewards)
    shares: np.ndarray = np.maximum(between / (np.square(centred).sum() + 1e-30) - by_chance, 0)
    return shares


def _observed(trajectory: Trajectories, rows: np.ndarray) -> np.ndarray:
    pixels = trajectory.pixels[rows]
    blocks = np.array_split(pixels, min(_IMAGE_NUMBERS, pixels.shape[1]), axis=1) if pixels.size else []
    return np.column_stack([trajectory.numbers[rows], *(block.mean(1, dtype=np.float32) for block in blocks)])


def _evenly_spread(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, _STEPS_PER_EPISODE)).astype(int)
