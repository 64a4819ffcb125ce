"""The trainer's one thread, between updates: answer workers, heed signals, and now and then keep house."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec

from mtsac.errors import Interrupted, MtsacError
from mtsac.machine import usable_cpus
from mtsac.processes import StopRequest
from mtsac.records import identity
from mtsac.records.experience import Role
from mtsac.records.scores import Evaluation
from mtsac.service.coordinator import HOLD_SECONDS, Coordinator
from mtsac.service.display import Lines, Status
from mtsac.service.external_clients import ExternalClients
from mtsac.service.run import Run
from mtsac.service.scoring import OnScore, Scoring
from mtsac.service.sinks import Sinks
from mtsac.store.logs import Row
from mtsac.workers.clocks import RunClock
from mtsac.workers.hardware import Driver
from mtsac.workers.pool import WorkerPool
from mtsac.workers.roster import Roster

_IDLE_SECONDS, _HOUSEKEEPING_SECONDS = 0.05, 0.5
# A busy learner lets requests gather this long: taken in a row, on warm caches, they cost it less.
_GATHER_SECONDS = 0.05
_LAST_EPISODE_SECONDS = 120.0


class TrainerLoop:
    def __init__(
        self,
        run: Run,
        pool: WorkerPool,
        clock: RunClock,
        stop: StopRequest,
        view: Lines,
        sinks: Sinks,
        on_score: OnScore,
        hardware: Sequence[Driver],
    ) -> None:
        self._hardware = hardware
        self.pool, self.clock = pool, clock
        self._run, self._stop, self._view = run, stop, view
        config, origin = run.config, run.tasks.origin
        # Workers that take turns with the trainer cannot be late, however long a breakpoint holds them.
        self.roster = Roster(config.workers.timeout_seconds, (lambda: 0.0) if pool.takes_turns else clock.now)
        self.sinks, self._on_score = sinks, on_score
        self.scoring = Scoring(run.tasks, run.repeatable_tasks, run.folder, run.history, self._announce)
        loops = ExternalClients(config, run.folder, self.scoring) if config.external else None
        run_ids = identity.ids_served_by(run.folder.path)
        self.coordinator = Coordinator(pool.transport, self.roster, self.scoring, config, origin, loops, run_ids)
        self._housekeeping_seconds = min(_HOUSEKEEPING_SECONDS, config.log.every_seconds)
        self._served = self._kept_house = clock()
        self._is_reinforced = False

    def turn(self, busy: bool, status: Callable[[], Status]) -> bool:
        """`busy`: the learner has more to do. Return whether it was time for housekeeping."""
        if not busy or (self.clock() - self._served >= _GATHER_SECONDS and not self.pool.takes_turns):
            self.coordinator.serve(0 if busy else _IDLE_SECONDS)
            self._served = self.clock()
        if self._stop.number:
            raise Interrupted(
                self._stop.number, f"The same command with --run-dir {self._run.folder.shown} resumes it."
            )
        if self.clock() - self._kept_house < self._housekeeping_seconds:
            return False
        self._kept_house = self.clock()
        self.pool.check(self.roster)
        for driver in self._hardware:
            driver.check()
        self.roster.forget_the_long_silent()
        self._publish_episodes()
        self._view.show(status())
        return True

    def reinforce_scoring(self) -> None:
        """Once, with evaluators for the collectors' cores."""
        workers = self._run.config.workers
        if workers.evaluators and not self._is_reinforced:
            room = usable_cpus() - workers.evaluators if workers.launcher == "local" else workers.collectors
            self.pool.hire("evaluate", min(workers.collectors, room))
        self._is_reinforced = True

    def dismiss(self, role: Role) -> None:
        self.coordinator.dismiss(role)
        self.pool.dismiss(role, self.roster)

    def say_goodbye(self) -> None:
        """Give outside workers a moment to ask, and be told to stop, and loops the time to end their episodes."""
        self.dismiss("evaluate")
        began, loops = self.roster.now, self.coordinator.loops
        while loops and self.roster.present("loop") and not self._stop.number:
            if self.roster.now > max(began, loops.last_piece_at) + _LAST_EPISODE_SECONDS:
                break
            self.coordinator.serve(_IDLE_SECONDS)
            self._publish_episodes()
        self.pool.mark_finished()
        while self.roster.present() and self.roster.now < began + 3 * HOLD_SECONDS:
            self.coordinator.serve(_IDLE_SECONDS)

    def metrics(self) -> Row:
        return self.coordinator.metrics() | self.scoring.metrics() | {"replaced_workers": self.pool.replaced}

    def close(self) -> None:
        with suppress(MtsacError):  # the episodes themselves are stored, and the next start lists them
            if self.coordinator.loops:
                self.coordinator.loops.journal.drop_missing()
            self._publish_episodes()
        self.sinks.close()

    def _publish_episodes(self) -> None:
        if loops := self.coordinator.loops:
            loops.journal.publish()
            self._run.add_given(loops.given)

    def _announce(self, evaluation: Evaluation) -> object:
        self.sinks.add("eval", msgspec.to_builtins(evaluation))
        return self._on_score(evaluation)
