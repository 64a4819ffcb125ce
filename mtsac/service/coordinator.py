"""Answers workers: applies each request once, and hands out the next work."""

import logging
import math
import secrets
from dataclasses import dataclass

from mtsac.core.snapshot import Snapshot
from mtsac.errors import BadMessage
from mtsac.machine import SIMULATORS, package_versions
from mtsac.service.clocks import ListeningClock
from mtsac.service.collection.schedules import FreeRunning
from mtsac.service.members.faults import Faults
from mtsac.service.selection.ledger import WrongWeights
from mtsac.service.selection.scoring import Scoring
from mtsac.wire import messages as m
from mtsac.wire.server import Server

log = logging.getLogger(__name__)

HOLD_SECONDS = 1.0  # a request waits this long for work before the answer is `Wait`
FORGET_SECONDS = 900.0
_REQUESTS_AT_ONCE = 64  # before the learner gets its turn again


@dataclass
class Member:
    name: str
    role: m.Role
    heard: float
    route: bytes = b""
    sequence: int = 0
    holds: int | None = None
    answer: m.Answer | None = None  # to `sequence`, for when it is asked again
    results: int = 0


class Coordinator:
    def __init__(self, server: Server, schedule: FreeRunning, scoring: Scoring) -> None:
        self.clock = ListeningClock()
        self.members: dict[str, Member] = {}
        self.bad_messages = 0
        self._server, self._schedule, self._scoring = server, schedule, scoring
        self._config, self._algorithm = schedule.training.config, schedule.training.algorithm
        self.faults = Faults(self._config.task_names)
        self._start = secrets.token_hex(8)
        self._packages = package_versions()
        self._dismissed: set[m.Role] = set()
        self._held: dict[str, Member] = {}  # oldest first

    def serve(self, seconds: float) -> None:
        """Handle the requests that are in, or that come within `seconds`."""
        self.clock.tick()
        for index in range(_REQUESTS_AT_ONCE):
            if not self._server.wait(0 if index else seconds):
                break
            try:
                self._handle(*self._server.receive())
            except BadMessage as error:
                self.bad_messages += 1
                if self.bad_messages.bit_count() == 1:  # ever more rarely
                    log.warning(f"dropped a bad message ({self.bad_messages} so far): {error}")
        self._answer_held()

    def dismiss(self, role: m.Role) -> None:
        self._dismissed.add(role)

    def forget(self, name: str) -> None:
        self.members.pop(name, None)
        self._held.pop(name, None)
        self._scoring.ledger.release(name)

    def forget_the_long_silent(self) -> None:
        for name in [
            name for name in self.members if self.silence(name) > FORGET_SECONDS + self._config.workers.timeout_seconds
        ]:
            self.forget(name)

    def silence(self, name: str) -> float:
        return self.clock.now - self.members[name].heard if name in self.members else math.inf

    def is_gone(self, name: str) -> bool:
        return self.silence(name) > self._config.workers.timeout_seconds

    def present(self, role: m.Role) -> int:
        return sum(member.role == role and not self.is_gone(name) for name, member in self.members.items())

    def _handle(self, route: bytes, request: m.Request) -> None:
        body, member = request.body, self.members.get(request.worker)
        if isinstance(body, m.Hello):
            self._server.send(route, m.Answer(request.sequence, self._greet(request.worker, body)))
        elif member is None or request.start != self._start:
            if not isinstance(body, m.Alive):
                self._server.send(
                    route, m.Answer(request.sequence, m.Stop() if "evaluate" in self._dismissed else m.Rejoin())
                )
        else:
            member.heard = self.clock.now
            if isinstance(body, m.Alive):
                self._scoring.ledger.renew(member.name, member.heard)
            elif request.sequence > member.sequence:
                member.route, member.sequence, member.holds, member.answer = (
                    route,
                    request.sequence,
                    request.holds,
                    None,
                )
                self._held[member.name] = member
                self._apply(member, body)
            elif request.sequence == member.sequence:
                member.route = route
                if member.answer:
                    self._server.send(route, member.answer)

    def _greet(self, name: str, hello: m.Hello) -> m.Work:
        if hello.role not in ("evaluate", self._algorithm.role):
            return m.Refused(
                reason=f"this run trains {self._config.algorithm}. Start collectors.{self._algorithm.role} instead."
            )
        if any(task.gym is None for task in self._config.tasks):
            for package in SIMULATORS:
                if (theirs := hello.simulators.get(package)) != (ours := self._packages[package]):
                    return m.Refused(
                        reason=f"it has {package} {theirs}, and the trainer {ours}. Install the same version."
                    )
        if hello.role in self._dismissed:
            return m.Stop()
        self.forget(name)
        self.members[name] = Member(name, hello.role, self.clock.now)
        return m.Welcome(start=self._start, config=self._config)

    def _apply(self, member: Member, body: m.Ask) -> None:
        if isinstance(body, m.Poll):
            return
        if isinstance(body, m.Score) and member.role == "evaluate":
            try:
                self._scoring.record(body)
            except WrongWeights as error:
                self._send(member, m.Refused(reason=f"{error}. Its network must not change while it acts."))
                self.forget(member.name)
                raise
            self._note(member, [outcome.task for outcome in body.outcomes], ())
        elif isinstance(body, m.Failed) and member.role == "evaluate":
            self._note(member, [], (body.fault,))
        elif isinstance(body, self._algorithm.experience) and member.role == self._algorithm.role:
            if not all(math.isfinite(outcome.total_reward) for outcome in body.outcomes):
                raise BadMessage("an episode's return is not finite")
            self._note(member, [part.task for part in body.spans] + [part.task for part in body.outcomes], body.faults)
            if member.role not in self._dismissed:
                self._schedule.deliver(body)
        else:
            raise BadMessage(f"{type(body).__name__} is not for a worker of role '{member.role}'")

    def _note(self, member: Member, worked: list[int], faults: tuple[m.Fault, ...]) -> None:
        if max([*worked, *(fault.task for fault in faults)], default=0) >= len(self._config.tasks):
            raise BadMessage("it names an unknown task")
        member.results += 1
        for task in worked:
            self.faults.clear(member.role, task)
        for fault in faults:
            self.faults.add(member.role, fault, self.clock.now)

    def _answer_held(self) -> None:
        now, ledger = self.clock.now, self._scoring.ledger
        collect = self._schedule.has_work()
        for member in list(self._held.values()):
            if member.role in self._dismissed:
                self._send(member, m.Stop())
                self.forget(member.name)
            elif member.role == "evaluate" and ledger.open and (job := ledger.lease(member.name, now)):
                self._send(member, job, ledger.open.snapshot)
            elif member.role != "evaluate" and collect and (work := self._schedule.assign(member.name, self.is_gone)):
                self._send(member, *work)
            elif now - member.heard > HOLD_SECONDS:
                self._send(member, m.Wait())

    def _send(self, member: Member, work: m.Work, snapshot: Snapshot | None = None) -> None:
        needed = snapshot if snapshot and snapshot.version != member.holds else None
        member.answer = m.Answer(member.sequence, work, needed)
        self._server.send(member.route, member.answer)
        del self._held[member.name]
