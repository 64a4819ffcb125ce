"""Which workers have joined, and when each was last heard from."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mtsac.records.experience import Role
from mtsac.wire.messages import Answer
from mtsac.workers.clocks import ListeningClock, Now

FORGET_SECONDS = 900.0


@dataclass
class JoinedWorker:
    name: str
    role: Role
    heard: float
    route: bytes = b""
    sequence: int = 0
    holds: int | None = None
    answer: Answer | None = None  # to `sequence`, for when it is asked again
    results: int = 0


class Roster:
    def __init__(self, timeout: float, now: Now) -> None:
        self.on_leaving: Callable[[str], None] = lambda name: None
        self._timeout, self._clock = timeout, ListeningClock(now)
        self._members: dict[str, JoinedWorker] = {}
        self._heard: dict[Role, float] = {}

    @property
    def now(self) -> float:
        return self._clock.seconds

    def tick(self) -> None:
        self._clock.tick()

    def get(self, name: str) -> JoinedWorker | None:
        return self._members.get(name)

    def admit(self, name: str, role: Role) -> None:
        self.forget(name)
        self._members[name] = JoinedWorker(name, role, self.now)
        self.hear(self._members[name])

    def hear(self, member: JoinedWorker) -> None:
        member.heard = self._heard[member.role] = self.now

    def forget(self, name: str) -> None:
        self._members.pop(name, None)
        self.on_leaving(name)

    def forget_the_long_silent(self) -> None:
        for name in [name for name in self._members if self._silence(name) > FORGET_SECONDS + self._timeout]:
            self.forget(name)

    def is_gone(self, name: str) -> bool:
        return self._silence(name) > self._timeout

    def present(self, role: Role | None = None) -> int:
        return sum(role in (None, member.role) and not self.is_gone(name) for name, member in self._members.items())

    def absence(self, role: Role) -> float:
        """For how long there has been no such worker."""
        return 0.0 if self.present(role) else self.now - self._heard.get(role, 0.0)

    def _silence(self, name: str) -> float:
        return self.now - self._members[name].heard if name in self._members else math.inf
