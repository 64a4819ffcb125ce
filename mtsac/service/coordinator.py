"""Answers workers: applies each request once, and hands out the next work."""

import logging
import math
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import msgspec

from mtsac.errors import BadMessage, RunError
from mtsac.extensions import plugins
from mtsac.records.experience import Experience, Fault, Gradients, Role, Transitions
from mtsac.records.origin import Origin
from mtsac.records.snapshot import Snapshot
from mtsac.service.external_clients import ExternalClients
from mtsac.service.ledger import WrongWeights
from mtsac.service.scoring import Scoring
from mtsac.service.training import Training
from mtsac.settings import keys, privacy
from mtsac.settings.schema import Config
from mtsac.store.logs import Row
from mtsac.wire import messages as m
from mtsac.wire.messages import Act
from mtsac.workers.roster import JoinedWorker, Roster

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


HOLD_SECONDS = 1.0  # a request waits this long for work before the answer is `Wait`
_REQUESTS_AT_ONCE = 64  # before the learner gets its turn again


class Coordinator:
    def __init__(
        self,
        transport: m.Transport,
        roster: Roster,
        scoring: Scoring,
        config: Config,
        origin: Origin,
        loops: ExternalClients | None = None,
        run_ids: tuple[str, ...] = (),
    ) -> None:
        self._run_ids = run_ids
        self.loops, self._external = loops, config.external
        self.schedule: FreeRunning | None = None  # of collection, while there is any
        self.collector_role, self._experience = config.collector_role, Transitions if config.off_policy else Gradients
        self._transport, self._roster, self._scoring = transport, roster, scoring
        self._config, self._origin = keys.amended(config, {"log.sinks": {}}), origin  # workers need none
        self._faults, self._bad_messages = Faults(config.task_names), 0
        self._start = secrets.token_hex(8)
        self._dismissed: set[Role] = set()
        self._held: dict[str, JoinedWorker] = {}  # oldest first
        roster.on_leaving = self._release

    def serve(self, seconds: float) -> None:
        """Handle the requests that are in, or that come within `seconds`."""
        self._roster.tick()
        for index in range(_REQUESTS_AT_ONCE):
            if not self._transport.wait(0 if index else seconds):
                break
            try:
                self._handle(*self._transport.receive())
            except BadMessage as error:
                self._bad_messages += 1
                if self._bad_messages.bit_count() == 1:  # ever more rarely
                    log.warning(f"dropped a bad message ({self._bad_messages} so far): {error}")
        self._answer_held()

    def dismiss(self, role: Role) -> None:
        self._dismissed.add(role)

    def metrics(self) -> Row:
        return {
            "collectors": self._roster.present(self.collector_role),
            "evaluators": self._roster.present("evaluate"),
            **({"loops": self._roster.present("loop")} if self.loops else {}),
            "bad_messages": self._bad_messages,
            "task_faults": self._faults.total,
        }

    def _release(self, name: str) -> None:
        self._held.pop(name, None)
        self._scoring.ledger.release(name)
        if self.loops:
            self.loops.forget(name)

    def _handle(self, route: bytes, request: m.Request) -> None:
        body, member = request.body, self._roster.get(request.worker)
        if isinstance(body, m.Hello):
            self._transport.send(route, m.Answer(request.sequence, self._greet(request.worker, body)))
            return
        if member is None or request.start != self._start:
            if not isinstance(body, m.Alive):
                work = m.Stop() if "evaluate" in self._dismissed else m.Rejoin()
                self._transport.send(route, m.Answer(request.sequence, work))
            return
        self._roster.hear(member)
        if isinstance(body, m.Alive):
            self._scoring.ledger.renew(member.name, member.heard)
        elif request.sequence > member.sequence:
            member.route, member.sequence, member.holds = route, request.sequence, request.holds
            member.answer = None
            self._held[member.name] = member
            try:
                self._apply(member, body)
            except WrongWeights as error:
                self._send(member, m.Refused(f"{error}. Its network must not change while it acts."))
                self._roster.forget(member.name)
                raise
        elif request.sequence == member.sequence:
            member.route = route
            if member.answer:
                self._transport.send(route, member.answer)

    def _greet(self, name: str, hello: m.Hello) -> m.Work:
        config, origin = self._config, self._origin
        if hello.role == "loop" and not self.loops:
            return m.Refused("this run has no external tasks.")
        if hello.role != "loop" and not config.simulated:
            return m.Refused("all of this run's tasks are external, so it takes only CollectorClients.")
        if hello.role not in ("loop", "evaluate", self.collector_role):
            return m.Refused(f"this run trains {config.algorithm}. Start collectors.{self.collector_role} instead.")
        if hello.role == "loop":  # it needs no task's packages or settings, and only the code that acts
            modules = plugins.acting_modules(config)
            origin = Origin({"mtsac": origin.packages["mtsac"]}, {module: origin.code[module] for module in modules})
            config = msgspec.structs.replace(privacy.shareable(config), network=config.network)
        elif hello.role in self._dismissed:
            return m.Stop()
        if hello.origin is None:
            return m.Identify(origin)
        if differences := origin.differences(hello.origin, "on the trainer", "on the worker"):
            log.warning(f"refused worker {name}: {differences[0]}")
            return m.Refused(f"{'; '.join(differences)}. Give both the same.")
        self._roster.admit(name, hello.role)
        return m.Welcome(self._start, config, self._run_ids)

    def _apply(self, member: JoinedWorker, body: m.Ask) -> None:
        if member.role == "loop" and self.loops:
            self.loops.take(member, body if isinstance(body, m.ClientRequest) else m.ClientRequest(()), self._start)
        if isinstance(body, m.ClientRequest if member.role == "loop" else m.Poll):
            return
        if isinstance(body, m.Score) and member.role == "evaluate":
            self._note(member, {one.task for one in body.outcomes if one.steps or not body.faults}, body.faults)
            self._scoring.record(body)
        elif isinstance(body, m.Failed) and member.role == "evaluate":
            self._note(member, set(), (body.fault,))
        elif isinstance(body, self._experience) and member.role == self.collector_role:
            if not all(math.isfinite(outcome.total_reward) for outcome in body.outcomes):
                raise BadMessage("an episode's return is not finite")
            self._note(
                member, {span.task for span in body.step_counts} | {one.task for one in body.outcomes}, body.faults
            )
            if self.schedule and member.role not in self._dismissed:
                self.schedule.deliver(body)
        else:
            raise BadMessage(f"{type(body).__name__} is not for a worker of role '{member.role}'")

    def _note(self, member: JoinedWorker, worked: set[int], faults: tuple[Fault, ...]) -> None:
        if max([*worked, *(fault.task for fault in faults)], default=0) >= len(self._config.tasks):
            raise BadMessage("it names an unknown task")
        if worked & self._external:
            raise BadMessage("it names an external task")
        member.results += 1
        self._faults.note(member.role, worked, faults)

    def _answer_held(self) -> None:
        now, ledger = self._roster.now, self._scoring.ledger
        schedule = self.schedule if self.schedule and self.schedule.has_work() else None
        for member in list(self._held.values()):
            if member.role == "loop" and self.loops:
                self._send(member, turn := self.loops.answer(member, now, run_is_over="evaluate" in self._dismissed))
                if isinstance(turn, m.Stop):
                    self._roster.forget(member.name)
            elif member.role in self._dismissed:
                self._send(member, m.Stop())
                self._roster.forget(member.name)
            elif member.role == "evaluate" and ledger.open and (job := ledger.lease(member.name, now)):
                self._send(member, job, ledger.open.snapshot)
            elif (
                member.role != "evaluate" and schedule and (work := schedule.assign(member.name, self._roster.is_gone))
            ):
                self._send(member, *work)
            elif now - member.heard > HOLD_SECONDS:
                self._send(member, m.Wait())

    def _send(self, member: JoinedWorker, work: m.Work, snapshot: Snapshot | None = None) -> None:
        needed = snapshot if snapshot and snapshot.version != member.holds else None
        member.answer = m.Answer(member.sequence, work, needed)
        self._transport.send(member.route, member.answer)
        del self._held[member.name]
