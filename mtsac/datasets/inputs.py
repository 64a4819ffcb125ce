"""Hashes the files that a config names, so that a sweep can tell that all of its runs were given the same."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mtsac.datasets.readers import Dataset, require_datasets
from mtsac.errors import InputError
from mtsac.settings import privacy
from mtsac.settings.schema import Config
from mtsac.store.checkpoint import read_checkpoint


class InputHashes:
    """Each file is read once, however many runs name it."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}

    def of(self, config: Config) -> dict[str, str]:
        """Hash the demonstrations, the teacher, the base and the starting policy, by their paths in `run.json`."""
        datasets = {source.path: _hash_datasets for source in config.demonstrations if source.path}
        policies = config.train.teacher, config.train.init_from, config.policy.base
        checkpoints = {path: _hash_policy for path in policies if path}
        hashes = {}
        for path, hash_of in (datasets | checkpoints).items():
            with suppress(InputError, OSError):  # a run that needs it says what is wrong with it
                if path not in self._known:
                    self._known[path] = hash_of(Path(path).expanduser())
                hashes[privacy.scrub(path)] = self._known[path]
        return hashes

    def find_changed(self, config: Config, recorded: Mapping[str, str]) -> str | None:
        """Name an input whose content is not the recorded one, if there is any."""
        hashes = self.of(config) if recorded else {}
        return next((path for path, found in hashes.items() if recorded.get(path, found) != found), None)


def _hash_policy(path: Path) -> str:
    if path.suffix.lower() == ".onnx":
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return read_checkpoint(path).snapshot.digest


def _hash_datasets(path: Path) -> str:
    digest = hashlib.sha256()
    for dataset in require_datasets(path):
        digest.update(dataset.name.encode(errors="replace"))
        for file in _files_of(dataset):
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()


def _files_of(dataset: Dataset) -> list[Path]:
    if dataset.path.is_file():
        return [dataset.path]
    found = dataset.path.glob("*.[nN][pP][zZ]") if dataset.kind == ".npz" else dataset.path.rglob("*")
    visible = (file for file in found if not any(part[0] == "." for part in file.relative_to(dataset.path).parts))
    return sorted(filter(Path.is_file, visible))
