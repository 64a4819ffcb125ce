"""Tracks which workers have joined the run, and when each was last heard from."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mtsac.records.experience import Role
from mtsac.wire.messages import Answer
from mtsac.workers.clocks import ListeningClock, Now

FORGET_SECONDS = 900.0  # a worker that has been gone for this long has to join again


@dataclass
class JoinedWorker:
    """What the trainer knows of one worker."""

    name: str
    role: Role
    heard_at: float
    route: bytes = b""  # where the transport sends this worker's answers
    sequence: int = 0  # the number of its latest request
    held_version: int | None = None  # the version whose weights it has
    answer: Answer | None = None  # the answer to its latest request, kept in case the request is repeated
    results: int = 0  # how many chunks or scores it has sent


class Roster:
    """The workers that have joined. A worker counts as gone after `timeout` seconds of silence."""

    def __init__(self, timeout: float, now: Now) -> None:
        self.on_leaving: Callable[[str], None] = lambda name: None
        self._timeout = timeout
        self._clock = ListeningClock(now)
        self._workers: dict[str, JoinedWorker] = {}
        self._role_heard_at: dict[Role, float] = {}

    @property
    def now(self) -> float:
        return self._clock.seconds

    def tick(self) -> None:
        self._clock.tick()

    def get(self, name: str) -> JoinedWorker | None:
        return self._workers.get(name)

    def admit(self, name: str, role: Role) -> None:
        self.forget(name)
        self._workers[name] = JoinedWorker(name, role, self.now)
        self.hear(self._workers[name])

    def hear(self, worker: JoinedWorker) -> None:
        """Note that a message from this worker has just arrived."""
        worker.heard_at = self._role_heard_at[worker.role] = self.now

    def forget(self, name: str) -> None:
        self._workers.pop(name, None)
        self.on_leaving(name)

    def forget_long_silent(self) -> None:
        for name in [name for name in self._workers if self._silent_seconds(name) > FORGET_SECONDS + self._timeout]:
            self.forget(name)

    def is_gone(self, name: str) -> bool:
        return self._silent_seconds(name) > self._timeout

    def count_present(self, role: Role | None = None) -> int:
        """Count the workers of a role, or of all roles, that are not gone."""
        return sum(role in (None, worker.role) and not self.is_gone(name) for name, worker in self._workers.items())

    def seconds_without(self, role: Role) -> float:
        """Return for how long the run has had no worker of this role."""
        return 0.0 if self.count_present(role) else self.now - self._role_heard_at.get(role, 0.0)

    def _silent_seconds(self, name: str) -> float:
        return self.now - self._workers[name].heard_at if name in self._workers else math.inf
