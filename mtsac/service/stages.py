"""The trainer's main loop, in its two stages: training until the budget is spent, and waiting for the last scores.

The trainer has one thread. In each iteration of the training stage, that thread makes a few updates, answers the
workers, and offers a new version for scoring if one is due.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from mtsac.datasets.demonstrations import Demonstrations
from mtsac.errors import Interrupted, MtsacError
from mtsac.processes import StopRequest
from mtsac.records.experience import Role
from mtsac.service.coordinator import Coordinator, FreeRunning, LockStep
from mtsac.service.display import TRAINING_OFFLINE, Lines, Status
from mtsac.service.forecast import Forecast
from mtsac.service.run import Run
from mtsac.service.scoring import Scoring
from mtsac.service.sinks import Sinks
from mtsac.service.training import Training
from mtsac.store.logs import Row
from mtsac.store.resume import Arrays
from mtsac.store.run_folder import Ending
from mtsac.wire.messages import Act
from mtsac.workers.clocks import RunClock
from mtsac.workers.hardware import Driver

log = logging.getLogger(__name__)

# After this long without a worker of a role, training logs a warning, and the last scores are left for a later start.
ABSENCE_SECONDS = 60.0
EARLY_SCORE_SECONDS = 15.0  # a run that has no score by then gets one ahead of `eval.every_steps`
OFFLINE_SCORES = 10  # in the course of an offline run
_HOUSEKEEPING_SECONDS = 0.5


@dataclass(frozen=True)
class Trainer:
    """The objects that both stages work with."""

    run: Run
    coordinator: Coordinator
    scoring: Scoring
    sinks: Sinks
    view: Lines
    clock: RunClock
    stop: StopRequest
    hardware: Sequence[Driver]


class _Stage(ABC):
    """What both stages do in each iteration of their loop."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._run = trainer.run
        self._config = trainer.run.config
        self._coordinator = trainer.coordinator
        self._roster = trainer.coordinator.roster
        self._clients = trainer.coordinator.clients
        self._scoring = trainer.scoring
        self._clock = trainer.clock
        self._housekeeping_seconds = min(_HOUSEKEEPING_SECONDS, self._config.log.every_seconds)
        self._housekeeping_at = trainer.clock()

    @abstractmethod
    def _status(self) -> Status:
        """Return what the progress display shows."""

    def _serve(self, learner_is_busy: bool) -> bool:
        """Answer the workers, obey a stop signal, and do the housekeeping if it is due. Return whether it was due."""
        self._coordinator.serve_between_updates(learner_is_busy)
        if signal := self._trainer.stop.number:
            raise Interrupted(signal, f"The same command with --run-dir {self._run.folder.shown} resumes it.")
        if self._clock() - self._housekeeping_at < self._housekeeping_seconds:
            return False
        self._housekeeping_at = self._clock()
        self._coordinator.check_workers()
        for driver in self._trainer.hardware:
            driver.check()
        if self._clients:
            self._clients.publish_episodes()
        self._trainer.view.show(self._status())
        return True


