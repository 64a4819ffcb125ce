"""Decides which episode a user's loop runs next, and when that loop has to wait."""

import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle

from collectors.external.outbox import Outbox, WaitingEpisode
from collectors.external.spool import Spool
from mtsac.acting.policy import Policy
from mtsac.wire.messages import ClientReply, ClientRequest, EvalJobRef, Evaluate

log = logging.getLogger(__name__)

IDLE_SECONDS = 15.0  # a running episode that gets no call for this long is no longer waited for
_LATE_END_SECONDS = 120.0  # after this long without a call, its steps no longer count against the budget
AWAY_SECONDS = 900.0  # training episodes go on for this long without a trainer
_SHORT_BREAK_SECONDS = 1.0  # a shorter break in the link does not count as the trainer being away
_MAX_BACKLOG = 3  # while the trainer is reachable, no training episode begins if this many wait to be sent
_SECONDS_APART_WHILE_AWAY = 0.02  # keeps a fast loop from filling the disk while the trainer is away
_POLL_SECONDS = 0.02
_DISK_RETRY_SECONDS = 1.0


@dataclass(eq=False)
class Assignment:
    """An episode that the loop is to run. Its `LiveEpisode` keeps `steps` and `used_at` up to date."""

    task: int
    policy: Policy | None  # None in a demonstration
    job: Evaluate | None = None  # set in a scored episode
    claim: EvalJobRef | None = None  # names that job for the trainer
    steps: int = 0
    used_at: float = field(default_factory=time.monotonic)  # the time of the loop's latest call

    @property
    def training_steps(self) -> int:
        return self.steps if self.policy and not self.job else 0


