"""The two times that the trainer goes by."""

import time


class RunClock:
    """Seconds from the command's start, added up over resumes."""

    def __init__(self, began: float) -> None:
        self._began = began
        self.earlier = 0.0

    def __call__(self) -> float:
        return self.earlier + time.monotonic() - self._began


class ListeningClock:
    """Seconds in which the trainer could have heard a worker. A slow save or a pause makes nobody look silent."""

    LONGEST_TICK = 1.0

    def __init__(self) -> None:
        self.now = 0.0
        self._last = time.monotonic()

    def tick(self) -> None:
        before, self._last = self._last, time.monotonic()
        self.now += min(self._last - before, self.LONGEST_TICK)
