"""What a run's folder held when it was opened: its checkpoints and logs, held against one another."""

import logging
from pathlib import Path

import msgspec

from mtsac.errors import InputError
from mtsac.records.scores import Evaluation, outranked
from mtsac.store import logs
from mtsac.store.checkpoint import Checkpoint, read_checkpoint
from mtsac.store.run_folder import RunFolder

log = logging.getLogger(__name__)


class History:
    def __init__(self, folder: RunFolder, retired_version: int = -1) -> None:
        self._folder, self._retired_version = folder, retired_version
        self.best, self.final = _read_if_there(folder.best), _read_if_there(folder.final)
        self.top = {path.name: read_checkpoint(path).evaluation for path in folder.top.glob("version-*.safetensors")}
        self._metrics = logs.read_rows(folder.metrics)
        self.evaluations = folder.read_evaluations()
        # A row can be rebuilt from its file: the run was killed between the two, or the log was lost.
        in_files = [*(one.evaluation for one in (self.best, self.final) if one), *self.top.values()]
        logged = {(row.version, row.stage) for row in self.evaluations}
        rebuilt = {(row.version, row.stage): row for row in in_files if row and (row.version, row.stage) not in logged}
        self.evaluations = sorted([*self.evaluations, *rebuilt.values()], key=lambda row: (row.version, row.stage or 0))

    @property
    def is_empty(self) -> bool:
        return not (self.evaluations or self.final or any(row.get("updates") for row in self._metrics))

    @property
    def latest(self) -> Evaluation | None:
        return self.evaluations[-1] if self.evaluations else None

    @property
    def highest_version(self) -> int:
        """That any file names; -1 if none does."""
        versions = [*(row.version for row in self.evaluations), *(row.get("version", -1) for row in self._metrics)]
        return int(max([self._retired_version, *versions, self.final.snapshot.version if self.final else -1]))

    def require_best(self) -> None:
        """Without the best's weights, a worse version would take its name."""
        best = self.best
        if not self.evaluations or (
            best and best.evaluation and not outranked(best.evaluation, self.evaluations, best.plan)
        ):
            return
        raise InputError(
            f"{self._folder.best} is {'not the best that this run scored' if best else 'missing'}. Nothing was "
            "changed. Put it back, or use a new --run-dir with --init-from and another of the run's checkpoints."
        )

    def repair_logs(self, saved_at: float | None) -> None:
        """Metrics past the save tell of work that is lost, and move to a file of their own. Scores past it stand."""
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


def _read_if_there(path: Path) -> Checkpoint | None:
    return read_checkpoint(path) if path.exists() else None
