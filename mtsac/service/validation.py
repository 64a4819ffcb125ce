"""Validation episodes: a few demonstrations that an offline run does not train on, and measures its error on.

They are saved with the run's state, and join replay when the run goes on online.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from mtsac.acting.policy import Policy
from mtsac.records.experience import Trajectories
from mtsac.replay.links import Observations
from mtsac.score_text import counted

log = logging.getLogger(__name__)

Chunk = tuple[Trajectories, Trajectories | None]  # an episode, and its steps with other goals

_SHARE, _MOST_EPISODES = 0.05, 20  # of each task's imitated episodes
_FEWEST_EPISODES = 5  # with fewer, a task cannot spare one
_MOST_ROWS = 512  # on which the error is measured
_PREFIX = "validation."


class Validation:
    def __init__(self, episodes: Trajectories) -> None:
        self.episodes = episodes
        rows = np.flatnonzero(episodes.demonstrated)
        rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_ROWS)).astype(int)]
        episode_of_row = np.repeat(np.arange(len(episodes.lengths)), episodes.lengths)[rows]
        self._observed = rows + episode_of_row  # each episode has one more observation than it has decisions
        self._tasks, self._actions = np.array(episodes.tasks)[episode_of_row], episodes.actions[rows]

    @classmethod
    def split_off(cls, chunks: list[Chunk]) -> "Validation | None":
        """Take evenly spread episodes out of `chunks`. Return None if no task has enough of them."""
        imitated = defaultdict(list)
        for index, (episode, _) in enumerate(chunks):
            if episode.demonstrated.any():
                imitated[episode.tasks[0]].append(index)
        chosen = []
        for indices in imitated.values():
            if len(indices) >= _FEWEST_EPISODES:
                count = min(max(round(_SHARE * len(indices)), 1), _MOST_EPISODES)
                chosen += [indices[(2 * place + 1) * len(indices) // (2 * count)] for place in range(count)]
        episodes = Trajectories.chain([chunks.pop(index)[0] for index in sorted(chosen, reverse=True)])
        if episodes is None:
            log.info(f"no task has {_FEWEST_EPISODES} episodes to imitate, so none is held out to measure the error on")
            return None
        log.info(f"holding out {counted(len(chosen), 'episode')}, on which the validation error is measured")
        return cls(episodes)

    def error(self, policy: Policy) -> float:
        """Return the mean squared error of the policy's actions, scaled to run from -1 to 1.

        For Discrete actions, return the share of decisions at which the policy chooses another action.
        """
        inputs = Observations.of(self.episodes).inputs(policy.spec, self._observed)
        squares = np.square(policy.decide(inputs, self._tasks.tolist()) - self._actions)
        if policy.spec.spaces.choices:
            return float(squares.max(1).mean())
        sizes = np.array(policy.spec.spaces.action_sizes)[self._tasks]
        return float(squares.mean(where=np.arange(squares.shape[1]) < sizes[:, None]))

    def state(self) -> dict[str, np.ndarray]:
        return {_PREFIX + name: np.asarray(getattr(self.episodes, name)) for name in Trajectories.__struct_fields__}

    @classmethod
    def restore(cls, arrays: Mapping[str, np.ndarray]) -> "Validation | None":
        """Read what `state` has saved, if anything."""
        if f"{_PREFIX}tasks" not in arrays:
            return None
        columns = {}
        for name, kind in Trajectories.__annotations__.items():
            column = arrays[_PREFIX + name]
            columns[name] = column if kind is np.ndarray else tuple(column.tolist())
        return cls(Trajectories(**columns))  # type: ignore[arg-type]
