"""Hands out the entries of a pool, such as a ring's spare slots or the planes of a stack."""

import math

import numpy as np

_GROWTH_BETWEEN_SWEEPS = 1 / 32  # the share of the entries that may be taken before unused entries are sought


class Allocator:
    """Keeps track of which entries are free.

    It counts no references. From time to time its owner lists the entries that are still in use, and `sweep` frees all
    others. Free entries are taken lowest first, so that a CPU's memory is touched only as far as needed.
    """

    def __init__(self, capacity: int) -> None:
        self.end = 0  # all entries from here on are free
        self._capacity = capacity
        self._free = np.zeros(0, np.intp)  # the free entries below `end`
        self._taken_since_sweep = 0

    def has_room_for(self, count: int) -> bool:
        return count <= len(self._free) + self._capacity - self.end

    def needs_sweep_before(self, count: int) -> bool:
        """Return whether to look for unused entries before so many more are taken."""
        if count <= len(self._free):
            return False
        return self._taken_since_sweep >= math.ceil(_GROWTH_BETWEEN_SWEEPS * self.end) or not self.has_room_for(count)

    def sweep(self, in_use: np.ndarray) -> np.ndarray:
        """Free all entries but these. Return the entries that are free among those that have been handed out.

        `in_use` may name an entry that the last sweep freed, if nothing has been taken since.
        """
        end = int(in_use.max(initial=-1)) + 1
        is_used = np.zeros(max(self.end, end), bool)
        is_used[in_use] = True
        unused = np.flatnonzero(~is_used)
        self.end = end
        self._free = unused[unused < self.end]
        self._taken_since_sweep = 0
        return unused

    def take(self, count: int) -> np.ndarray:
        """Return so many entries, which count as used from now on."""
        reused, self._free = self._free[:count], self._free[count:]
        appended = self.end + np.arange(count - len(reused))
        self.end += len(appended)
        self._taken_since_sweep += count
        return np.concatenate([reused, appended])

    def restore(self, end: int) -> None:
        """Count all entries below `end` as used, until the next sweep."""
        self.end = self._taken_since_sweep = end
        self._free = np.zeros(0, np.intp)
