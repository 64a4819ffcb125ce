"""When collectors get work, and when its results reach the learner."""

from collections.abc import Callable

from mtsac.core.experience import Experience
from mtsac.core.snapshot import Snapshot
from mtsac.errors import BadMessage
from mtsac.service.collection.training import Training
from mtsac.wire.messages import Act

Assignment = tuple[Act, Snapshot]

# Encrypting weights is most of what a crowd of collectors costs. Past this rate, they keep a version for longer.
WEIGHT_BYTES_PER_SECOND = 10e6


class FreeRunning:
    def __init__(self, training: Training) -> None:
        self.training = training
        self.round: list[Act] = []  # work that a resumed run has to hand out again
        self._version, self._since = -1, 0.0
        self._holders: set[str] = set()

    def has_work(self) -> bool:
        training = self.training
        # A learner with nothing to learn from cannot pay its debt.
        starved = not training.learner.can_learn(training.pacing.debt) and not training.pacing.collected_all
        return training.pacing.wants_data or starved

    def assign(self, worker: str, gone: Callable[[str], bool]) -> Assignment | None:
        training, off_policy = self.training, self.training.config.off_policy
        paid_for = self._since + len(self._holders) * training.latest.size / WEIGHT_BYTES_PER_SECOND
        snapshot = training.latest if off_policy and training.seconds() < paid_for else training.recent()
        if snapshot.version != self._version:
            self._version, self._since, self._holders = snapshot.version, training.seconds(), set()
        self._holders.add(worker)
        return training.new_work(ahead=off_policy), snapshot

    def deliver(self, experience: Experience) -> None:
        if self.training.admits(experience):
            self.training.absorb(experience)
        else:
            self.training.monitor.dropped_steps += experience.steps


class LockStep(FreeRunning):
    """Rounds of one chunk for each collector, all on one version, absorbed in order, then every update owed."""

    def __init__(self, training: Training, seats: int) -> None:
        super().__init__(training)
        # A worker keeps its seat, since a gradient worker's episodes run on from one round to the next.
        self._seats: list[str | None] = [None] * seats
        self._snapshot: Snapshot | None = None
        self._results: dict[int, Experience] = {}

    def has_work(self) -> bool:
        pacing = self.training.pacing
        return not pacing.collected_all and not self.training.learner.can_learn(pacing.debt)

    def assign(self, worker: str, gone: Callable[[str], bool]) -> Assignment | None:
        if worker not in self._seats:
            free = [seat for seat, holder in enumerate(self._seats) if holder is None or gone(holder)]
            if not free:
                return None
            self._seats[free[0]] = worker
        if len(self.round) != len(self._seats):
            left, seats = self.training.room, len(self._seats)
            self.round = [self.training.new_work(False, (left + seat) // seats) for seat in range(seats)]
        self._snapshot = self._snapshot or self.training.publish()
        work = self.round[self._seats.index(worker)]
        return None if work.ticket in self._results else (work, self._snapshot)

    def deliver(self, experience: Experience) -> None:
        tickets = [work.ticket for work in self.round]
        if experience.ticket in tickets:
            self._results.setdefault(experience.ticket, experience)
        if tickets and len(self._results) == len(tickets):
            results, self.round, self._results, self._snapshot = self._results, [], {}, None
            bad = None
            for ticket in tickets:
                try:
                    super().deliver(results[ticket])
                except BadMessage as error:
                    bad = error
            if bad:
                raise bad
