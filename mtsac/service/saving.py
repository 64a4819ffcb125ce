"""Turns the ledger's verdicts into files. It is handed snapshots, and cannot reach the learner."""

from collections.abc import Iterable

from msgspec.structs import replace

from mtsac.machine import package_versions
from mtsac.records.origin import Assistance, Origin
from mtsac.records.scores import TIEBREAK, Evaluation, Plan
from mtsac.records.snapshot import Snapshot
from mtsac.settings.schema import Config
from mtsac.store import logs
from mtsac.store.checkpoint import Check, Checkpoint, write_checkpoint
from mtsac.store.history import History
from mtsac.store.pending import Pending
from mtsac.store.run_folder import RunFolder


class Saver:
    def __init__(self, config: Config, plan: Plan, origin: Origin, folder: RunFolder, history: History) -> None:
        self._config, self._plan, self._origin, self._folder = config, plan, origin, folder
        self._packages = package_versions() | origin.packages | origin.library_versions()
        self.best, self.last, self.latest = history.best, history.final, history.latest
        self._top = dict(history.top)

    def add_given(self, given: Iterable[Assistance]) -> None:
        """Name this help in each checkpoint from now on."""
        self._origin = self._origin.with_given(given)

    def checkpoint(self, snapshot: Snapshot, evaluation: Evaluation | None = None) -> Checkpoint:
        return Checkpoint(snapshot, evaluation, self._plan, self._config, self._packages, origin=self._origin)

    def keep_last(self, checkpoint: Checkpoint) -> None:
        write_checkpoint(self._folder.final, checkpoint)
        self.last = checkpoint

    def keep_score(self, snapshot: Snapshot, evaluation: Evaluation, is_best: bool) -> None:
        checkpoint = self.checkpoint(snapshot, evaluation)
        # Files first: a row can be rebuilt from its file, and not the other way round.
        if is_best:
            self.keep_best(checkpoint)
        logs.append_row(self._folder.evaluations, evaluation, durable=True)
        if self.last and self.last.snapshot.version == snapshot.version:
            self.keep_last(checkpoint)
        self._keep_if_top(checkpoint, evaluation)
        if self.latest is None or evaluation.version >= self.latest.version:  # and not the best, scored again
            self.latest = evaluation

    def keep_check(self, name: str, check: Check) -> None:
        """In the best and the last, where they are that version."""
        for held, keep in ((self.best, self.keep_best), (self.last, self.keep_last)):
            if held and held.snapshot.version == check.evaluation.version:
                keep(replace(held, checks=held.checks | {name: check}))

    def keep_best(self, checkpoint: Checkpoint) -> None:
        write_checkpoint(self._folder.best, checkpoint)
        self.best = checkpoint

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


KEPT = 3


class Ties:
    """They are files, so that they outlast a stop. The best is among them once it has a rival."""

    def __init__(self, pending: Pending, best: Checkpoint | None) -> None:
        self._pending = pending
        if not (best and best.snapshot.version in pending.versions):  # they are rivals of an earlier best
            self.clear()

    def follow(self, old: Checkpoint | None, best: Checkpoint) -> None:
        """Call with each new best."""
        if old and old.evaluation and best.evaluation and best.evaluation.ties_with(old.evaluation, best.plan):
            self._pending.put(old)
            self._pending.put(best)
            self._pending.remove(self._pending.versions[:-KEPT])
        else:
            self.clear()

    def lacking(self) -> Checkpoint | None:
        """One that the tiebreak has not scored yet."""
        return next((one for one in self._all() if TIEBREAK not in one.checks), None)

    def record(self, check: Check) -> None:
        for tied in self._all():
            if tied.snapshot.version == check.evaluation.version:
                self._pending.put(replace(tied, checks=tied.checks | {TIEBREAK: check}))

    def winner(self) -> Checkpoint | None:
        """Once none is lacking."""
        return max(self._all(), key=lambda one: one.checks[TIEBREAK].evaluation.rank(one.plan), default=None)

    def clear(self) -> None:
        self._pending.remove(self._pending.versions)

    def _all(self) -> list[Checkpoint]:
        return [self._pending.read(version) for version in self._pending.versions]
