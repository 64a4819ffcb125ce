"""Decides which version is scored next, on which plan, and whether a score ends training.

During training, versions are scored on the selection plan, which chooses the best. There are three kinds of further
score. The official plan confirms a version that has reached `train.stop_at`. A recheck plays the best version again, to
find out whether a task has changed. After training come the tiebreak and the final plans.
"""

import logging
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec import UNSET
from msgspec.structs import replace

from mtsac.envs.task_set import TaskSet
from mtsac.records.scores import TIEBREAK, Evaluation, Outcome, TaskScore
from mtsac.records.snapshot import Snapshot
from mtsac.service.ledger import Candidate, Ledger, Scored
from mtsac.service.saving import Saver, Ties
from mtsac.settings.schema import Config
from mtsac.store import logs
from mtsac.store.checkpoint import Check
from mtsac.store.history import History
from mtsac.store.pending import PendingCheckpoints
from mtsac.store.run_folder import RunFolder, StopCause
from mtsac.wire.messages import Score

log = logging.getLogger(__name__)

_RECHECK = "repeated"  # the name of a recheck among a candidate's further scores
_GOAL_ROUNDING = 1e-9  # a score this far below `train.stop_at` still reaches it
_RETURN_ROUNDING = 1e-3  # by this share, the same episode's return may differ between different CPUs
_STANDARD_ERRORS = 1.96  # a larger difference is significant at 95%

Outcomes = Mapping[int, Sequence[Outcome]]  # by task, in the plan's order
OnScore = Callable[[Evaluation], object]


class Rechecks:
    """Detects that a task has changed during a run, so that a best score from before cannot block later versions.

    A challenger is a newer version that has failed to beat the best. `changeable` lists the tasks that might change. In
    a `repeatable` task, a seed decides the whole episode, so any difference is a change. In the other tasks, a
    difference has to be statistically significant.
    """

    def __init__(self, config: Config, changeable: Collection[int], repeatable: Collection[str]) -> None:
        self._config = config
        self.changeable = sorted(changeable)
        self._repeatable = [task for task in self.changeable if config.task_names[task] in repeatable]

    def looks_harder(self, best: Evaluation, challenger: Outcomes) -> bool:
        """Return whether a challenger is clearly worse than the best on a task that does not repeat."""
        noisy = (task for task in self.changeable if task not in self._repeatable)
        return any(
            _standard_errors_above(self._score(best, task), challenger[task]) < -_STANDARD_ERRORS for task in noisy
        )

    def choose_sample(self, best: Outcomes | None, challenger: Outcomes) -> dict[int, range]:
        """Choose the episodes for the best version to play again: in each task, where the challenger lost most.

        That is all of a task's episodes if the best's own are not known, or if a batch plays them together.
        """
        sample = {task: range(len(challenger[task])) for task in self._repeatable}
        for task in self._repeatable:
            if best and not self._config.tasks[task].vector:
                pairs = zip(best[task], challenger[task], strict=True)
                losses = [
                    (bool(old.success) - bool(new.success), old.total_reward - new.total_reward) for old, new in pairs
                ]
                worst = losses.index(max(losses))
                sample[task] = range(worst, worst + 1)
        return sample

    def sample_differs(self, best: Outcomes, sample: Mapping[int, range], again: Outcomes) -> bool:
        """Return whether any episode of the sample has ended differently when the best version played it again."""
        return any(
            not _is_same_outcome(best[task][episode], outcome)
            for task, episodes in sample.items()
            for episode, outcome in zip(episodes, again[task], strict=True)
        )

    def changed_tasks(self, best: Evaluation, again: Evaluation, outcomes: Outcomes) -> list[str]:
        """Name the tasks on which the best version no longer earns its score."""
        return [
            self._config.task_names[task]
            for task in self.changeable
            if not self._score(best, task).same_as(self._score(again, task), _RETURN_ROUNDING)
            and (
                task in self._repeatable
                or abs(_standard_errors_above(self._score(best, task), outcomes[task])) > _STANDARD_ERRORS
            )
        ]

    def _score(self, evaluation: Evaluation, task: int) -> TaskScore:
        return evaluation.all_tasks[self._config.task_names[task]]


