"""How many threads the next round gets."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# All in rounds.
_TIMED_ALONE, _BETWEEN_TRIALS = 6, 1000
_MOST_LOST, _REST = 8, 200


class Threads:
    """Threads wait for each other at every layer. While one shares its core, they are many times slower than one alone.

    So rounds are timed, and the learner goes on alone for a while whenever that has been faster.
    """

    def __init__(self, most: int, fixed: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        self._most, self._fixed, self._clock = most, fixed, clock
        self._alone_for, self._together_for = _TIMED_ALONE, 0
        self._seconds_alone = self._lost = 0.0

    @contextmanager
    def round(self) -> Iterator[int]:
        began, alone = self._clock(), self._alone_for > 0 and not self._fixed
        yield 1 if alone else self._most
        seconds = self._clock() - began
        if alone:
            self._seconds_alone += (seconds - self._seconds_alone) / 2
            self._alone_for, self._together_for, self._lost = self._alone_for - 1, 0, 0.0
            return
        self._together_for, self._lost = self._together_for + 1, max(self._lost + seconds - self._seconds_alone, 0)
        if self._lost > _MOST_LOST * self._seconds_alone:
            self._alone_for = _REST
        elif self._together_for >= _BETWEEN_TRIALS:
            self._alone_for = _TIMED_ALONE
