"""Answers the workers: applies the result in each request once, and hands out the next work.

`Coordinator` handles the requests. A schedule, `FreeRunning` or `LockStep`, decides what the collectors do next.
"""

import logging
import math
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import msgspec

from mtsac.errors import BadMessage, RunError
from mtsac.extensions import plugins
from mtsac.machine import usable_cpus
from mtsac.processes import StopRequest
from mtsac.records import identity
from mtsac.records.experience import Experience, Fault, Gradients, Role, Transitions
from mtsac.records.origin import Origin
from mtsac.records.snapshot import Snapshot
from mtsac.service.external_clients import ExternalClients
from mtsac.service.ledger import WrongWeights
from mtsac.service.run import Run
from mtsac.service.scoring import Scoring
from mtsac.service.training import Training
from mtsac.settings import keys, privacy
from mtsac.store.logs import Row
from mtsac.wire import messages as m
from mtsac.workers import listening
from mtsac.workers.clocks import Now
from mtsac.workers.pool import WorkerPool
from mtsac.workers.roster import JoinedWorker, Roster

log = logging.getLogger(__name__)

MAX_FAULTS_IN_A_ROW = 8  # of one task, after which the run ends
HOLD_SECONDS = 1.0  # a request waits this long for work before it is answered with `Wait`
# Encrypting weights is the main cost of serving many collectors. Above this rate, they keep a version for longer.
WEIGHT_BYTES_PER_SECOND = 10e6
_REQUESTS_AT_ONCE = 64  # the most that are handled between two rounds of updates
_IDLE_SECONDS = 0.05  # how long an idle trainer waits for a request
# A busy learner lets requests gather for this long. Handling several in a row is cheaper, as the CPU's caches are warm.
_GATHER_SECONDS = 0.05
_LAST_EPISODE_SECONDS = 120.0  # how long a finished run waits for a client's running episode

WorkAndWeights = tuple[m.Act, Snapshot]


class FreeRunning:
    """The schedule in which a collector gets new work as soon as it asks, unless the learner is too far behind."""

    def __init__(self, training: Training) -> None:
        self.training = training
        self.round: list[m.Act] = []  # the work that a resumed run has to hand out again
        self._sent_version = -1
        self._first_sent_at = 0.0
        self._recipients: set[str] = set()  # the collectors that have been given `_sent_version`

    def has_work(self) -> bool:
        """Return whether the run needs more experience now."""
        pacing = self.training.pacing
        # A learner with nothing to learn from needs data, however many updates it owes.
        return pacing.wants_data or not (self.training.can_learn or pacing.collected_all)

    def assign(self, worker: str, is_gone: Callable[[str], bool]) -> WorkAndWeights | None:
        """Return a collector's next work and the weights to do it with, or None if the collector has to wait."""
        training = self.training
        off_policy = training.config.off_policy
        sending_seconds = len(self._recipients) * training.latest.size / WEIGHT_BYTES_PER_SECOND
        keeps_version = off_policy and training.seconds() < self._first_sent_at + sending_seconds
        snapshot = training.latest if keeps_version else training.publish_if_due()
        if snapshot.version != self._sent_version:
            self._sent_version = snapshot.version
            self._first_sent_at = training.seconds()
            self._recipients = set()
        self._recipients.add(worker)
        return training.new_work(ahead=off_policy), snapshot

    def deliver(self, experience: Experience) -> None:
        """Pass a collector's chunk to the learner, or drop it if it no longer fits the step budget."""
        if self.training.fits_budget(experience):
            self.training.absorb(experience)
        else:
            self.training.monitor.dropped_steps += experience.steps


