"""What is scored next, and whether a score ends training."""

import logging
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence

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
from mtsac.store.pending import Pending
from mtsac.store.run_folder import RunFolder, StopCause
from mtsac.wire.messages import Score

log = logging.getLogger(__name__)

Outcomes = Mapping[int, Sequence[Outcome]]  # by task, in the plan's order

_RETURN_ROUNDING = 1e-3  # of a return, between evaluators on unlike CPUs
_STANDARD_ERRORS = 1.96


class Rechecks:
    def __init__(self, config: Config, changeable: Collection[int], repeatable: Collection[str]) -> None:
        self._config, self.changeable = config, sorted(changeable)
        self._exact = [task for task in self.changeable if config.task_names[task] in repeatable]

    def looks_harder(self, best: Evaluation, challenger: Outcomes) -> bool:
        """Return whether a challenger is clearly worse than the best on a task that does not repeat."""
        noisy = (task for task in self.changeable if task not in self._exact)
        return any(_distance(self._score(best, task), challenger[task]) < -_STANDARD_ERRORS for task in noisy)

    def choose_sample(self, best: Outcomes | None, challenger: Outcomes) -> dict[int, range]:
        """Choose the episodes for the best version to play again: in each task, where the challenger lost most.

        That is all of a task's episodes if the best's own are not known, or if a batch plays them together.
        """
        sample = {task: range(len(challenger[task])) for task in self._exact}
        for task in self._exact:
            if best and not self._config.tasks[task].vector:
                pairs = zip(best[task], challenger[task], strict=True)
                losses = [(bool(a.success) - bool(b.success), a.total_reward - b.total_reward) for a, b in pairs]
                sample[task] = range(worst := losses.index(max(losses)), worst + 1)
        return sample

    def sample_differs(self, best: Outcomes, sample: Mapping[int, range], again: Outcomes) -> bool:
        """Return whether the best version has played the sample otherwise."""
        return any(
            not _is_same(best[task][episode], outcome)
            for task, episodes in sample.items()
            for episode, outcome in zip(episodes, again[task], strict=True)
        )

    def changed_tasks(self, best: Evaluation, again: Evaluation, outcomes: Outcomes) -> list[str]:
        """Name the tasks on which the best version no longer earns its score."""
        return [
            self._config.task_names[task]
            for task in self.changeable
            if not self._score(best, task).same_as(self._score(again, task), _RETURN_ROUNDING)
            and (task in self._exact or abs(_distance(self._score(best, task), outcomes[task])) > _STANDARD_ERRORS)
        ]

    def _score(self, evaluation: Evaluation, task: int) -> TaskScore:
        return evaluation.all_tasks[self._config.task_names[task]]


def _is_same(one: Outcome, other: Outcome) -> bool:
    same_return = math.isclose(
        one.total_reward, other.total_reward, rel_tol=_RETURN_ROUNDING, abs_tol=_RETURN_ROUNDING / 1000
    )
    return same_return and one.success == other.success


def _distance(recorded: TaskScore, outcomes: Sequence[Outcome]) -> float:
    """Measure by how many standard errors these episodes are above a recorded score of as many episodes."""
    success = statistics.fmean(bool(outcome.success) for outcome in outcomes)
    if gain := success - (recorded.success or 0.0):
        pooled = success - gain / 2
        variance = 0.0 if abs(gain) == 1 else pooled * (1 - pooled)  # all against none counts, however few they are
    else:
        returns = [outcome.total_reward for outcome in outcomes]
        gain = statistics.fmean(returns) - recorded.mean_return
        variance = statistics.variance(returns) if len(returns) > 1 else 0.0
    return gain / max(math.sqrt(2 * variance / len(outcomes)), _RETURN_ROUNDING * abs(gain), 1e-9)


_ROUNDING = 1e-9
_RECHECK = "repeated"  # the best version plays its own plan again, to show whether the tasks have changed

OnScore = Callable[[Evaluation], object]