class TrainingStage(_Stage):
    """Trains until the budget is spent or a score ends the run. The constructor restores the saved state, if any."""

    def __init__(self, trainer: Trainer, training: Training, demonstrations: Demonstrations | None) -> None:
        super().__init__(trainer)
        pool = self._coordinator.pool
        self._training = training
        self._is_lock_step = self._config.train.deterministic or pool.is_inline
        self._schedule = LockStep(training, pool.round_size) if self._is_lock_step else FreeRunning(training)
        self._latest_metrics: Row | None = None
        self._forecast = Forecast(self._config)
        self._absent_roles: set[Role] = set()

        self._clock.earlier_seconds = self._run.restore(self._apply_saved_state)
        if demonstrations:
            training.demonstrate(demonstrations.chunks)
        trainer.sinks.open(resumed_at=training.pacing.steps)
        self._coordinator.schedule = self._schedule
        training.begin()
        if self._clients:
            self._clients.start_training(training)
        self._saved_at = self._logged_at = self._clock()
        self._scored_interval = self._offline_interval()

    def run(self) -> None:
        """Train, and then save the resume state and the last version. Save the state after an error too."""
        training = self._training
        if self._run.record.outdated or self._run.tasks_changed or not self._run.folder.has_state():
            self._save()  # from now on, a folder without a saved state is known to have lost it
        try:
            self._train()
        except BaseException:
            with suppress(MtsacError, OSError):  # a second error must not hide the first
                self._log_metrics()
            if not training.learner.not_finite():
                self._save()
            raise
        if self._clients:
            self._clients.stop_training()
        ending = Ending(training.pacing.steps, self._clock(), self._scoring.stop_cause)
        last_version = training.publish()
        self._log_metrics()
        self._save()
        self._scoring.save_last(last_version)
        self._run.end_training(ending)
        if not training.learner.updates:
            log.warning("the budget ended before the first update, so the last version is untrained")

    def _train(self) -> None:
        training = self._training
        scoring = self._scoring
        latest_score = scoring.saver.latest
        offered_at = max(training.pacing.steps, latest_score.env_steps if latest_score else 0)
        if self._config.policy.base and not (latest_score and latest_score.base):
            scoring.offer_base(training.base_alone())
        starts_trained = self._config.train.init_from or self._run.tasks_changed
        if starts_trained and scoring.saver.best is None:
            scoring.offer(training.latest)
        while not (training.is_over or scoring.stop_cause):
            # On a cluster, further evaluators would get no CPU while the collectors still run.
            if scoring.is_confirming and self._config.workers.launcher == "local":
                self._coordinator.add_evaluators()
            # Inline workers run only while the learner rests, and offline no collecting makes it rest.
            rests = self._config.train.is_offline and self._coordinator.pool.is_inline and scoring.ledger.open
            workers_wait = self._config.train.spare_threads > 0 and self._coordinator.pool.all_wait()
            learner_is_busy = not rests and training.learn(spare=not self._is_lock_step, workers_wait=workers_wait)
            did_housekeeping = self._serve(learner_is_busy)
            if scoring.saver.latest and scoring.saver.latest is not latest_score:
                latest_score = scoring.saver.latest
                training.diagnosis.add_evaluation(latest_score)
            if did_housekeeping and not training.is_over:
                self._log_and_save_if_due()
                self._warn_of_absent_workers()
            if self._config.train.is_offline:
                self._score_offline_if_due()
            elif self._score_is_due(offered_at) and not (training.pacing.collected_all or scoring.stop_cause):
                offered_at = training.pacing.steps
                scoring.offer(training.candidate())

    def _score_offline_if_due(self) -> None:
        """Offer a version for scoring at evenly spaced updates. The last version gets its score after training."""
        training = self._training
        interval = self._offline_interval()
        if interval > self._scored_interval and not (training.is_over or self._scoring.stop_cause):
            self._scored_interval = interval
            self._scoring.offer(training.candidate())

    def _offline_interval(self) -> int:
        return OFFLINE_SCORES * self._training.learner.updates // max(self._config.train.offline_updates, 1)

    def _score_is_due(self, offered_at: int) -> bool:
        """Return whether to offer a version for scoring. The previous version was offered at step `offered_at`."""
        steps = self._training.pacing.steps
        every = self._config.eval.every_steps
        if any(offered_at < boundary <= steps for boundary in self._training.phases.boundaries):
            return True
        if self._config.paces_scores:
            return steps >= every and steps > offered_at and self._scoring.fits_step_share(steps)
        return steps // every > offered_at // every or (not offered_at and self._early_score_is_due())

    def _early_score_is_due(self) -> bool:
        """Return whether a run that starts slowly should get its first score now.

        There is no early score if scores must fall on fixed steps, or if they cost robot time or rendered frames.
        """
        training = self._training
        is_expensive = self._config.external or training.spec.layout.has_images
        has_begun = training.learner.updates > 0 and training.pacing.steps > 0
        is_late = has_begun and self._clock() > EARLY_SCORE_SECONDS
        return is_late and not (self._config.scores_same_points or is_expensive)

    def _log_and_save_if_due(self) -> None:
        now = self._clock()
        if now - self._logged_at >= self._config.log.every_seconds:
            self._log_metrics()
        if now - self._saved_at >= self._config.train.save_every_seconds:
            self._save()

    def _warn_of_absent_workers(self) -> None:
        """Log one warning each time that the run has been without a collector, or an evaluator, for too long."""
        if not self._config.simulated:
            return
        verbs: dict[Role, str] = {} if self._config.train.is_offline else {self._config.collector_role: "collected"}
        if self._config.is_scored:
            verbs["evaluate"] = "scored"
        absent = {role for role in verbs if self._roster.seconds_without(role) > ABSENCE_SECONDS}
        for role in absent - self._absent_roles:
            command = f"python -m collectors.{role} --connect {self._run.folder.shown}"
            log.warning(f"nothing is {verbs[role]} without a worker. Start one: {command}")
        self._absent_roles = absent

    def _status(self) -> Status:
        steps = self._training.pacing.steps
        seconds = self._clock()
        return Status(
            activity=self._activity(),
            progress=self._config.train.progress(steps, seconds, self._training.learner.updates),
            seconds=seconds,
            time_left=self._forecast.time_left(steps, seconds, self._training.pacing.debt),
            env_steps=steps,
            row=self._latest_metrics,
            latest=self._scoring.saver.latest,
            best=self._scoring.ledger.best,
        )

    @property
    def _steps_per_second(self) -> float:
        return self._latest_metrics["steps_per_second"] if self._latest_metrics else 0.0

    def _activity(self) -> str:
        """Say what the run is waiting for, or "training" if it is taking steps."""
        pacing = self._training.pacing
        roster = self._roster
        ledger = self._scoring.ledger
        if self._config.train.is_offline:
            return TRAINING_OFFLINE
        if self._clients and (transfer := self._clients.describe_transfer(roster.now)):
            return transfer
        if self._training.can_learn and (pacing.collected_all or not self._steps_per_second):
            return f"waiting for the learner: {pacing.debt:,.0f} updates to go"
        if not (roster.count_present(self._config.collector_role) or roster.count_present("loop")):
            return "waiting for a collector" if self._config.simulated else "waiting for a loop to join"
        if self._steps_per_second or self._config.simulated:
            return "training"
        if ledger.open:
            return f"waiting for the loop's scored episodes ({ledger.progress:.0%})"
        if self._clients and (steps := self._clients.count_steps_under_way(roster.now)):
            return f"waiting for the loop to end its episodes ({steps:,} steps so far)"
        return "waiting for the loop's next episode"

    def _log_metrics(self) -> None:
        self._logged_at = self._clock()
        row = self._training.metrics() | self._coordinator.metrics() | self._scoring.metrics()
        row["tasks"] = row.pop("tasks")  # the longest entry goes at the end of the line
        self._latest_metrics = row
        self._forecast.add(row, self._scoring.saver.latest)
        self._run.log_metrics(row)
        self._trainer.sinks.add("train", row)

    def _save(self) -> None:
        training = self._training
        training.check_finite()
        values = {
            "training": training.state(),
            "round": msgspec.to_builtins(self._schedule.round),
            "seconds": self._clock(),
        }
        self._run.save(values, training.arrays())
        self._saved_at = self._clock()

    def _apply_saved_state(self, values: dict[str, Any], arrays: Arrays) -> None:
        training = self._training
        training.restore(values["training"], arrays, self._run.record.outdated)
        unfinished = msgspec.convert(values["round"], list[Act])
        # Work that was planned before a task was added is not handed out again.
        self._schedule.round = [work for work in unfinished if len(work.progress) == len(self._config.tasks)]
        log.info(f"resuming from {training.pacing.steps:,} steps and {training.learner.updates:,} updates")