class Dispatcher:
    """The state that the user's threads share with the link's thread. The lock of `changed` guards all of it."""

    outbox: Outbox  # exists once `has_joined`

    def __init__(self, seconds_unreachable: Callable[[], float]) -> None:
        self.changed = threading.Condition()
        self.has_joined = False
        self._tasks: tuple[int, ...] = ()
        self.is_leaving = False
        self._seconds_unreachable = seconds_unreachable
        self._next_task: Iterator[int] = iter(())
        self._start_id = ""
        self._reply = ClientReply(trains=False)  # the trainer's latest
        self._policy: Policy | None = None  # for training episodes
        self._next_scored: Assignment | None = None
        # Weak, because an episode that the loop has dropped can never end.
        self._running = weakref.WeakSet[Assignment]()
        self._asking_threads = 0  # the threads that wait for an episode with a policy
        self._used_at = self._assigned_at = self._disk_tried_at = -math.inf
        self._idle_limit = IDLE_SECONDS
        self._is_over = False
        self._error: BaseException | None = None
        self._last_warning: str | None = None

    @property
    def is_asking(self) -> bool:
        """Whether the loop is waiting for an episode with a policy."""
        return self._asking_threads > 0

    def assign(self, demonstration: bool) -> Assignment | None:
        """Wait until an episode may begin, and return it. Return None once the run is over."""
        with self.changed:
            self._asking_threads += not demonstration
            try:
                while not (self._is_over or self.is_leaving):
                    self.retry_saving()
                    if assignment := self._choose(demonstration):
                        assignment.used_at = self._assigned_at = time.monotonic()
                        self._running.add(assignment)
                        self._last_warning = None
                        return assignment
                    self.changed.wait(_POLL_SECONDS)
            finally:
                self._asking_threads -= not demonstration
            if self._error:
                raise self._error
            return None

    def hand_in(self, assignment: Assignment, spool: Spool | None) -> None:
        """Take an episode that has ended. `spool` is None if the episode leaves nothing to send."""
        now = time.monotonic()
        with self.changed:
            self._running.discard(assignment)
            if assignment.policy:
                self._used_at = now
                # If the loop had moved on before it ended this episode, later episodes may be ended as late.
                if assignment.used_at < self._assigned_at or self._asking_threads:
                    self._idle_limit = max(self._idle_limit, 2 * (now - assignment.used_at))
            if self._next_scored and self._next_scored.claim == assignment.claim:
                self._next_scored = None
            if spool:
                self.outbox.put(WaitingEpisode(spool, assignment.training_steps, assignment.claim))
            self.changed.notify_all()

    def has_unsaved_episode(self) -> bool:
        """Return whether an ended episode is only in memory, because the disk has refused it."""
        return self.has_joined and bool(self.outbox.unsaved())

    def retry_saving(self) -> None:
        """Try again to save the episodes that are only in memory, at most once in `_DISK_RETRY_SECONDS`."""
        if not self.has_unsaved_episode() or time.monotonic() - self._disk_tried_at <= _DISK_RETRY_SECONDS:
            return
        self._disk_tried_at = time.monotonic()
        for spool in self.outbox.unsaved():
            if not spool.save() and spool.disk_error and self.trainer_is_away():
                self._warn(
                    f"cannot write to {self.outbox.folder} ({spool.disk_error.strerror}), and the trainer is away. "
                    "An episode is kept in memory. The client waits until there is room, or the trainer is back."
                )

    def trainer_is_away(self) -> bool:
        return self._is_over or self._seconds_unreachable() > _SHORT_BREAK_SECONDS

    def join(self, start_id: str, run_ids: Sequence[str], tasks: Sequence[int]) -> None:
        """Begin to work for a new start of the trainer. The jobs of its earlier start are void."""
        with self.changed:
            if not self.has_joined:
                self.outbox = Outbox(run_ids)
            self._start_id = start_id
            self._next_scored = None
            self.has_joined = True
            self._tasks = tuple(tasks)
            self._next_task = cycle(tasks)
            self.changed.notify_all()

    def make_request(self) -> ClientRequest:
        """Describe what the loop is doing, for the trainer. The link adds the pieces of episodes and weights."""
        with self.changed:
            expected = self._expected_to_end()
            is_in_use = (
                self._asking_threads
                or any(assignment.policy for assignment in expected)
                or self._is_recent(self._used_at)
            )
            if not is_in_use or self.is_leaving:  # give up the next job, so that another client can take it
                self._next_scored = None
            claims = [
                assignment.claim for assignment in (*expected, *self.outbox.scored, self._next_scored) if assignment
            ]
            # An idle episode counts as running until the loop asks for another: the robot may be resetting.
            running = expected if self._asking_threads else self._running
            return ClientRequest(
                tasks=self._tasks,
                jobs=tuple(claim.job for claim in claims if claim and claim.start == self._start_id),
                wants_job=bool(is_in_use) and not (self._next_scored or self.is_leaving),
                busy=bool(running or self.outbox.waiting),
                training_steps=self._steps_under_way(),
            )

    def apply_reply(self, reply: ClientReply) -> None:
        """Take the trainer's latest reply, and drop the next scored episode if its job has closed."""
        with self.changed:
            self._reply = reply
            if self._next_scored and self._next_scored.claim and self._next_scored.claim.job not in reply.open_jobs:
                self._next_scored = None
            self.changed.notify_all()

    def set_policy(self, policy: Policy, job: Evaluate | None) -> None:
        """Take a policy: for the scored episode of `job`, or for training episodes if `job` is None."""
        with self.changed:
            if job:
                self._next_scored = Assignment(job.task, policy, job, EvalJobRef(self._start_id, job.job, ""))
            else:
                self._policy = policy
            self.changed.notify_all()

    def leave(self) -> None:
        """Begin no further episode."""
        with self.changed:
            self.is_leaving = True
            self.changed.notify_all()

    def finish(self, error: BaseException | None) -> None:
        """Note that the link has ended. `assign` then raises `error`, or returns None if there is no error."""
        with self.changed:
            self._is_over = True
            self._error = error
            self.changed.notify_all()

    def _choose(self, demonstration: bool) -> Assignment | None:
        """Return the episode that may begin now, if any. A scored episode goes before a training episode."""
        if not self.has_joined or self.has_unsaved_episode():
            return None
        if demonstration:
            return Assignment(next(self._next_task), None)
        if self._next_scored:
            scored = self._next_scored
            self._next_scored = None
            return scored
        return Assignment(next(self._next_task), self._policy) if self._policy and self._may_train() else None

    def _may_train(self) -> bool:
        """Return whether the budget, the learner and the backlog allow another training episode."""
        if not self._reply.trains or self._steps_under_way() >= self._reply.steps_left:
            return False
        if not self.trainer_is_away():
            return not self._reply.is_behind and len(self.outbox.waiting) < _MAX_BACKLOG
        if self._seconds_unreachable() > AWAY_SECONDS:
            self._warn(f"the trainer has been away for {AWAY_SECONDS / 60:.0f} minutes. The loop waits for it.")
            return False
        return time.monotonic() - self._assigned_at >= _SECONDS_APART_WHILE_AWAY

    def _steps_under_way(self) -> int:
        """Count the training steps that have been played here, and that the trainer has not counted yet."""
        since = time.monotonic() - max(self._idle_limit, _LATE_END_SECONDS)
        running = sum(assignment.training_steps for assignment in self._running if assignment.used_at > since)
        return self.outbox.training_steps + running

    def _expected_to_end(self) -> list[Assignment]:
        """List the running episodes that may still be expected to end."""
        return [assignment for assignment in self._running if self._is_recent(assignment.used_at)]

    def _is_recent(self, moment: float) -> bool:
        return time.monotonic() - moment < self._idle_limit

    def _warn(self, text: str) -> None:
        """Log a reason for waiting, once for each wait."""
        if text != self._last_warning:
            self._last_warning = text
            log.warning(text)
