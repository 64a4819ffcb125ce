"""Writes a run's checkpoints and its log of scores.

This module is handed snapshots and cannot reach the learner. So a file holds exactly the weights that were scored.
"""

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
from mtsac.store.pending import PendingCheckpoints
from mtsac.store.run_folder import RunFolder

MAX_TIED = 3  # the most recent tied checkpoints that take part in the tiebreak


class Saver:
    """Keeps the best, the last and the top checkpoints on disk.

    `best` and `last` are checkpoints. `latest` is the score of the newest version that has been scored.
    """

    def __init__(self, config: Config, plan: Plan, origin: Origin, folder: RunFolder, history: History) -> None:
        self._config = config
        self._plan = plan
        self._origin = origin
        self._folder = folder
        self._packages = package_versions() | origin.packages | origin.library_versions()
        self.best = history.best
        self.last = history.final
        self.latest = history.latest
        self._top = dict(history.top)

    def add_given(self, given: Iterable[Assistance]) -> None:
        """Record this help, such as demonstrations, in each checkpoint from now on."""
        self._origin = self._origin.with_given(given)

    def checkpoint(self, snapshot: Snapshot, evaluation: Evaluation | None = None) -> Checkpoint:
        return Checkpoint(snapshot, evaluation, self._plan, self._config, self._packages, origin=self._origin)

    def keep_last(self, checkpoint: Checkpoint) -> None:
        write_checkpoint(self._folder.final, checkpoint)
        self.last = checkpoint

    def keep_score(self, snapshot: Snapshot, evaluation: Evaluation, is_best: bool) -> None:
        """Log a selection score, and write each checkpoint file that it changes."""
        checkpoint = self.checkpoint(snapshot, evaluation)
        # The best file is written first. A lost row can be rebuilt from the file, but a file cannot be from its row.
        if is_best:
            self.keep_best(checkpoint)
        logs.append_row(self._folder.evaluations, evaluation, durable=True)
        if self.last and self.last.snapshot.version == snapshot.version:
            self.keep_last(checkpoint)
        self._keep_if_top(checkpoint, evaluation)
        # A recheck of the best is not the latest score.
        if self.latest is None or evaluation.version >= self.latest.version:
            self.latest = evaluation

    def keep_check(self, name: str, check: Check) -> None:
        """Add a further score to the best and the last checkpoint, if they hold the version that earned it."""
        for checkpoint, keep in ((self.best, self.keep_best), (self.last, self.keep_last)):
            if checkpoint and checkpoint.snapshot.version == check.evaluation.version:
                keep(replace(checkpoint, checks=checkpoint.checks | {name: check}))

    def keep_best(self, checkpoint: Checkpoint) -> None:
        write_checkpoint(self._folder.best, checkpoint)
        self.best = checkpoint

    def _keep_if_top(self, checkpoint: Checkpoint, evaluation: Evaluation) -> None:
        """Keep the checkpoint in top/ if it is among the `eval.keep_top` best, and delete any that drop out."""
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


class Ties:
    """The checkpoints whose selection scores tie with the best. A tiebreak chooses between them after training.

    They are stored as files, so that they outlast a stop. The best checkpoint is among them as soon as it has a rival.
    """

    def __init__(self, pending: PendingCheckpoints, best: Checkpoint | None) -> None:
        self._pending = pending
        if not (best and best.snapshot.version in pending.versions):  # the files tied with an earlier best
            self.clear()

    def note_new_best(self, old: Checkpoint | None, best: Checkpoint) -> None:
        """Keep the old and the new best if their scores tie. Otherwise drop all earlier ties."""
        if old and old.evaluation and best.evaluation and best.evaluation.ties_with(old.evaluation, best.plan):
            self._pending.put(old)
            self._pending.put(best)
            self._pending.remove(self._pending.versions[:-MAX_TIED])
        else:
            self.clear()

    def next_unscored(self) -> Checkpoint | None:
        """Return a tied checkpoint that has no tiebreak score yet, if there is any."""
        return next((tied for tied in self._all() if TIEBREAK not in tied.checks), None)

    def record(self, check: Check) -> None:
        """Store a tiebreak score with its checkpoint."""
        for tied in self._all():
            if tied.snapshot.version == check.evaluation.version:
                self._pending.put(replace(tied, checks=tied.checks | {TIEBREAK: check}))

    def winner(self) -> Checkpoint | None:
        """Return the best of the tied checkpoints. Call this after all of them are scored."""
        return max(self._all(), key=lambda tied: tied.checks[TIEBREAK].evaluation.rank(tied.plan), default=None)

    def clear(self) -> None:
        self._pending.remove(self._pending.versions)

    def _all(self) -> list[Checkpoint]:
        return [self._pending.read(version) for version in self._pending.versions]
