"""Gives a task's successful episodes more weight in sampling for as long as they are rare, so that they are learned."""

from collections.abc import Mapping

import numpy as np
import torch

from mtsac.agents.sac.sampling import Stored

ENOUGH = 0.3  # of a task's draws


class Successes:
    def __init__(self, stored: Stored, weight: float) -> None:
        self._stored, self._weight = stored, weight
        self._solved = np.zeros(stored.rows.shape[:2], bool)
        self._episodes = np.zeros(stored.rows.shape[:2], np.int64)  # each row's key
        self._changed: set[int] = set()

    def note(self, task: int, start: int, solved: np.ndarray, episode: int) -> None:
        """Of rows that are written into the task's ring. An `episode` that is solved is so in its earlier rows too."""
        if self._weight == 1:
            return
        places = np.arange(start, start + len(solved)) % self._solved.shape[1]
        self._episodes[task, places], self._solved[task, places] = episode, solved
        if episode and solved[-1]:
            self._solved[task] |= self._episodes[task] == episode
        self._changed.add(task)

    def refresh(self, sizes: np.ndarray) -> None:
        stored = self._stored
        while self._changed:
            task = self._changed.pop()
            natural = np.count_nonzero(self._solved[task]) / max(sizes[task], 1)
            wanted = min(self._weight * natural / (1 + (self._weight - 1) * natural), ENOUGH)
            stored.favoured_shares[task] = (wanted - natural) / (1 - natural) if wanted > natural else 0.0
            if wanted > natural:
                rows = np.flatnonzero(self._solved[task])
                rows = rows[:: -(-len(rows) // stored.favoured.shape[1])]  # thinned evenly, if there are too many
                stored.favoured[task, : len(rows)], stored.favoured_counts[task] = torch.from_numpy(rows), len(rows)

    def state(self) -> dict[str, np.ndarray]:
        return {"solved": np.packbits(self._solved, axis=1)}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        if "solved" in arrays and self._weight > 1:  # format 1 has none
            self._solved[:] = np.unpackbits(arrays["solved"], axis=1, count=self._solved.shape[1])
            self._changed.update(range(len(self._solved)))
