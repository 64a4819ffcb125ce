"""The main loop: serve, learn, and now and then keep house. One thread does it all."""

import logging
import time
from contextlib import suppress
from typing import Any

import msgspec

from mtsac.errors import Interrupted, RunError
from mtsac.service.clocks import RunClock
from mtsac.service.collection.schedules import FreeRunning, LockStep
from mtsac.service.collection.training import Training
from mtsac.service.coordinator import HOLD_SECONDS, Coordinator
from mtsac.service.display import Lines, Status
from mtsac.service.members.supervisor import Supervisor
from mtsac.service.monitor import Monitor
from mtsac.service.selection.scoring import Scoring, final_plans
from mtsac.service.signals import StopRequest
from mtsac.store import logs
from mtsac.store.resume import Arrays, ResumeStates
from mtsac.store.run_folder import Ending, RunFolder
from mtsac.store.tensorboard import TensorBoard
from mtsac.wire.messages import Act
from mtsac.wire.server import Server

log = logging.getLogger(__name__)

ABSENCE_SECONDS = 60.0  # without an evaluator, before a warning and before the last version goes unscored
_IDLE_SECONDS, _HOUSEKEEPING_SECONDS = 0.05, 0.5
# A busy learner lets requests gather this long: taken in a row, on warm caches, they cost it less.
_GATHER_SECONDS = 0.05


