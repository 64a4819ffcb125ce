"""Decides which episode a user's loop runs next, and when the loop has to wait."""

import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle

from collectors.external.outbox import Outbox, Waiting
from collectors.external.spool import Spool
from mtsac.acting.policy import Policy
from mtsac.wire.messages import ClientReply, ClientRequest, EvalJobRef, Evaluate

log = logging.getLogger(__name__)

IDLE_SECONDS = 15.0  # without a call, after which an episode that has not ended is not waited for
_LATE_END_SECONDS = 120.0  # after which such an episode's steps no longer count against the budget
AWAY_SECONDS = 900.0  # for which training episodes go on without a trainer
_BLIP_SECONDS = 1.0  # a shorter break in the link does not count as the trainer being away
_BACKLOG = 3  # ended episodes that may wait while the trainer is there
_SECONDS_APART_WHILE_AWAY = 0.02
_LOOK_SECONDS, _DISK_RETRY_SECONDS = 0.02, 1.0


@dataclass(eq=False)
class Assignment:
    """An episode to run. The episode keeps `steps` and `used_at` up to date."""

    task: int
    policy: Policy | None  # None in a demonstration
    job: Evaluate | None = None  # in a scored episode
    claim: EvalJobRef | None = None
    steps: int = 0
    used_at: float = field(default_factory=time.monotonic)

    @property
    def training_steps(self) -> int:
        return self.steps if self.policy and not self.job else 0


