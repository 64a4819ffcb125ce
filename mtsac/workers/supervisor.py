"""Keeps the run's own worker processes alive. A process that dies or hangs is replaced, after a growing delay."""

import itertools
import logging
from dataclasses import dataclass

from mtsac.errors import RunError
from mtsac.records.experience import Role
from mtsac.workers.launchers import Exit, Handle, Launcher
from mtsac.workers.roster import Roster

log = logging.getLogger(__name__)

START_SECONDS = 120.0  # a new process has this long to join, on top of the timeout
REMINDER_SECONDS = 60.0  # the time between warnings that a worker has no CPU yet
MAX_FAILED_STARTS = 4  # the run ends after this many processes in a row have failed without a result
MAX_BACKOFF_SECONDS = 15.0


@dataclass
class _Slot:
    """A position for one worker. When the worker's process ends, a new process takes over the slot."""

    role: Role
    timeout: float
    name: str = ""
    handle: Handle | None = None
    since: float = 0.0  # when the process started or, while there is none, when the next may start
    restarts: int = 0  # since a process in this slot last sent a result
    failures: int = 0  # how many of those restarts were the process's own fault


class Supervisor:
    """Starts worker processes through a launcher, and replaces them. `replaced` counts the replacements."""

    def __init__(self, launcher: Launcher, timeout: float) -> None:
        self.replaced = 0
        self._launcher = launcher
        self._timeout = timeout
        self._slots: list[_Slot] = []
        self._now = 0.0  # the roster's time at the last check
        self._numbers = itertools.count(1)

    def add(self, role: Role, count: int) -> None:
        """Start `count` workers of a role."""
        for _ in range(count):
            self._slots.append(_Slot(role, self._timeout))
            self._start(self._slots[-1], self._now)

    def remove(self, role: Role, roster: Roster) -> None:
        """End all workers of a role, for good."""
        leaving = [slot for slot in self._slots if slot.role == role]
        _ask_to_end(leaving)
        for slot in leaving:
            self._stop(slot, roster)
            self._slots.remove(slot)

    def check(self, roster: Roster) -> None:
        """End the workers that have died or hung, and start the replacements that are due."""
        self._now = now = roster.now
        for slot in list(self._slots):
            if slot.handle is None:
                if now >= slot.since:
                    self._start(slot, now)
                continue
            worker = roster.get(slot.name)
            if worker and worker.results:
                slot.restarts = slot.failures = 0
            silence = now - (worker.heard_at if worker else slot.since + START_SECONDS)
            if ended := slot.handle.poll():
                self._replace(slot, ended, roster)
            elif not slot.handle.placed:
                self._remind_of_missing_cpu(slot, now)
            elif silence > slot.timeout:
                if slot.failures:
                    slot.timeout *= 2  # a second silent worker in a row may only be slow
                self._replace(slot, Exit(f"made no progress for {silence:.0f} s", own_fault=True, silent=True), roster)

    def all_wait(self) -> bool:
        return not any(slot.handle and slot.handle.uses_our_cpu() for slot in self._slots)

    def close(self) -> None:
        _ask_to_end(self._slots)
        for slot in self._slots:
            if slot.handle:
                slot.handle.end()
        self._launcher.close()

    def _remind_of_missing_cpu(self, slot: _Slot, now: float) -> None:
        if now - slot.since > REMINDER_SECONDS:
            log.warning(f"worker {slot.name} is waiting for a free CPU in the cluster")
            slot.since = now

    def _start(self, slot: _Slot, now: float) -> None:
        slot.name = f"{slot.role}-{next(self._numbers)}"
        slot.handle = self._launcher.start(slot.role, slot.name)
        slot.since = now

    def _stop(self, slot: _Slot, roster: Roster) -> None:
        if slot.handle:
            slot.handle.end()
        slot.handle = None
        roster.forget(slot.name)

    def _replace(self, slot: _Slot, ended: Exit, roster: Roster) -> None:
        """End a slot's process and schedule its replacement. Raise `RunError` if a replacement would not help."""
        self._stop(slot, roster)
        if ended.refused:  # a replacement would be refused too
            self._slots.remove(slot)
            if not any(other.role == slot.role for other in self._slots):
                raise RunError(f"worker {slot.name} could not take part. Its output, above, says why.")
            log.warning(f"worker {slot.name} could not take part, and the run goes on without it")
            return
        slot.failures += ended.own_fault
        if slot.failures >= MAX_FAILED_STARTS:
            streak = f"the last of {slot.failures} in a row that delivered nothing"
            advice = "If it is only slow, raise 'workers.timeout_seconds'." if ended.silent else "Its output is above."
            raise RunError(f"worker {slot.name} {ended.cause}, {streak}. {advice}")
        delay = min(0.5 * 2 ** min(slot.restarts, 10), MAX_BACKOFF_SECONDS)
        log.warning(f"worker {slot.name} {ended.cause}. Another starts in {delay:g} s.")
        slot.since = roster.now + delay
        slot.restarts += 1
        self.replaced += 1


def _ask_to_end(slots: list[_Slot]) -> None:
    """Signal all these processes before waiting for any, so that they close their tasks in parallel."""
    for slot in slots:
        if slot.handle:
            slot.handle.ask_to_end()
