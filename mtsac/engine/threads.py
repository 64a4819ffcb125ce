"""Chooses, round by round, whether the learner uses several threads or only one."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_TRIAL_ROUNDS = 6  # how many rounds it takes to time a single thread
_ROUNDS_BETWEEN_TRIALS = 1000
_MAX_LOST_ROUNDS = 8  # once several threads have lost the time of this many rounds, a single thread takes over
_FALLBACK_ROUNDS = 200  # for this many rounds


class Threads:
    """Times the rounds, and falls back to a single thread for a while whenever that is faster than several.

    Threads wait for each other at every layer. If one of them shares its core with another process, they are
    many times slower than a single thread. With `fixed`, the count never changes, so that a run is repeatable.
    """

    def __init__(self, fixed: bool, clock: Callable[[], float] = time.perf_counter) -> None:
        self._fixed = fixed
        self._clock = clock
        self._single_rounds_left = _TRIAL_ROUNDS
        self._rounds_since_trial = 0
        self._single_seconds = 0.0  # a running mean of a round's time on a single thread
        self._lost_seconds = 0.0  # by several threads, compared with a single thread

    @contextmanager
    def round(self, most: int) -> Iterator[int]:
        """Yield the number of threads for the next round, which is 1 or `most`, and time the block that runs it."""
        is_single = most == 1 or (self._single_rounds_left > 0 and not self._fixed)
        began = self._clock()
        yield 1 if is_single else most
        seconds = self._clock() - began
        if is_single:
            self._single_seconds += (seconds - self._single_seconds) / 2
            self._single_rounds_left = max(self._single_rounds_left - 1, 0)
            self._rounds_since_trial = 0
            self._lost_seconds = 0.0
            return
        self._rounds_since_trial += 1
        self._lost_seconds = max(self._lost_seconds + seconds - self._single_seconds, 0)
        if self._lost_seconds > _MAX_LOST_ROUNDS * self._single_seconds:
            self._single_rounds_left = _FALLBACK_ROUNDS
        elif self._rounds_since_trial >= _ROUNDS_BETWEEN_TRIALS:
            self._single_rounds_left = _TRIAL_ROUNDS