class Scoring:
    """`stop_cause` is set once a score has asked for training to end."""

    def __init__(
        self, tasks: TaskSet, repeatable: Collection[str], folder: RunFolder, history: History, on_score: OnScore
    ) -> None:
        """`repeatable` names the tasks in which a seed decides everything."""
        self._config, self._on_score, origin = tasks.config, on_score, tasks.origin
        self._goal = None if (goal := self._config.train.stop_at) is None else goal - _ROUNDING
        earlier = history.best or history.final  # whose plan stays, so that all of a run's scores compare
        self._plan = earlier.plan if earlier else tasks.selection_plan(origin.demonstrated_seeds)
        plans = tasks.plans(origin.demonstrated_seeds)
        self._plans = {name: replace(plan, seed_bits=self._plan.seed_bits) for name, plan in plans.items()}
        self.final_plans = {name: self._plans[name] for name in tasks.final_plans(origin.demonstrated_seeds)}
        self.saver = Saver(self._config, self._plan, origin, folder, history)
        best = history.best.evaluation if history.best else None
        self.ledger = Ledger(self._config, best)
        self._waiting, self._ties = Pending(folder, "waiting"), Ties(Pending(folder, "tied"), history.best)
        self.stop_cause: StopCause | None = None
        self._skipped, self._concluding = 0, False
        self._paid_at = 0.0  # the step of training at which the last score is within `eval.step_share`
        self._rechecks = Rechecks(self._config, tasks.changeable(), repeatable)
        self._best_outcomes: Outcomes | None = None  # not known of a best that an earlier start has scored
        self._best_is_current = False  # it has played since training ended
        self._waiting.remove([row.version for row in history.evaluations])
        self._open_next()

    @property
    def is_confirming(self) -> bool:
        """The open score may end the run."""
        return bool(self.ledger.open and self.ledger.open.needs is not None)

    def fits_step_share(self, steps: int) -> bool:
        """What an open score costs is not known yet."""
        return self.ledger.open is None and steps >= self._paid_at

    def metrics(self) -> logs.Row:
        in_memory = {one.snapshot.version for one in (self.ledger.open, self.ledger.waiting) if one}
        return {"eval_backlog": len(in_memory | set(self._waiting.versions)), "skipped_candidates": self._skipped}

    def offer(self, snapshot: Snapshot) -> None:
        if not self._config.eval.episodes:
            return
        if self._config.eval.score_all:
            self._waiting.put(self.saver.checkpoint(snapshot))
            self._open_next()
        elif skipped := self.ledger.offer(Candidate(snapshot, self._plan)):
            self._skipped += 1
            log.info(f"scoring is behind: version {skipped.snapshot.version} is skipped for version {snapshot.version}")

    def save_last(self, snapshot: Snapshot) -> None:
        """As unscored, until its score is in. A version that has reached `train.stop_at` is the run's last instead."""
        reached = self.saver.best if self.stop_cause == "stop_at" else None
        self.saver.keep_last(reached or self.saver.checkpoint(snapshot))

    def begin_last_scores(self) -> None:
        """From here on, score all that the run still lacks."""
        last, latest = self.saver.last, self.saver.latest
        if last and latest and not last.evaluation and latest.version == last.snapshot.version:
            self.saver.keep_last(replace(last, evaluation=latest))  # it was killed between the row and the file
        self._concluding = self._config.eval.episodes > 0
        self._open_next()

    def record(self, score: Score) -> None:
        if (scored := self.ledger.record(score)) is None:
            return
        candidate, evaluation = scored.candidate, scored.evaluation
        if candidate.check == _RECHECK:
            self._judge_recheck(scored)
        elif evaluation is None:
            log.info(f"version {candidate.snapshot.version} cannot reach 'train.stop_at' under the official plan")
        elif candidate.check == TIEBREAK:
            self._ties.record(Check(candidate.plan, evaluation))
        elif candidate.check:
            self.saver.keep_check(candidate.check, Check(candidate.plan, evaluation))
            if not self._concluding:
                log.info(f"version {evaluation.version} under the official plan: {evaluation.headline()}")
                self._stop_if_reached(evaluation)
        else:
            if share := self._config.eval.step_share:  # checks are free, or a near miss would put the end off
                self._paid_at = evaluation.env_steps + scored.steps / share
            self._select(candidate.snapshot, evaluation)
            self._consider_recheck(evaluation, scored.outcomes)
        self._open_next()

    def _select(self, snapshot: Snapshot, evaluation: Evaluation) -> None:
        is_best, old_best = self.ledger.best is evaluation, self.saver.best
        self.saver.keep_score(snapshot, evaluation, is_best)
        self._waiting.remove([evaluation.version])
        if is_best and self.saver.best and self.final_plans and evaluation.success:
            self._ties.follow(old_best, self.saver.best)
        log.info(
            f"version {evaluation.version} ({evaluation.env_steps:,} steps, {evaluation.seconds:.0f} s): "
            f"{evaluation.headline()}{', the new best' if is_best else ''}"
            + f"; not trained: {evaluation.held_out_line()}"
            * bool(evaluation.held_out)
        )
        if self._on_score(evaluation):
            self.stop_cause = self.stop_cause or "on_score"
        if is_best and self._reaches(evaluation) and not (self._concluding or self.stop_cause):
            if official := self._plans.get("official"):
                self.ledger.put_first(Candidate(snapshot, official, "official", self._goal))
            else:
                self._stop_if_reached(evaluation)

    def _consider_recheck(self, challenger: Evaluation, outcomes: Outcomes) -> None:
        """A challenger may have lost only because a task has become harder. The end of a run has its own recheck."""
        best = self.ledger.best
        if best is challenger:
            self._best_outcomes, self._best_is_current = outcomes, self._concluding
        elif best and not (self._concluding or self.stop_cause):
            if self._rechecks.looks_harder(best, outcomes):
                self.ledger.put_first(self._recheck())
            elif sample := self._rechecks.choose_sample(self._best_outcomes, outcomes):
                self.ledger.put_first(self._recheck(sample if self._best_outcomes else None))

    def _recheck(self, sample: dict[int, range] | None = None) -> Candidate:
        assert self.saver.best
        return Candidate(self.saver.best.snapshot, self._plan, _RECHECK, sample=sample)

    def _judge_recheck(self, scored: Scored) -> None:
        """Begin a new stage if the best version no longer earns its score. No earlier score competes in it."""
        best, again, sample = self.ledger.best, scored.evaluation, scored.candidate.sample
        assert best
        if again is None:
            assert sample and self._best_outcomes
            if self._rechecks.sample_differs(self._best_outcomes, sample, scored.outcomes):
                self.ledger.put_first(self._recheck())
            return
        self._best_outcomes, self._best_is_current = scored.outcomes, self._concluding
        if changed := self._rechecks.changed_tasks(best, again, scored.outcomes):
            self.ledger.best = again = replace(again, stage=(best.stage or 0) + 1)
            self._ties.clear()
            self.saver.keep_score(scored.candidate.snapshot, again, is_best=True)
            log.info(
                f"{', '.join(map(repr, changed))} has changed: the best version, {best.version}, had "
                f"{best.headline()}, and now has {again.headline()}. Earlier scores no longer compete."
            )

    def _reaches(self, evaluation: Evaluation) -> bool:
        return self._goal is not None and not evaluation.unmeasured and evaluation.value >= self._goal

    def _stop_if_reached(self, evaluation: Evaluation) -> None:
        if self._reaches(evaluation):
            log.info(f"version {evaluation.version} has reached 'train.stop_at', so training ends")
            self.stop_cause = "stop_at"
            self.ledger.clear()  # later versions would take the place of the one that was confirmed
            self._waiting.remove(self._waiting.versions)
            self._ties.clear()

    def _open_next(self) -> None:
        if self.ledger.open is None:
            if self._waiting.versions:
                self.ledger.offer(Candidate(self._waiting.read(self._waiting.versions[0]).snapshot, self._plan))
            elif self._concluding and (candidate := self._still_lacking()):
                self.ledger.offer(candidate)

    def _still_lacking(self) -> Candidate | None:
        saver, best = self.saver, self.ledger.best
        if (last := saver.last) and not (last.evaluation and best and last.evaluation.stage == best.stage):
            return Candidate(last.snapshot, self._plan)
        is_older = best and last and best.version != last.snapshot.version
        if is_older and self._rechecks.changeable and not self._best_is_current:
            return self._recheck()
        if tied := self._ties.lacking():
            return Candidate(tied.snapshot, self._plans[TIEBREAK], TIEBREAK)
        if winner := self._ties.winner():
            log.info(f"version {winner.snapshot.version} wins the tiebreak: {winner.scores[TIEBREAK].headline()}")
            saver.keep_best(winner)
            self.ledger.best, self._best_is_current = winner.evaluation, True
            self._ties.clear()
        for held in filter(None, (saver.best, saver.last)):
            for name, plan in self.final_plans.items():
                if name in held.checks:
                    continue
                if plan != self._plan or held.evaluation is None:
                    return Candidate(held.snapshot, plan, name)
                saver.keep_check(name, Check(plan, held.evaluation))  # selection has run this very plan
        return None