class ScoringStage(_Stage):
    """Waits for the scores that a run still lacks after training, and then finishes the run."""

    def run(self) -> None:
        """Finish the run. If the evaluators stay away, leave it at this stage for the same command to take up."""
        self._coordinator.dismiss(self._config.collector_role)
        if self._scoring.final_plans:
            self._coordinator.add_evaluators()
        self._scoring.begin_last_scores()
        if not self._wait_for_scores():
            scorer = "evaluator or loop" if self._config.external else "evaluator"
            log.warning(
                f"no {scorer} turned up within {ABSENCE_SECONDS:.0f} s, so some of "
                "the last scores are missing. The same command, with an evaluator, adds them."
            )
            return
        checkpoints = {"best": self._scoring.saver.best, "last": self._scoring.saver.last}
        self._trainer.sinks.finish({name: saved.scores for name, saved in checkpoints.items() if saved})
        self._run.finish()
        self._coordinator.dismiss_everyone(self._trainer.stop)

    def _wait_for_scores(self) -> bool:
        """Serve the evaluators until every score is in. Return False if a role that scores stays away for too long."""
        roster = self._roster
        began = roster.now
        tasks_by_role: dict[Role, object] = {"evaluate": self._config.simulated, "loop": self._config.external}
        needed_roles = [role for role, tasks in tasks_by_role.items() if tasks]
        if self._scoring.ledger.open:
            log.info("training is over, and the last scores are on their way")
        while self._scoring.ledger.open:
            self._serve(learner_is_busy=False)
            longest_absence = max(map(roster.seconds_without, needed_roles))
            if min(longest_absence, roster.now - began) > ABSENCE_SECONDS:
                return False
        return True

    def _status(self) -> Status:
        ledger = self._scoring.ledger
        activity = "the last scores are in"
        if candidate := ledger.open:
            score = f"{candidate.check or 'selection'} score of version {candidate.snapshot.version}"
            activity = f"waiting for the {score} ({ledger.progress:.0%})"
        return Status(
            activity=activity,
            progress=1.0,
            seconds=self._clock(),
            time_left=None,
            env_steps=self._run.ending.env_steps,
            row=None,
            latest=self._scoring.saver.latest,
            best=ledger.best,
        )
