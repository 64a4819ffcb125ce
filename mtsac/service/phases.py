"""The two phases of a run: training to the end of the budget, and then the last scores."""

import logging
from contextlib import suppress
from typing import Any

import msgspec

from mtsac.datasets.demonstrations import Demonstrations
from mtsac.errors import MtsacError
from mtsac.records.experience import Role
from mtsac.service.coordinator import FreeRunning, LockStep
from mtsac.service.display import Status
from mtsac.service.run import Run
from mtsac.service.trainer_loop import TrainerLoop
from mtsac.service.training import Training
from mtsac.store.logs import Row
from mtsac.store.resume import Arrays
from mtsac.store.run_folder import Ending
from mtsac.wire.messages import Act

log = logging.getLogger(__name__)

ABSENCE_SECONDS = 60.0  # without a worker, before a warning, and before the last scores are left for later
FIRST_LOOK_SECONDS = 15.0


class TrainingPhase:
    def __init__(self, run: Run, loop: TrainerLoop, training: Training, shown: Demonstrations | None) -> None:
        self._run, self._loop, self._training = run, loop, training
        self._config, self._role = run.config, run.config.collector_role
        self._in_rounds = run.config.train.deterministic or loop.pool.takes_turns
        self._schedule = LockStep(training, loop.pool.seats) if self._in_rounds else FreeRunning(training)
        self._row: Row | None = None
        self._missed: set[Role] = set()
        loop.clock.earlier = run.restore(self._apply_state)
        if shown:
            training.learner.demonstrate(shown.chunks)
        loop.sinks.open(resumed_at=training.pacing.steps)
        loop.coordinator.schedule = self._schedule
        training.begin()
        if loop.coordinator.loops:
            loop.coordinator.loops.feed(training)
        self._saved = self._logged = loop.clock()

    def carry_out(self) -> None:
        training, loop = self._training, self._loop
        if self._run.record.outdated or self._run.tasks_changed or not self._run.folder.has_state():
            self._save()  # so that a folder without a state is always one that has lost it
        try:
            self._train()
        except BaseException:
            with suppress(MtsacError, OSError):  # the first error is the one to report
                self._log_metrics()
            if not training.learner.not_finite():
                self._save()
            raise
        if loop.coordinator.loops:
            loop.coordinator.loops.feed(None)
        ending, last = Ending(training.pacing.steps, loop.clock(), loop.scoring.stop_cause), training.publish()
        self._log_metrics()
        self._save()
        loop.scoring.save_last(last)
        self._run.end_training(ending)
        if not training.learner.updates:
            log.warning("the budget ended before the first update, so the last version is untrained")

    def _train(self) -> None:
        training, scoring = self._training, self._loop.scoring
        offered_at = max(training.pacing.steps, scoring.saver.latest.env_steps if scoring.saver.latest else 0)
        if (self._config.train.init_from or self._run.tasks_changed) and scoring.saver.best is None:
            scoring.offer(training.latest)
        while not (training.over or scoring.stop_cause):
            if scoring.is_confirming and self._config.workers.launcher == "local":  # elsewhere they would get no CPU
                self._loop.reinforce_scoring()
            if self._loop.turn(training.learn(spare=not self._in_rounds), self._status) and not training.over:
                self._keep_house()
            if self._score_is_due(offered_at) and not (training.pacing.collected_all or scoring.stop_cause):
                offered_at = training.pacing.steps
                scoring.offer(training.candidate())

    def _score_is_due(self, offered_at: int) -> bool:
        steps, every = self._training.pacing.steps, self._config.eval.every_steps
        if any(offered_at < change <= steps for change in self._training.turns.changes):
            return True
        if self._config.paces_scores:
            return steps >= every and steps > offered_at and self._loop.scoring.is_paid_for(steps)
        return steps // every > offered_at // every or (not offered_at and self._first_look_is_due())

    def _first_look_is_due(self) -> bool:
        """So that a slow start still shows a score soon. Not where points must repeat, or cost robot time or frames."""
        is_dear = self._config.external or self._training.spec.layout.has_images
        begun = self._training.learner.updates > 0 and self._training.pacing.steps > 0
        return begun and self._loop.clock() > FIRST_LOOK_SECONDS and not (self._config.scores_same_points or is_dear)

    def _keep_house(self) -> None:
        now, roster = self._loop.clock(), self._loop.roster
        if now - self._logged >= self._config.log.every_seconds:
            self._log_metrics()
        if now - self._saved >= self._config.train.save_every_seconds:
            self._save()
        roles: dict[Role, str] = {self._role: "collected", "evaluate": "scored"}
        missed = {role for role in roles if self._config.simulated and roster.absence(role) > ABSENCE_SECONDS}
        for role in missed - self._missed:
            command = f"python -m collectors.{role} --connect {self._run.folder.shown}"
            log.warning(f"nothing is {roles[role]} without a worker. Start one: {command}")
        self._missed = missed

    def _status(self) -> Status:
        training, train, seconds = self._training, self._config.train, self._loop.clock()
        steps, scoring = training.pacing.steps, self._loop.scoring
        estimates = [60 * train.max_minutes - seconds] if train.max_minutes else []
        if self._row and self._row["steps_per_second"]:
            estimates.append((train.total_steps - steps) / self._row["steps_per_second"])
        left = max(min(estimates), 0) if estimates else None
        return Status(
            self._activity(),
            train.progress(steps, seconds),
            seconds,
            left,
            steps,
            self._row,
            scoring.saver.latest,
            scoring.ledger.best,
        )

    def _activity(self) -> str:
        """Say what the run is waiting for, or "training" if it is taking steps."""
        training, roster, loops = self._training, self._loop.roster, self._loop.coordinator.loops
        pacing, takes_steps = training.pacing, bool(self._row and self._row["steps_per_second"])
        if loops and (transfer := loops.describe_transfer(roster.now)):
            return transfer
        if training.learner.can_learn(pacing.debt) and (pacing.collected_all or not takes_steps):
            return f"waiting for the learner: {pacing.debt:,.0f} updates to go"
        if not (roster.present(self._role) or roster.present("loop")):
            return "waiting for a collector" if self._config.simulated else "waiting for a loop to join"
        if takes_steps or self._config.simulated:
            return "training"
        if (ledger := self._loop.scoring.ledger).open:
            return f"waiting for the loop's scored episodes ({ledger.progress:.0%})"
        if loops and (steps := loops.count_steps_under_way(roster.now)):
            return f"waiting for the loop to end its episodes ({steps:,} steps so far)"
        return "waiting for the loop's next episode"

    def _log_metrics(self) -> None:
        self._logged, self._row = self._loop.clock(), self._training.metrics() | self._loop.metrics()
        self._row["tasks"] = self._row.pop("tasks")  # the long part goes last
        self._run.log_metrics(self._row)
        self._loop.sinks.add("train", self._row)

    def _save(self) -> None:
        training = self._training
        training.check_finite()
        values = {"training": training.state(), "round": msgspec.to_builtins(self._schedule.round)}
        self._run.save(values | {"seconds": self._loop.clock()}, training.learner.state())
        self._saved = self._loop.clock()

    def _apply_state(self, values: dict[str, Any], arrays: Arrays) -> None:
        training = self._training
        training.restore(values["training"], arrays, self._run.record.outdated)
        work = msgspec.convert(values["round"], list[Act])
        self._schedule.round = [one for one in work if len(one.progress) == len(self._config.tasks)]
        log.info(f"resuming from {training.pacing.steps:,} steps and {training.learner.updates:,} updates")


