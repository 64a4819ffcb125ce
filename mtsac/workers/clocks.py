"""The trainer's two clocks. Both read the time from a function that they are given, so that tests can fake it."""

from collections.abc import Callable

Now = Callable[[], float]


class RunClock:
    """The run's age in seconds: the time since this command started, plus the time of the run's earlier starts."""

    def __init__(self, began: float, now: Now) -> None:
        self._began = began
        self.now = now
        self.earlier_seconds = 0.0

    def __call__(self) -> float:
        return self.earlier_seconds + self.now() - self._began


class ListeningClock:
    """Counts only the seconds in which the trainer could have heard a worker.

    A gap between two ticks counts as at most `LONGEST_TICK`. So a slow save or a pause makes no worker look silent.
    """

    LONGEST_TICK = 1.0

    def __init__(self, now: Now) -> None:
        self.seconds = 0.0
        self._now = now
        self._last_tick = now()

    def tick(self) -> None:
        now = self._now()
        self.seconds += min(now - self._last_tick, self.LONGEST_TICK)
        self._last_tick = now
