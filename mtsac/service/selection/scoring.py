"""Turns the ledger's verdicts into files. It is handed snapshots, and cannot reach the learner."""

import logging
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from mtsac.core.origin import Origin
from mtsac.core.scores import Evaluation
from mtsac.core.snapshot import Snapshot
from mtsac.machine import package_versions
from mtsac.service.history import History
from mtsac.service.selection.ledger import Candidate, Ledger
from mtsac.store import logs
from mtsac.store.checkpoint import Check, Checkpoint, write_checkpoint
from mtsac.store.run_folder import RunFolder
from mtsac.suites.task_set import TaskSet
from mtsac.wire.messages import Score

log = logging.getLogger(__name__)


class Scoring:
    def __init__(
        self, tasks: TaskSet, origin: Origin, folder: RunFolder, history: History, on_score: Callable[[logs.Row], None]
    ) -> None:
        self._config, self._origin, self._folder, self._on_score = tasks.config, origin, folder, on_score
        self._packages = package_versions() | origin.packages | origin.library_versions()
        self.best, self.latest, self._last, self._top = history.best, history.latest, history.final, dict(history.top)
        earlier = history.best or history.final
        self._plan = earlier.plan if earlier else tasks.selection_plan()  # so that all of a run's scores compare
        self.final_plans = {
            name: replace(plan, seed_bits=self._plan.seed_bits) for name, plan in tasks.final_plans().items()
        }
        self.ledger = Ledger(self._config.task_names, self.best.evaluation if self.best else None)
        self._skipped = 0

    def metrics(self) -> logs.Row:
        backlog = (self.ledger.open is not None) + (self.ledger.waiting is not None)
        return {"eval_backlog": backlog, "skipped_candidates": self._skipped}

    def offer(self, snapshot: Snapshot) -> None:
        if skipped := self.ledger.offer(Candidate(snapshot, self._plan)):
            self._skipped += 1
            log.info(f"scoring is behind: version {skipped.snapshot.version} is skipped for version {snapshot.version}")

    def save_last(self, snapshot: Snapshot) -> None:
        """As unscored. It is saved again when its score is in."""
        self._write_last(self._checkpoint(snapshot, None))

    def offer_last(self) -> None:
        assert self._last is not None
        if self._last.evaluation:
            return
        if self.latest and self.latest.version == self._last.snapshot.version:  # killed between its row and its file
            self._write_last(replace(self._last, evaluation=self.latest))
        else:
            self.offer(self._last.snapshot)

    def offer_checks(self) -> None:
        """The final scores that the best still lacks."""
        for name, plan in self.final_plans.items():
            if self.best is None or name in self.best.checks:
                continue
            if plan == self._plan and self.best.evaluation:
                self._add_check(name, Check(plan, self.best.evaluation))
            else:
                self.ledger.offer(Candidate(self.best.snapshot, plan, name))

    def record(self, score: Score) -> None:
        if (scored := self.ledger.record(score)) is None:
            return
        candidate, evaluation = scored.candidate, scored.evaluation
        if candidate.check:
            self._add_check(candidate.check, Check(candidate.plan, evaluation))
            return
        checkpoint = self._checkpoint(candidate.snapshot, evaluation)
        # Files first: a row can be rebuilt from its file, and not the other way round.
        if is_best := self.ledger.best is evaluation:
            write_checkpoint(self._folder.best, checkpoint)
            self.best = checkpoint
        logs.append_row(self._folder.evaluations, evaluation, durable=True)
        if self._last and evaluation.version == self._last.snapshot.version:
            self._write_last(checkpoint)
        self._keep_if_top(checkpoint, evaluation)
        self.latest = evaluation
        self._on_score(msgspec.to_builtins(evaluation))
        log.info(
            f"version {evaluation.version} ({evaluation.env_steps:,} steps, {evaluation.seconds:.0f} s): "
            f"{evaluation.headline()}{', the new best' if is_best else ''}"
        )

    def _checkpoint(self, snapshot: Snapshot, evaluation: Evaluation | None) -> Checkpoint:
        return Checkpoint(snapshot, evaluation, self._plan, self._config, self._packages, origin=self._origin)

    def _write_last(self, checkpoint: Checkpoint) -> None:
        write_checkpoint(self._folder.final, checkpoint)
        self._last = checkpoint

    def _add_check(self, name: str, check: Check) -> None:
        assert self.best is not None
        self.best = replace(self.best, checks=self.best.checks | {name: check})
        write_checkpoint(self._folder.best, self.best)

    def _keep_if_top(self, checkpoint: Checkpoint, evaluation: Evaluation) -> None:
        if not (count := self._config.eval.keep_top):
            return
        new = f"version-{evaluation.version}.safetensors"
        self._top[new] = evaluation
        ranked = sorted(self._top, key=self._rank, reverse=True)
        if new in ranked[:count]:
            self._folder.top.mkdir(exist_ok=True)
            write_checkpoint(self._folder.top / new, checkpoint)
        for name in ranked[count:]:
            (self._folder.top / name).unlink(missing_ok=True)
            del self._top[name]

    def _rank(self, name: str) -> tuple[float, ...]:
        evaluation = self._top[name]
        return evaluation.rank(self._plan) if evaluation else ()