def score_to_the_end(run: Run, loop: TrainerLoop) -> None:
    """If the evaluators stay away, the run is left at this stage, and the same command takes it up again."""
    scoring = loop.scoring
    loop.dismiss(loop.coordinator.collector_role)
    if scoring.final_plans:
        loop.reinforce_scoring()
    scoring.conclude()
    if _await_scores(run, loop):
        best, last = scoring.saver.best, scoring.saver.last
        loop.sinks.finish({name: one.scores for name, one in (("best", best), ("last", last)) if one})
        run.finish()
        loop.say_goodbye()
        return
    log.warning(
        f"no evaluator{' or loop' * bool(run.config.external)} turned up within {ABSENCE_SECONDS:.0f} s, so some of "
        "the last scores are missing. The same command, with an evaluator, adds them."
    )


def _await_scores(run: Run, loop: TrainerLoop) -> bool:
    scoring, ledger, began = loop.scoring, loop.scoring.ledger, loop.roster.now

    def status() -> Status:
        doing = "the last scores are in"
        if candidate := ledger.open:
            score = f"{candidate.check or 'selection'} score of version {candidate.snapshot.version}"
            doing = f"waiting for the {score} ({ledger.progress:.0%})"
        return Status(doing, 1.0, loop.clock(), None, run.ending.env_steps, None, scoring.saver.latest, ledger.best)

    roles: dict[Role, object] = {"evaluate": run.config.simulated, "loop": run.config.external}
    needed = list(filter(roles.get, roles))
    if ledger.open:
        log.info("training is over, and the last scores are on their way")
    while ledger.open:
        loop.turn(False, status)
        if min(max(map(loop.roster.absence, needed)), loop.roster.now - began) > ABSENCE_SECONDS:
            return False
    return True
