"""Checkpoints that wait for a score or for a tiebreak. They are files under resume/, so that they survive a stop."""

from collections.abc import Iterable
from pathlib import Path

from mtsac.store.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from mtsac.store.files import explain_write_errors
from mtsac.store.run_folder import RunFolder


class PendingCheckpoints:
    """The checkpoints in one subfolder of resume/, such as "waiting" or "tied", by version number."""

    def __init__(self, run_folder: RunFolder, name: str) -> None:
        self._run_folder = run_folder
        self._name = name

    @property
    def _folder(self) -> Path:
        return self._run_folder.resume / self._name

    @property
    def versions(self) -> list[int]:
        """The stored versions, oldest first."""
        return sorted(int(path.stem) for path in self._folder.glob("[0-9]*.safetensors"))

    @property
    def files(self) -> list[Path]:
        return list(map(self._file, self.versions))

    def put(self, checkpoint: Checkpoint) -> None:
        """Store a checkpoint, in place of any with the same version."""
        with explain_write_errors(self._folder):
            self._folder.mkdir(exist_ok=True)
        write_checkpoint(self._file(checkpoint.snapshot.version), checkpoint)

    def read(self, version: int) -> Checkpoint:
        return read_checkpoint(self._file(version))

    def remove(self, versions: Iterable[int]) -> None:
        for version in versions:
            self._file(version).unlink(missing_ok=True)

    def _file(self, version: int) -> Path:
        return self._folder / f"{version}.safetensors"
