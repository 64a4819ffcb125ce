"""Tells a task that fails now and then from one that keeps failing."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence

from mtsac.core.experience import Fault
from mtsac.errors import RunError

log = logging.getLogger(__name__)

MAX_IN_A_ROW = 8


class Faults:
    def __init__(self, task_names: tuple[str, ...]) -> None:
        self.total = 0
        self._names = task_names
        self._streaks: Counter[tuple[str, int]] = Counter()
        self._shown: set[tuple[str, int]] = set()

    def note(self, role: str, worked: Collection[int], faults: Sequence[Fault]) -> None:
        """Of one message. A task that also `worked` in it has no streak."""
        for fault in faults:
            key, name = (role, fault.task), self._names[fault.task]
            self.total += 1
            self._streaks[key] += fault.task not in worked
            if self._streaks[key] >= MAX_IN_A_ROW:
                raise RunError(f"task '{name}' failed {MAX_IN_A_ROW} times in a row. The last time:\n{fault.traceback}")
            if key not in self._shown:
                self._shown.add(key)
                cost = "is void unless a second try works" if role == "evaluate" else "is dropped"
                log.warning(
                    f"task '{name}' failed, and that episode {cost}. Later faults are only counted.\n{fault.traceback}"
                )
        for task in worked:
            del self._streaks[role, task]
