"""The two times that the trainer goes by. Both read a clock that is handed in."""

from collections.abc import Callable

Now = Callable[[], float]


class RunClock:
    """Seconds from the command's start, added up over resumes."""

    def __init__(self, began: float, now: Now) -> None:
        self._began, self.now = began, now
        self.earlier = 0.0

    def __call__(self) -> float:
        return self.earlier + self.now() - self._began


class ListeningClock:
    """Seconds in which the trainer could have heard a worker. A slow save or a pause makes nobody look silent."""

    LONGEST_TICK = 1.0

    def __init__(self, now: Now) -> None:
        self.seconds = 0.0
        self._now, self._last = now, now()

    def tick(self) -> None:
        before, self._last = self._last, self._now()
        self.seconds += min(self._last - before, self.LONGEST_TICK)