class Trainer:
    def __init__(
        self,
        training: Training,
        clock: RunClock,
        folder: RunFolder,
        server: Server,
        supervisor: Supervisor,
        board: TensorBoard,
        view: Lines,
        stop: StopRequest,
    ) -> None:
        self._training, self._clock, self._folder, self._supervisor = training, clock, folder, supervisor
        self._board, self._view, self._stop = board, view, stop
        self._config = config = training.config
        self._schedule = (LockStep if config.train.deterministic else FreeRunning)(training)
        self._scoring = Scoring(config, folder, lambda row: board.add("eval", row))
        self._coordinator = Coordinator(server, self._schedule, self._scoring)
        self._states = ResumeStates(folder.resume)
        self._offered_at = self._scoring.latest.env_steps if self._scoring.latest else 0
        self._resume()
        training.begin()
        self._monitor = Monitor(training, self._scoring, self._coordinator, supervisor)
        self._row: logs.Row | None = None
        self._activity = "training"
        self._served = self._kept_house = self._saved = self._logged = time.monotonic()
        self._seen = {training.algorithm.role: 0.0, "evaluate": 0.0}  # on the listening clock
        self._missed: set[str] = set()

    def run(self) -> Ending:
        try:
            self._train()
        except (RunError, Interrupted):
            with suppress(RunError):  # the first error is the one to report
                self._log_metrics()
            if self._training.learner.is_finite():
                self._save()
            raise
        ending = Ending(self._training.pacing.steps, self._clock())
        last = self._training.publish()
        self._log_metrics()
        self._save()
        self._coordinator.dismiss(self._training.algorithm.role)
        self._supervisor.remove(self._training.algorithm.role, self._coordinator)
        self._scoring.offer_last(last)
        self._score_to_the_end(last.version)
        return ending

    def say_goodbye(self) -> None:
        """Give outside workers a moment to ask, and be told to stop."""
        coordinator = self._coordinator
        coordinator.dismiss("evaluate")
        self._supervisor.remove("evaluate", coordinator)
        deadline = coordinator.clock.now + 3 * HOLD_SECONDS
        while not all(map(coordinator.is_gone, coordinator.members)) and coordinator.clock.now < deadline:
            coordinator.serve(_IDLE_SECONDS)

    def _train(self) -> None:
        training, every = self._training, self._config.eval.every_steps
        if self._config.train.init_from and self._scoring.best is None:
            self._scoring.offer(training.latest)
        while not training.over:
            self._step(busy=training.learn())
            if training.pacing.steps // every > self._offered_at // every and not training.pacing.collected_all:
                self._offered_at = training.pacing.steps
                self._scoring.offer(training.publish())

    def _score_to_the_end(self, last: int) -> None:
        plans, workers = final_plans(self._config), self._config.workers
        if plans and workers.evaluators:  # on the cores that collectors have left
            self._supervisor.add("evaluate", workers.collectors, self._coordinator.clock.now)
        self._seen["evaluate"] = self._coordinator.clock.now
        if not self._await_scores(f"waiting for the score of the last version, {last}"):
            log.warning(f"no evaluator turned up within {ABSENCE_SECONDS:.0f} s: the last version is saved unscored")
            return
        for name, plan in plans.items():
            self._scoring.offer_check(name, plan)
        if not self._await_scores("waiting for the best version's official and unseen-goal scores"):
            log.warning("the evaluators left before the official and unseen-goal scores were in")

    def _await_scores(self, activity: str) -> bool:
        ledger, coordinator = self._scoring.ledger, self._coordinator
        if ledger.open:
            log.info(activity)
        while ledger.open:
            self._activity = f"{activity} ({ledger.progress:.0%} of a plan)"
            self._step(busy=False)
            if coordinator.clock.now - self._seen["evaluate"] > ABSENCE_SECONDS:
                return False
        return True

    def _step(self, busy: bool) -> None:
        if not busy or time.monotonic() - self._served >= _GATHER_SECONDS:
            self._coordinator.serve(0 if busy else _IDLE_SECONDS)
            self._served = time.monotonic()
        if self._stop.number:
            raise Interrupted(self._stop.number, f"The same command with --run-dir {self._folder.path} resumes it.")
        if (now := time.monotonic()) - self._kept_house < min(_HOUSEKEEPING_SECONDS, self._config.log.every_seconds):
            return
        self._kept_house = now
        self._supervisor.check(self._coordinator)
        self._coordinator.forget_the_long_silent()
        self._watch_for_absence()
        if not self._training.over:
            if now - self._logged >= self._config.log.every_seconds:
                self._log_metrics()
            if now - self._saved >= self._config.train.save_every_seconds:
                self._save()
        self._view.show(self._status())

    def _watch_for_absence(self) -> None:
        now = self._coordinator.clock.now
        for role in self._seen:
            if self._coordinator.present(role):
                self._seen[role] = now
                self._missed.discard(role)
            elif now - self._seen[role] > ABSENCE_SECONDS and role not in self._missed and not self._training.over:
                self._missed.add(role)
                loss = "nothing is scored" if role == "evaluate" else "nothing is collected"
                log.warning(
                    f"{loss} without a worker. Start one: python -m collectors.{role} --connect {self._folder.path}"
                )

    def _status(self) -> Status:
        training, train, seconds = self._training, self._config.train, self._clock()
        estimates = [60 * train.max_minutes - seconds] if train.max_minutes else []
        if self._row and self._row["steps_per_second"]:
            estimates.append((train.total_steps - training.pacing.steps) / self._row["steps_per_second"])
        left = max(min(estimates), 0) if estimates and not training.over else None
        starting = not training.over and not self._coordinator.present(training.algorithm.role)
        activity = "waiting for a collector" if starting else self._activity
        progress, scoring = training.pacing.progress(seconds), self._scoring
        return Status(
            activity, progress, seconds, left, training.pacing.steps, self._row, scoring.latest, scoring.ledger.best
        )

    def _log_metrics(self) -> None:
        self._logged, self._row = time.monotonic(), self._monitor.row()
        logs.append_row(self._folder.metrics, self._row)
        self._board.add("train", self._row)

    def _save(self) -> None:
        training = self._training
        training.check_finite()
        values = {
            "training": training.state(),
            "round": msgspec.to_builtins(self._schedule.round),
            "seconds": self._clock(),
        }
        self._states.save(values, training.learner.state())
        self._saved = time.monotonic()

    def _resume(self) -> None:
        saved_at = 0.0

        def apply(values: dict[str, Any], arrays: Arrays) -> None:
            nonlocal saved_at
            saved_at = values["seconds"]
            self._training.restore(values["training"])
            self._training.learner.restore(arrays)
            self._schedule.round = msgspec.convert(values["round"], list[Act])

        if self._states.restore(apply):
            log.info(
                f"resuming from {self._training.pacing.steps:,} steps and {self._training.learner.updates:,} updates"
            )
        # Metrics past the save tell of work that is lost. Scores past it stand, and time does not run back.
        rows, latest = logs.read_rows(self._folder.metrics), self._scoring.latest
        logs.write_rows(self._folder.metrics, [row for row in rows if row["seconds"] <= saved_at + 1e-3])
        self._clock.earlier = max(saved_at, latest.seconds if latest else 0.0)
        self._offered_at = max(self._offered_at, self._training.pacing.steps)
