"""A folder of checkpoints that are named by their version, and needed only for a while."""

from collections.abc import Iterable
from pathlib import Path

from mtsac.store.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from mtsac.store.files import explained
from mtsac.store.run_folder import RunFolder


class Pending:
    def __init__(self, run: RunFolder, name: str) -> None:
        self._run, self._name = run, name

    @property
    def _folder(self) -> Path:
        return self._run.resume / self._name

    @property
    def versions(self) -> list[int]:
        return sorted(int(path.stem) for path in self._folder.glob("[0-9]*.safetensors"))

    @property
    def files(self) -> list[Path]:
        return list(map(self._file, self.versions))

    def put(self, checkpoint: Checkpoint) -> None:
        with explained(self._folder):
            self._folder.mkdir(exist_ok=True)
        write_checkpoint(self._file(checkpoint.snapshot.version), checkpoint)

    def read(self, version: int) -> Checkpoint:
        return read_checkpoint(self._file(version))

    def remove(self, versions: Iterable[int]) -> None:
        for version in versions:
            self._file(version).unlink(missing_ok=True)

    def _file(self, version: int) -> Path:
        return self._folder / f"{version}.safetensors"
