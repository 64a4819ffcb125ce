"""Tells a task that fails now and then from one that keeps failing."""

import logging
from collections import Counter

from mtsac.errors import RunError
from mtsac.wire.messages import Fault

log = logging.getLogger(__name__)

MAX_IN_A_ROW = 8
# For a task that is slow to fail.
FEW_IN_A_ROW, LONG_SECONDS = 3, 20.0


class Faults:
    def __init__(self, task_names: tuple[str, ...]) -> None:
        self.total = 0
        self._names = task_names
        self._streaks: Counter[tuple[str, int]] = Counter()
        self._since: dict[tuple[str, int], float] = {}
        self._shown: set[int] = set()

    def clear(self, role: str, task: int) -> None:
        self._streaks.pop((role, task), None)
        self._since.pop((role, task), None)

    def add(self, role: str, fault: Fault, now: float) -> None:
        key, name = (role, fault.task), self._names[fault.task]
        self.total += 1
        self._streaks[key] += 1
        streak, seconds = self._streaks[key], now - self._since.setdefault(key, now)
        if streak >= MAX_IN_A_ROW or (streak >= FEW_IN_A_ROW and seconds > LONG_SECONDS):
            raise RunError(f"task '{name}' failed {streak} times in a row. The last time:\n{fault.traceback}")
        if fault.task not in self._shown:
            self._shown.add(fault.task)
            log.warning(f"task '{name}' failed, and is tried again. Later faults are only counted.\n{fault.traceback}")