class LockStep(FreeRunning):
    """The schedule in which timing cannot change the result.

    In each round, every collector collects one chunk with the same weights. The chunks are absorbed in a fixed order.
    The learner then makes every update that it owes, and only then does the next round begin.
    """

    def __init__(self, training: Training, round_size: int) -> None:
        super().__init__(training)
        # A worker keeps its slot in the round, because a gradient worker's episodes run on into the next round.
        self._slots: list[str | None] = [None] * round_size
        self._snapshot: Snapshot | None = None
        self._results: dict[int, Experience] = {}  # by ticket

    def has_work(self) -> bool:
        return not (self.training.pacing.collected_all or self.training.can_learn)

    def assign(self, worker: str, is_gone: Callable[[str], bool]) -> WorkAndWeights | None:
        if worker not in self._slots:
            free = [slot for slot, holder in enumerate(self._slots) if holder is None or is_gone(holder)]
            if not free:
                return None
            self._slots[free[0]] = worker
        if len(self.round) != (size := len(self._slots)):
            steps = self.training.steps_left_in_phase
            self.round = [self.training.new_work(False, most_steps=(steps + slot) // size) for slot in range(size)]
        self._snapshot = self._snapshot or self.training.publish()
        work = self.round[self._slots.index(worker)]
        return None if work.ticket in self._results else (work, self._snapshot)

    def deliver(self, experience: Experience) -> None:
        """Hold a chunk until the round is complete, and then pass the round's chunks to the learner in order."""
        tickets = [work.ticket for work in self.round]
        if experience.ticket in tickets:
            self._results.setdefault(experience.ticket, experience)
        if not tickets or len(self._results) < len(tickets):
            return
        chunks = [self._results[ticket] for ticket in tickets]
        self.round = []
        self._results = {}
        self._snapshot = None
        refusal = None
        for chunk in chunks:
            try:
                super().deliver(chunk)
            except BadMessage as error:  # the other chunks still count
                refusal = error
        if refusal:
            raise refusal


class Faults:
    """Counts the exceptions that tasks raise in workers, and ends the run if a task keeps failing."""

    def __init__(self, task_names: tuple[str, ...]) -> None:
        self.total = 0
        self._task_names = task_names
        self._in_a_row: Counter[tuple[str, int]] = Counter()  # by role and task
        self._logged: set[tuple[str, int]] = set()

    def note(self, role: str, worked: Collection[int], faults: Sequence[Fault]) -> None:
        """Count one message's faults. `worked` lists the tasks that ran well in it, whose counts start again."""
        for fault in faults:
            key = role, fault.task
            name = self._task_names[fault.task]
            self.total += 1
            if fault.task not in worked:
                self._in_a_row[key] += 1
            if self._in_a_row[key] >= MAX_FAULTS_IN_A_ROW:
                raise RunError(
                    f"task '{name}' failed {MAX_FAULTS_IN_A_ROW} times in a row. The last time:\n{fault.traceback}"
                )
            if key not in self._logged:
                self._logged.add(key)
                cost = "is void unless a second try works" if role == "evaluate" else "is dropped"
                log.warning(
                    f"task '{name}' failed, and that episode {cost}. Later faults are only counted.\n{fault.traceback}"
                )
        for task in worked:
            del self._in_a_row[role, task]


class Coordinator:
    """The trainer's side of the exchange with collectors, evaluators and clients.

    A worker sends one request at a time, and sends it again until it is answered. Each request has a sequence number,
    so a repeated request gets the earlier answer and is not applied twice.
    """

    def __init__(self, run: Run, pool: WorkerPool, scoring: Scoring, now: Now) -> None:
        config = run.config
        self.pool = pool
        # Inline workers cannot be late, however long a breakpoint holds them. So their roster's clock stands still.
        self.roster = Roster(config.workers.timeout_seconds, (lambda: 0.0) if pool.is_inline else now)
        self.roster.on_leaving = self._release
        self.clients = ExternalClients(run, scoring) if config.external and not config.train.is_offline else None
        self.schedule: FreeRunning | None = None  # None until training begins

        self._config = keys.amended(config, {"log.sinks": {}})  # workers are sent this config, and need no sinks
        self._collector_role = config.collector_role
        self._experience_type = Transitions if config.off_policy else Gradients
        self._external_tasks = config.external
        self._folder = run.folder
        self._origin = run.tasks.origin
        self._run_ids = identity.ids_served_by(run.folder.path)
        self._start_id = secrets.token_hex(8)  # tells this start of the trainer from earlier starts
        self._transport = pool.transport
        self._scoring = scoring
        self._now = now
        self._served_at = now()
        self._faults = Faults(config.task_names)
        self._bad_messages = 0
        self._has_added_evaluators = False
        self._dismissed: set[Role] = set()
        self._unanswered: dict[str, JoinedWorker] = {}  # by name, oldest request first

    def serve_between_updates(self, learner_is_busy: bool) -> None:
        """Answer the workers. Wait a moment for a request only if the learner has nothing to do."""
        if not learner_is_busy:
            self._serve(_IDLE_SECONDS)
        elif not self.pool.is_inline and self._now() - self._served_at >= _GATHER_SECONDS:
            self._serve(0)

    def check_workers(self) -> None:
        """Replace the worker processes that have died or hung, and forget the workers that are long gone."""
        if self.pool.supervisor:
            self.pool.supervisor.check(self.roster)
        self.roster.forget_long_silent()

    def add_evaluators(self) -> None:
        """Start further evaluators for the collectors' cores. Only the first call does so."""
        settings = self._config.workers
        if settings.evaluators and not self._has_added_evaluators:
            cores = usable_cpus() - settings.evaluators if settings.launcher == "local" else settings.collectors
            self.pool.start("evaluate", min(settings.collectors, cores))
        self._has_added_evaluators = True

    def dismiss(self, role: Role) -> None:
        """End the run's own processes of a role. Other workers of that role are told to stop when they next ask."""
        self._dismissed.add(role)
        if self.pool.supervisor:
            self.pool.supervisor.remove(role, self.roster)

    def dismiss_everyone(self, stop: StopRequest) -> None:
        """Give clients the time to end their episodes, and outside workers a moment to ask and be told to stop."""
        self.dismiss("evaluate")
        roster = self.roster
        began = roster.now
        while self.clients and roster.count_present("loop") and not stop.number:
            if roster.now > max(began, self.clients.last_piece_at) + _LAST_EPISODE_SECONDS:
                break
            self._serve(_IDLE_SECONDS)
            self.clients.publish_episodes()
        if not self.pool.is_inline:
            listening.mark_finished(self._folder)
        while roster.count_present() and roster.now < began + 3 * HOLD_SECONDS:
            self._serve(_IDLE_SECONDS)

    def metrics(self) -> Row:
        return {
            "collectors": self.roster.count_present(self._collector_role),
            "evaluators": self.roster.count_present("evaluate"),
            **({"loops": self.roster.count_present("loop")} if self.clients else {}),
            "bad_messages": self._bad_messages,
            "task_faults": self._faults.total,
            "replaced_workers": self.pool.supervisor.replaced if self.pool.supervisor else 0,
        }

    @property
    def _run_is_over(self) -> bool:
        return "evaluate" in self._dismissed  # evaluators are the last to go

    def _serve(self, seconds: float) -> None:
        """Handle the requests that have arrived, or that arrive within `seconds`."""
        self.roster.tick()
        for handled in range(_REQUESTS_AT_ONCE):
            if not self._transport.wait(0 if handled else seconds):
                break
            try:
                self._handle(*self._transport.receive())
            except BadMessage as error:
                self._bad_messages += 1
                if self._bad_messages.bit_count() == 1:  # the 1st, 2nd, 4th, 8th and so on
                    log.warning(f"dropped a bad message ({self._bad_messages} so far): {error}")
        self._hand_out_work()
        self._served_at = self._now()

    def _release(self, name: str) -> None:
        """Free the request and the evaluation jobs of a worker that has left."""
        self._unanswered.pop(name, None)
        self._scoring.ledger.release(name)
        if self.clients:
            self.clients.forget(name)

    def _handle(self, route: bytes, request: m.Request) -> None:
        body = request.body
        worker = self.roster.get(request.worker)
        if isinstance(body, m.Hello):
            self._transport.send(route, m.Answer(request.sequence, self._greet(request.worker, body)))
            return
        if worker is None or request.start != self._start_id:  # the worker was forgotten, or joined an earlier start
            if not isinstance(body, m.Alive):
                self._transport.send(route, m.Answer(request.sequence, m.Stop() if self._run_is_over else m.Rejoin()))
            return
        self.roster.hear(worker)
        if isinstance(body, m.Alive):
            self._scoring.ledger.renew(worker.name, worker.heard_at)
        elif request.sequence > worker.sequence:
            self._accept(worker, route, request)
        elif request.sequence == worker.sequence:  # a repeat, whose answer may have been lost
            worker.route = route
            if worker.answer:
                self._transport.send(route, worker.answer)

    def _greet(self, name: str, hello: m.Hello) -> m.Work:
        """Answer a worker that wants to join. Admit it once it has shown the same packages and code as the trainer."""
        config = self._config
        origin = self._origin
        if hello.role == "loop" and not self.clients:
            return m.Refused("this run trains offline." if config.external else "this run has no external tasks.")
        if hello.role != "loop" and not config.simulated:
            return m.Refused("all of this run's tasks are external, so it takes only CollectorClients.")
        if hello.role not in ("loop", "evaluate", self._collector_role):
            return m.Refused(f"this run trains {config.algorithm}. Start collectors.{self._collector_role} instead.")
        if hello.role == "loop":  # a client needs the policy's code, but no task's packages or private settings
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
        self.roster.admit(name, hello.role)
        return m.Welcome(self._start_id, config, self._run_ids)

    def _accept(self, worker: JoinedWorker, route: bytes, request: m.Request) -> None:
        """Apply a new request, and queue its sender for an answer."""
        worker.route = route
        worker.sequence = request.sequence
        worker.held_version = request.holds
        worker.answer = None
        self._unanswered[worker.name] = worker
        try:
            self._apply(worker, request.body)
        except WrongWeights as error:
            self._send(worker, m.Refused(f"{error}. Its network must not change while it acts."))
            self.roster.forget(worker.name)
            raise

    def _apply(self, worker: JoinedWorker, body: m.Ask) -> None:
        """Pass a request's result on, to the clients' inbox, the ledger or the learner. Refuse any other message."""
        if worker.role == "loop" and self.clients:
            # A client that sends the wrong kind of message is still answered, as if it had sent an empty request.
            request = body if isinstance(body, m.ClientRequest) else m.ClientRequest(())
            self.clients.take(worker, request, self._start_id)
        if isinstance(body, m.ClientRequest if worker.role == "loop" else m.Poll):
            return
        if isinstance(body, m.Score) and worker.role == "evaluate":
            worked = {outcome.task for outcome in body.outcomes if outcome.steps or not body.faults}
            self._count_result(worker, worked, body.faults)
            self._scoring.record(body)
        elif isinstance(body, m.Failed) and worker.role == "evaluate":
            self._count_result(worker, set(), (body.fault,))
        elif isinstance(body, self._experience_type) and worker.role == self._collector_role:
            if not all(math.isfinite(outcome.total_reward) for outcome in body.outcomes):
                raise BadMessage("an episode's return is not finite")
            worked = {count.task for count in body.step_counts} | {outcome.task for outcome in body.outcomes}
            self._count_result(worker, worked, body.faults)
            if self.schedule and worker.role not in self._dismissed:
                self.schedule.deliver(body)
        else:
            raise BadMessage(f"{type(body).__name__} is not for a worker of role '{worker.role}'")

    def _count_result(self, worker: JoinedWorker, worked: set[int], faults: tuple[Fault, ...]) -> None:
        """Check the tasks that a result names, and count the result and its faults."""
        if max([*worked, *(fault.task for fault in faults)], default=0) >= len(self._config.tasks):
            raise BadMessage("it names an unknown task")
        if worked & self._external_tasks:
            raise BadMessage("it names an external task")
        worker.results += 1
        self._faults.note(worker.role, worked, faults)

    def _hand_out_work(self) -> None:
        """Answer each waiting worker for which there is work, or which has waited for `HOLD_SECONDS`."""
        now = self.roster.now
        ledger = self._scoring.ledger
        schedule = self.schedule if self.schedule and self.schedule.has_work() else None
        for worker in list(self._unanswered.values()):
            is_evaluator = worker.role == "evaluate"
            if worker.role == "loop" and self.clients:
                self._send(worker, self.clients.answer(worker, now, self._run_is_over))
            elif worker.role in self._dismissed:
                self._send(worker, m.Stop())
            elif is_evaluator and ledger.open and (job := ledger.lease(worker.name, now)):
                self._send(worker, job, ledger.open.snapshot)
            elif not is_evaluator and schedule and (work := schedule.assign(worker.name, self.roster.is_gone)):
                self._send(worker, *work)
            elif now - worker.heard_at > HOLD_SECONDS:
                self._send(worker, m.Wait())

    def _send(self, worker: JoinedWorker, work: m.Work, snapshot: Snapshot | None = None) -> None:
        """Answer a worker. Leave out weights that it holds already, and forget it if it is told to stop."""
        new_weights = snapshot if snapshot and snapshot.version != worker.held_version else None
        worker.answer = m.Answer(worker.sequence, work, new_weights)
        self._transport.send(worker.route, worker.answer)
        del self._unanswered[worker.name]
        if isinstance(work, m.Stop):
            self.roster.forget(worker.name)