class Dispatcher:
    """The state that the loop's threads and the link's thread share. `changed` guards all of it."""

    outbox: Outbox  # once the run is joined

    def __init__(self, seconds_unreachable: Callable[[], float]) -> None:
        self.changed = threading.Condition()
        self.tasks: tuple[int, ...] = ()
        self.is_leaving = False
        self._seconds_unreachable = seconds_unreachable
        self._next_task: Iterator[int] = iter(())
        self._start, self._turn = "", ClientReply(trains=False)
        self._policy: Policy | None = None
        self._next_scored: Assignment | None = None
        self._running = weakref.WeakSet[Assignment]()  # an episode that the loop has let go of can never end
        self._asking = 0  # threads that wait for an episode with a policy
        self._used_at = self._assigned_at = self._disk_tried_at = -math.inf
        self._idle_limit = IDLE_SECONDS
        self._is_over = False
        self._error: BaseException | None = None
        self._warned: str | None = None

    @property
    def is_asking(self) -> bool:
        return self._asking > 0

    def assign(self, demonstration: bool) -> Assignment | None:
        """Wait until an episode may begin, and return it. Return None once the run is over."""
        with self.changed:
            self._asking += not demonstration
            try:
                while not (self._is_over or self.is_leaving):
                    if assignment := self._choose(demonstration):
                        assignment.used_at = self._assigned_at = time.monotonic()
                        self._running.add(assignment)
                        self._warned = None
                        return assignment
                    self.changed.wait(_LOOK_SECONDS)
            finally:
                self._asking -= not demonstration
            if self._error:
                raise self._error
            return None

    def hand_in(self, assignment: Assignment, spool: Spool | None) -> None:
        """Take an episode that has ended, or None for one that leaves nothing to send."""
        now = time.monotonic()
        with self.changed:
            self._running.discard(assignment)
            if assignment.policy:
                self._used_at = now
                if assignment.used_at < self._assigned_at or self._asking:  # a late end: later ones may be as late
                    self._idle_limit = max(self._idle_limit, 2 * (now - assignment.used_at))
            if self._next_scored and self._next_scored.claim == assignment.claim:
                self._next_scored = None
            if spool:
                self.outbox.put(Waiting(spool, assignment.training_steps, assignment.claim))
            self.changed.notify_all()

    def holds_unsaved(self) -> bool:
        """Return whether an ended episode is only in memory. Now and then, offer it to the disk again."""
        if self.tasks and self.outbox.unsaved() and time.monotonic() - self._disk_tried_at > _DISK_RETRY_SECONDS:
            self._disk_tried_at = time.monotonic()
            for spool in self.outbox.unsaved():
                if not spool.save() and spool.disk_error and self.trainer_is_away():
                    self._warn(
                        f"cannot write to {self.outbox.folder} ({spool.disk_error.strerror}), and the trainer is away. "
                        "An episode is kept in memory. The client waits until there is room, or the trainer is back."
                    )
        return bool(self.tasks and self.outbox.unsaved())

    def trainer_is_away(self) -> bool:
        return self._is_over or self._seconds_unreachable() > _BLIP_SECONDS

    def join(self, start: str, run_ids: Sequence[str], tasks: Sequence[int]) -> None:
        """Follow a new start of the trainer. The jobs of its earlier start are gone."""
        with self.changed:
            if not self.tasks:
                self.outbox = Outbox(run_ids)
            self._start, self._next_scored = start, None
            self.tasks, self._next_task = tuple(tasks), cycle(tasks)
            self.changed.notify_all()

    def describe(self) -> ClientRequest:
        """Say what the loop is doing, for the trainer."""
        with self.changed:
            awaited = self._awaited()
            is_in_use = self._asking or any(one.policy for one in awaited) or self._is_recent(self._used_at)
            if not is_in_use or self.is_leaving:  # another loop may have the job
                self._next_scored = None
            claims = [one.claim for one in (*awaited, *self.outbox.scored, self._next_scored) if one]
            # A loop that has not come back for more may only be resetting its robot.
            running = awaited if self._asking else self._running
            return ClientRequest(
                tasks=self.tasks,
                jobs=tuple(claim.job for claim in claims if claim and claim.start == self._start),
                wants_job=bool(is_in_use) and not (self._next_scored or self.is_leaving),
                busy=bool(running or self.outbox.waiting),
                training_steps=self._steps_under_way(),
            )

    def follow(self, turn: ClientReply) -> None:
        with self.changed:
            self._turn = turn
            if self._next_scored and self._next_scored.claim and self._next_scored.claim.job not in turn.open_jobs:
                self._next_scored = None
            self.changed.notify_all()

    def use(self, policy: Policy, job: Evaluate | None) -> None:
        """Take new weights: for the episode of a job, or else for training episodes."""
        with self.changed:
            if job:
                self._next_scored = Assignment(job.task, policy, job, EvalJobRef(self._start, job.job, ""))
            else:
                self._policy = policy
            self.changed.notify_all()

    def leave(self) -> None:
        """Begin no further episode."""
        with self.changed:
            self.is_leaving = True
            self.changed.notify_all()

    def finish(self, error: BaseException | None) -> None:
        with self.changed:
            self._is_over, self._error = True, error
            self.changed.notify_all()

    def _choose(self, demonstration: bool) -> Assignment | None:
        if not self.tasks or self.holds_unsaved():
            return None
        if demonstration:
            return Assignment(next(self._next_task), None)
        if self._next_scored:
            scored, self._next_scored = self._next_scored, None
            return scored
        return Assignment(next(self._next_task), self._policy) if self._policy and self._may_train() else None

    def _may_train(self) -> bool:
        if not self._turn.trains or self._steps_under_way() >= self._turn.steps_left:
            return False
        if not self.trainer_is_away():
            return not self._turn.is_behind and len(self.outbox.waiting) < _BACKLOG
        if self._seconds_unreachable() > AWAY_SECONDS:
            self._warn(f"the trainer has been away for {AWAY_SECONDS / 60:.0f} minutes. The loop waits for it.")
            return False
        return time.monotonic() - self._assigned_at >= _SECONDS_APART_WHILE_AWAY

    def _steps_under_way(self) -> int:
        """Count the training steps that the trainer's count does not have yet."""
        since = time.monotonic() - max(self._idle_limit, _LATE_END_SECONDS)
        return self.outbox.training_steps + sum(one.training_steps for one in self._running if one.used_at > since)

    def _awaited(self) -> list[Assignment]:
        """List the running episodes that may still be expected to end."""
        return [one for one in self._running if self._is_recent(one.used_at)]

    def _is_recent(self, moment: float) -> bool:
        return time.monotonic() - moment < self._idle_limit

    def _warn(self, text: str) -> None:
        """Log a reason for waiting, once for each wait."""
        if text != self._warned:
            self._warned = text
            log.warning(text)
