"""The checkpoints and logs that a run folder held when it was opened, checked against each other."""

from pathlib import Path

import msgspec

from mtsac.errors import InputError
from mtsac.records.scores import Evaluation, find_better
from mtsac.store import logs
from mtsac.store.checkpoint import Checkpoint, read_checkpoint
from mtsac.store.run_folder import RunFolder


class History:
    """What earlier starts of a run have scored and logged.

    `retired_version` is the highest version number among scores that have been moved out of the folder.
    """

    def __init__(self, folder: RunFolder, retired_version: int = -1) -> None:
        self._folder = folder
        self._retired_version = retired_version
        self.best = _read_if_present(folder.best)
        self.final = _read_if_present(folder.final)
        self.top = {path.name: read_checkpoint(path).evaluation for path in folder.top_files()}
        self._metrics = logs.read_rows(folder.metrics)

        # A checkpoint's score may be missing from the log: the run was killed between the two writes, or the log lost.
        logged = folder.read_evaluations()
        in_checkpoints = [checkpoint.evaluation for checkpoint in (self.best, self.final) if checkpoint]
        missing = {_log_order(score): score for score in (*in_checkpoints, *self.top.values()) if score}
        for score in logged:
            missing.pop(_log_order(score), None)
        self.evaluations = sorted([*logged, *missing.values()], key=_log_order)

    @property
    def is_empty(self) -> bool:
        """Whether the run has not yet scored a version, ended, or made an update."""
        return not (self.evaluations or self.final or any(row.get("updates") for row in self._metrics))

    @property
    def latest(self) -> Evaluation | None:
        """The score of the newest version that has one."""
        return self.evaluations[-1] if self.evaluations else None

    @property
    def highest_version(self) -> int:
        """The highest version number in any file, or -1 if there is none."""
        versions = [self._retired_version]
        versions += [score.version for score in self.evaluations]
        versions += [row.get("version", -1) for row in self._metrics]
        if self.final:
            versions.append(self.final.snapshot.version)
        return int(max(versions))

    def require_best(self) -> None:
        """Refuse a run that has lost its best checkpoint. Training on would save a worse version as the best."""
        best = self.best
        if not self.evaluations:
            return
        if best and best.evaluation and not find_better(best.evaluation, self.evaluations, best.plan):
            return
        raise InputError(
            f"{self._folder.best} is {'not the best that this run scored' if best else 'missing'}. Nothing was "
            "changed. Put it back, or use a new --run-dir with --init-from and another of the run's checkpoints."
        )

    def repair_logs(self, saved_at: float | None) -> None:
        """Rewrite the logs for a run that resumes from the state that it saved after `saved_at` seconds.

        Later metrics describe training that is lost, and move to a file of their own. Later scores stay, because their
        checkpoints exist. With None, the metrics stay too.
        """
        logs.write_rows(self._folder.evaluations, msgspec.to_builtins(self.evaluations))
        if saved_at is None:
            return
        kept = []
        for row in self._metrics:
            if row.get("seconds", 0) <= saved_at + 1e-3:
                kept.append(row)
            else:
                logs.append_row(self._folder.path / logs.UNDONE_METRICS, row)
        logs.write_rows(self._folder.metrics, kept)


def _log_order(score: Evaluation) -> tuple[int, int]:
    return score.version, score.stage or 0


def _read_if_present(path: Path) -> Checkpoint | None:
    return read_checkpoint(path) if path.exists() else None
