"""Chooses which episodes of a log are worth imitating, where the log says neither who acted nor what succeeded.

An episode's *shortfall* is how far its return lies below the best return from similar starts. Comparing similar starts
keeps a good episode that began in a hard place. An episode with a large shortfall is not imitated. The critics still
learn from its rewards.
"""

from collections.abc import Sequence

import numpy as np

from mtsac.records.experience import Trajectories

_FEWEST_EPISODES = 20  # fewer cannot show that their quality differs
_LEAST_SPREAD = 0.2  # of what is possible. Returns that lie closer together than this are all of one quality.
_TOLERANCE = 0.1  # the largest shortfall of a good episode, as a share of the best return or of the returns' spread
_NEIGHBOUR_SHARE, _FEWEST_NEIGHBOURS = 0.2, 10  # of the episodes, those that count as having a similar start
_LEAST_SHARE_OF_STEPS = 0.05  # that is imitated, so that one lucky return does not rule out all other episodes
_MOST_COMPARED = 2000  # episodes, so that the time grows only in step with the log


def worth_imitating(episodes: Sequence[Trajectories]) -> np.ndarray:
    """Return, for each episode of one task, whether its return is close to the best from similar starts.

    Each of `episodes` is one whole episode.
    """
    returns = np.array([episode.rewards.sum(dtype=float) for episode in episodes])
    scale = max(np.ptp(returns), abs(returns.max()))
    if len(episodes) < _FEWEST_EPISODES or np.ptp(returns) <= _LEAST_SPREAD * max(scale, _possible_spread(episodes)):
        return np.ones(len(episodes), bool)
    lengths = np.array([len(episode.rewards) for episode in episodes])
    shortfalls = _best_from_similar_starts(episodes, returns) - returns
    order = np.argsort(shortfalls, kind="stable")
    enough = order[np.searchsorted(np.cumsum(lengths[order]), _LEAST_SHARE_OF_STEPS * lengths.sum())]
    return np.asarray(shortfalls <= max(_TOLERANCE * scale, shortfalls[enough]))


def _best_from_similar_starts(episodes: Sequence[Trajectories], returns: np.ndarray) -> np.ndarray:
    starts = np.array([episode.numbers[0] for episode in episodes], float)
    deviations = np.hypot(starts.std(0), np.mean([episode.numbers.std(0) for episode in episodes], 0))
    starts = (starts - starts.mean(0)) / np.where(deviations > 0, deviations, 1)
    if not starts.any():  # all start alike, or are told apart only by their images
        return np.full(len(returns), returns.max())
    compared = np.argsort(returns)[np.linspace(0, len(returns) - 1, min(len(returns), _MOST_COMPARED)).astype(int)]
    others, count = starts[compared], max(round(_NEIGHBOUR_SHARE * len(compared)), _FEWEST_NEIGHBOURS)
    best = []
    for block in np.array_split(starts, len(starts) // _MOST_COMPARED + 1):
        distances = np.square(others).sum(1) - 2 * block @ others.T  # less a constant for each row
        is_near = distances <= np.partition(distances, count - 1, axis=1)[:, count - 1 : count]
        best.append(np.where(is_near, returns[compared], -np.inf).max(1))
    return np.concatenate(best)


def _possible_spread(episodes: Sequence[Trajectories]) -> float:
    """Estimate how far returns could lie apart in this task, from the rewards of single steps."""
    low, high = np.percentile(np.concatenate([episode.rewards for episode in episodes]), [1, 99])
    return float((high - low) * max(len(episode.rewards) for episode in episodes))