def _is_same_outcome(first: Outcome, second: Outcome) -> bool:
    same_return = math.isclose(
        first.total_reward, second.total_reward, rel_tol=_RETURN_ROUNDING, abs_tol=_RETURN_ROUNDING / 1000
    )
    return same_return and first.success == second.success


def _standard_errors_above(recorded: TaskScore, outcomes: Sequence[Outcome]) -> float:
    """Measure by how many standard errors these episodes are above a recorded score of as many episodes."""
    success = statistics.fmean(bool(outcome.success) for outcome in outcomes)
    if gain := success - (recorded.success or 0.0):
        pooled = success - gain / 2
        variance = 0.0 if abs(gain) == 1 else pooled * (1 - pooled)  # 0% against 100% always counts
    else:
        returns = [outcome.total_reward for outcome in outcomes]
        gain = statistics.fmean(returns) - recorded.mean_return
        variance = statistics.variance(returns) if len(returns) > 1 else 0.0
    return gain / max(math.sqrt(2 * variance / len(outcomes)), _RETURN_ROUNDING * abs(gain), 1e-9)


class Scoring:
    """Feeds candidates to the ledger, and acts on their scores.

    `stop_cause` is set once a score has asked for training to end.
    """

    def __init__(
        self, tasks: TaskSet, repeatable: Collection[str], folder: RunFolder, history: History, on_score: OnScore
    ) -> None:
        """Take up the scores that the folder holds. `repeatable` names the tasks in which a seed decides everything."""
        self._config = tasks.config
        self._on_score = on_score
        origin = tasks.origin
        stop_at = self._config.train.stop_at
        self._goal = None if stop_at is None else stop_at - _GOAL_ROUNDING
        earlier = history.best or history.final  # a resumed run keeps its plan, so that all of its scores compare
        self._plan = earlier.plan if earlier else tasks.selection_plan(origin.demonstrated_seeds)
        plans = tasks.plans(origin.demonstrated_seeds)
        self._plans = {name: replace(plan, seed_bits=self._plan.seed_bits) for name, plan in plans.items()}
        self.final_plans = {name: self._plans[name] for name in tasks.final_plans(origin.demonstrated_seeds)}
        self.saver = Saver(self._config, self._plan, origin, folder, history)
        best = history.best.evaluation if history.best else None
        self.ledger = Ledger(self._config, best, history.latest.base if history.latest else UNSET)
        self._waiting = PendingCheckpoints(folder, "waiting")
        self._ties = Ties(PendingCheckpoints(folder, "tied"), history.best)
        self.stop_cause: StopCause | None = None
        self._skipped = 0
        self._training_is_over = False
        self._next_score_step = 0.0  # the step from which another score fits within `eval.step_share`
        self._rechecks = Rechecks(self._config, tasks.changeable(), repeatable)
        self._best_outcomes: Outcomes | None = None  # unknown if an earlier start scored the best
        self._best_is_current = False  # the best version has been played since training ended
        self._waiting.remove([row.version for row in history.evaluations])
        self._open_next()

    @property
    def is_confirming(self) -> bool:
        """Whether the score that is under way may end the run."""
        return bool(self.ledger.open and self.ledger.open.required_value is not None)

    def fits_step_share(self, steps: int) -> bool:
        """Return whether another score may begin. It may not while a score is open, whose cost is still unknown."""
        return self.ledger.open is None and steps >= self._next_score_step

    def metrics(self) -> logs.Row:
        in_memory = {candidate.snapshot.version for candidate in (self.ledger.open, self.ledger.waiting) if candidate}
        return {"eval_backlog": len(in_memory | set(self._waiting.versions)), "skipped_candidates": self._skipped}

    def offer(self, snapshot: Snapshot) -> None:
        """Queue a version for scoring. With `eval.score_all` it waits on disk. Otherwise a newer one may replace it."""
        if not self._config.is_scored:
            return
        if self._config.eval.score_all:
            self._waiting.put(self.saver.checkpoint(snapshot))
            self._open_next()
        elif skipped := self.ledger.offer(Candidate(snapshot, self._plan)):
            self._skipped += 1
            log.info(f"scoring is behind: version {skipped.snapshot.version} is skipped for version {snapshot.version}")

    def offer_base(self, snapshot: Snapshot) -> None:
        """Score the base alone, ahead of any other version."""
        if self._config.is_scored:
            self.ledger.put_first(Candidate(snapshot, self._plan))

    def save_last(self, snapshot: Snapshot) -> None:
        """Save the run's last version. The file has no score until its score is in.

        If a version has reached `train.stop_at`, that version is saved as the last instead.
        """
        reached = self.saver.best if self.stop_cause == "stop_at" else None
        self.saver.keep_last(reached or self.saver.checkpoint(snapshot))

    def begin_last_scores(self) -> None:
        """Score, one after another, all that the run still lacks. Call this when training is over."""
        last = self.saver.last
        latest = self.saver.latest
        if last and latest and not last.evaluation and latest.version == last.snapshot.version:
            self.saver.keep_last(replace(last, evaluation=latest))  # the run was killed after logging this score
        self._training_is_over = self._config.is_scored
        self._open_next()

    def record(self, score: Score) -> None:
        """Take an evaluator's answer to one job. If it completes a score, act on that score."""
        if (scored := self.ledger.record(score)) is None:
            return
        candidate = scored.candidate
        evaluation = scored.evaluation
        if candidate.check == _RECHECK:
            self._apply_recheck(scored)
        elif evaluation is None:
            log.info(f"version {candidate.snapshot.version} cannot reach 'train.stop_at' under the official plan")
        elif candidate.check == TIEBREAK:
            self._ties.record(Check(candidate.plan, evaluation))
        elif candidate.check:
            self.saver.keep_check(candidate.check, Check(candidate.plan, evaluation))
            if not self._training_is_over:
                log.info(f"version {evaluation.version} under the official plan: {evaluation.headline()}")
                self._stop_if_reached(evaluation)
        else:
            # Further scores are not charged, or a near miss would delay the end.
            if share := self._config.eval.step_share:
                self._next_score_step = evaluation.env_steps + scored.steps / share
            self._select(candidate.snapshot, evaluation)
            self._consider_recheck(evaluation, scored.outcomes)
        self._open_next()

    def _select(self, snapshot: Snapshot, evaluation: Evaluation) -> None:
        """Save and announce a selection score. If it reaches `train.stop_at`, confirm it or end training."""
        is_best = self.ledger.best is evaluation
        old_best = self.saver.best
        self.saver.keep_score(snapshot, evaluation, is_best)
        self._waiting.remove([evaluation.version])
        if is_best and self.saver.best and self.final_plans and evaluation.success:
            self._ties.note_new_best(old_best, self.saver.best)
        held_out = f"; not trained: {evaluation.held_out_line()}" if evaluation.held_out else ""
        log.info(
            f"version {evaluation.version} ({evaluation.env_steps:,} steps, {evaluation.seconds:.0f} s): "
            f"{evaluation.headline()}{', the new best' if is_best else ''}{held_out}"
        )
        if self._on_score(evaluation):
            self.stop_cause = self.stop_cause or "on_score"
        if is_best and self._reaches_goal(evaluation) and not (self._training_is_over or self.stop_cause):
            if official := self._plans.get("official"):
                self.ledger.put_first(Candidate(snapshot, official, "official", self._goal))
            else:
                self._stop_if_reached(evaluation)

    def _consider_recheck(self, challenger: Evaluation, outcomes: Outcomes) -> None:
        """Play the best version again if the challenger may have lost only because a task has become harder.

        After training, `_next_last_score` does the recheck instead.
        """
        best = self.ledger.best
        if best is challenger:
            self._best_outcomes = outcomes
            self._best_is_current = self._training_is_over
        elif best and not (self._training_is_over or self.stop_cause):
            if self._rechecks.looks_harder(best, outcomes):
                self.ledger.put_first(self._recheck())
            elif sample := self._rechecks.choose_sample(self._best_outcomes, outcomes):
                self.ledger.put_first(self._recheck(sample if self._best_outcomes else None))

    def _recheck(self, sample: dict[int, range] | None = None) -> Candidate:
        assert self.saver.best
        return Candidate(self.saver.best.snapshot, self._plan, _RECHECK, sample=sample)

    def _apply_recheck(self, scored: Scored) -> None:
        """Make a recheck's score the best if a task has changed. Earlier scores then no longer compete.

        A sample that differs proves nothing yet, and leads to a full recheck.
        """
        best = self.ledger.best
        again = scored.evaluation
        sample = scored.candidate.sample
        assert best
        if again is None:
            assert sample and self._best_outcomes
            if self._rechecks.sample_differs(self._best_outcomes, sample, scored.outcomes):
                self.ledger.put_first(self._recheck())
            return
        self._best_outcomes = scored.outcomes
        self._best_is_current = self._training_is_over
        if changed := self._rechecks.changed_tasks(best, again, scored.outcomes):
            self.ledger.best = again = replace(again, stage=(best.stage or 0) + 1)
            self._ties.clear()
            self.saver.keep_score(scored.candidate.snapshot, again, is_best=True)
            log.info(
                f"{', '.join(map(repr, changed))} has changed: the best version, {best.version}, had "
                f"{best.headline()}, and now has {again.headline()}. Earlier scores no longer compete."
            )

    def _reaches_goal(self, evaluation: Evaluation) -> bool:
        return self._goal is not None and not evaluation.unmeasured and evaluation.value >= self._goal

    def _stop_if_reached(self, evaluation: Evaluation) -> None:
        if self._reaches_goal(evaluation):
            log.info(f"version {evaluation.version} has reached 'train.stop_at', so training ends")
            self.stop_cause = "stop_at"
            self.ledger.clear()  # a later version must not replace the confirmed version as the best
            self._waiting.remove(self._waiting.versions)
            self._ties.clear()

    def _open_next(self) -> None:
        """Give an idle ledger its next candidate: a version that waits on disk, or one of the last scores."""
        if self.ledger.open is None:
            if self._waiting.versions:
                self.ledger.offer(Candidate(self._waiting.read(self._waiting.versions[0]).snapshot, self._plan))
            elif self._training_is_over and (candidate := self._next_last_score()):
                self.ledger.offer(candidate)

    def _next_last_score(self) -> Candidate | None:
        """Return the next candidate to score after training, or None if the run has all its scores.

        The order is: the last version, a recheck of the best, the tiebreak, and the final plans for the best and the
        last.
        """
        saver = self.saver
        best = self.ledger.best
        last = saver.last
        if last and not (last.evaluation and best and last.evaluation.stage == best.stage):
            return Candidate(last.snapshot, self._plan)
        best_is_older = best and last and best.version != last.snapshot.version
        if best_is_older and self._rechecks.changeable and not self._best_is_current:
            return self._recheck()
        if tied := self._ties.next_unscored():
            return Candidate(tied.snapshot, self._plans[TIEBREAK], TIEBREAK)
        if winner := self._ties.winner():
            log.info(f"version {winner.snapshot.version} wins the tiebreak: {winner.scores[TIEBREAK].headline()}")
            saver.keep_best(winner)
            self.ledger.best = winner.evaluation
            self._best_is_current = True
            self._ties.clear()
        for checkpoint in filter(None, (saver.best, saver.last)):
            for name, plan in self.final_plans.items():
                if name in checkpoint.checks:
                    continue
                if plan != self._plan or checkpoint.evaluation is None:
                    return Candidate(checkpoint.snapshot, plan, name)
                saver.keep_check(name, Check(plan, checkpoint.evaluation))  # the selection plan is this very plan
        return None
