"""A folder of checkpoints that are named by their version, and needed only for a while."""

from collections.abc import Callable, Collection
from pathlib import Path

from mtsac.store.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from mtsac.store.files import explained


class Shelf:
    def __init__(self, locate: Callable[[], Path]) -> None:
        self._locate = locate  # a run's folder may move
        self.versions = sorted(int(path.stem) for path in locate().glob("[0-9]*.safetensors"))

    def put(self, checkpoint: Checkpoint) -> None:
        with explained(self._locate()):
            self._locate().mkdir(exist_ok=True)
        write_checkpoint(self._file(checkpoint.snapshot.version), checkpoint)
        self.versions = sorted({*self.versions, checkpoint.snapshot.version})

    def read(self, version: int) -> Checkpoint:
        return read_checkpoint(self._file(version))

    def remove(self, versions: Collection[int]) -> None:
        for version in set(versions) & set(self.versions):
            self._file(version).unlink(missing_ok=True)
            self.versions.remove(version)

    def _file(self, version: int) -> Path:
        return self._locate() / f"{version}.safetensors"
