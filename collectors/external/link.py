"""The thread behind a `CollectorClient`: all that waits for the network, or loads weights."""

import itertools
import math
import threading
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from collectors.external.outbox import Outbox
from mtsac.core.settings import Config
from mtsac.errors import InputError, suggest
from mtsac.policy.policy import Policy
from mtsac.wire.client import Client
from mtsac.wire.messages import Claim, Rejoin, Turn, Visit


class Assignment(NamedTuple):
    task: int
    policy: Policy | None  # None in a demonstration
    claim: Claim | None = None  # in a scored episode


class Link(threading.Thread):
    config: Config
    outbox: Outbox

    def __init__(self, path: Path, names: Sequence[str] | None, trusted: bool) -> None:
        super().__init__(name="mtsac link", daemon=True)
        self._client, self._names = Client(path, "loop", patience=math.inf, trusted=trusted), names
        self._changed = threading.Condition()
        self._tasks: list[int] = []
        self._turns = itertools.count()
        self._policy: Policy | None = None
        self._scored: Assignment | None = None  # the next episode, if the trainer has asked for one
        self._claims: set[Claim] = set()
        self._trains = self._over = self._leaving = False
        self._running = 0
        self._error: BaseException | None = None

    def assign(self, demonstration: bool) -> Assignment | None:
        """Wait until there is an episode to run. None once the run is over."""

        def can_begin() -> object:
            return self._tasks if demonstration else self._scored or (self._trains and self._policy)

        with self._changed:
            self._changed.wait_for(lambda: self._over or self._leaving or can_begin())
            if self._error:
                raise self._error
            if self._over or self._leaving:
                return None
            self._running += 1
            if self._scored and not demonstration:
                scored, self._scored = self._scored, None
                return scored
            return Assignment(
                self._tasks[next(self._turns) % len(self._tasks)], None if demonstration else self._policy
            )

    def hand_in(self, visit: Visit | None) -> None:
        """Once for each assignment."""
        if visit:
            self.outbox.put(visit)
        with self._changed:
            self._running -= 1

    def leave(self) -> None:
        """Begin no further episode."""
        with self._changed:
            self._leaving = True
            self._changed.notify_all()

    def close(self, seconds: float) -> int:
        """Give what is waiting so long to arrive. Return how many episodes have not."""
        self.leave()
        self.join(seconds if self._tasks else 0)
        self._client.patience = 0
        return len(self.outbox.waiting) if self._tasks else 0

    def run(self) -> None:
        try:
            with closing(self._client):
                while self._client.join() and self._joined() and self._exchange():
                    pass
        except BaseException as error:
            self._error = error
        with self._changed:
            self._over = True
            self._changed.notify_all()

    def _joined(self) -> bool:
        config, connection = self._client.config, self._client.connection
        assert config and connection
        external = [config.task_names[task] for task in sorted(config.external)]
        if unknown := [name for name in self._names or () if name not in external]:
            raise InputError(f"the run has no external task '{unknown[0]}'.{suggest(unknown[0], external)}")
        with self._changed:
            self._claims -= {self._scored and self._scored.claim}
            self.config, self._scored = config, None
            self.outbox = self.outbox if self._tasks else Outbox(connection.trainer_key)
            self._claims = {claim for claim in self._claims if claim.start == self._client.start}
            self._tasks = [config.task_names.index(name) for name in self._names or external]
            self._changed.notify_all()
        return True

    def _exchange(self) -> bool:
        """Return whether to join again."""
        while True:
            with self._changed:
                running, wants_job = self._running, not (self._scored or self._leaving)  # first, so that none slips by
            sent = self.outbox.oldest()
            if self._leaving and not (sent or running):
                return False
            jobs, busy = tuple(claim.job for claim in self._claims), bool(running or len(self.outbox.waiting) > 1)
            visit = replace(sent or Visit(()), tasks=tuple(self._tasks), jobs=jobs, wants_job=wants_job, busy=busy)
            if not isinstance(turn := self._client.ask(visit), Turn):
                return isinstance(turn, Rejoin)
            if sent:
                self.outbox.settle(turn.refusal)
                self._claims -= {sent.claim and replace(sent.claim, digest="")}
            self._follow(turn)

    def _follow(self, turn: Turn) -> None:
        snapshot, policy = self._client.snapshot, self._policy
        if snapshot and turn.has_weights and not (policy and policy.version == snapshot.version):
            policy = Policy(snapshot, self.config.network)  # a new one, since running episodes keep theirs
        with self._changed:
            self._trains = turn.trains
            if turn.job:
                self._claims.add(claim := Claim(self._client.start, turn.job.job, ""))
                self._scored = Assignment(turn.job.task, policy, claim)
            else:
                self._policy = policy
            self._changed.notify_all()
