"""A folder of checkpoints that are named by their version, and needed only for a while."""

from collections.abc import Callable, Iterable
from pathlib import Path

from mtsac.store.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from mtsac.store.files import explained


class Shelf:
    def __init__(self, locate: Callable[[], Path]) -> None:
        self._locate = locate  # a run's folder may move

    @property
    def versions(self) -> list[int]:
        return sorted(int(path.stem) for path in self._locate().glob("[0-9]*.safetensors"))

    def put(self, checkpoint: Checkpoint) -> None:
        with explained(self._locate()):
            self._locate().mkdir(exist_ok=True)
        write_checkpoint(self._file(checkpoint.snapshot.version), checkpoint)

    def read(self, version: int) -> Checkpoint:
        return read_checkpoint(self._file(version))

    def remove(self, versions: Iterable[int]) -> None:
        for version in versions:
            self._file(version).unlink(missing_ok=True)

    def _file(self, version: int) -> Path:
        return self._locate() / f"{version}.safetensors"
