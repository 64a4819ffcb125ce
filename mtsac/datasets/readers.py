"""One reader for each format. Each gives an episode's columns under its file's names, and unpickles nothing."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mtsac.errors import InputError, MtsacError, first_line, require_extra

log = logging.getLogger(__name__)

Columns = dict[str, Any]  # arrays, or what `np.asarray` reads them from
Episodes = Iterator[tuple[str, Columns]]
_DEPTH = 4  # of the folders that are searched


class Dataset(NamedTuple):
    path: Path
    format: str
    name: str  # of its task, as far as it says
    reader: Callable[[Path], Episodes]

    def episodes(self) -> Episodes:
        """Each with where it is. Its columns can be read until the next is taken."""
        try:
            for where, columns in self.reader(self.path):
                yield f"{self.path}, {where}", columns
        except (MtsacError, MemoryError):
            raise
        except Exception as error:  # a damaged file can surface as nearly anything in these libraries
            raise InputError(f"{self.path}: cannot read it as {self.format} ({first_line(error)}).") from None


def find_datasets(path: Path, depth: int = _DEPTH) -> list[Dataset]:
    """The one at `path`, or those in the folders below it."""
    if (path / "data" / "metadata.json").is_file():
        return find_datasets(path / "data")
    if (path / "metadata.json").is_file() and "data_format" in (facts := _json(path / "metadata.json")):
        reader = _journal if any(path.glob("[0-9]*-*-*.hdf5")) else _minari
        return [Dataset(path, "Minari", facts.get("task") or path.absolute().parents[1].name, reader)]
    if (path / "meta" / "info.json").is_file():
        return [Dataset(path, "LeRobot", path.name, _lerobot)]
    if (path / "run.json").exists():
        return find_datasets(path / "episodes")
    if path.is_dir():
        found = [Dataset(path, ".npz", path.name, _npz)] if _files(path, ".npz") else []
        children = [child for child in _files(path, "") if depth and (child.is_dir() or child.suffix != ".npz")]
        return found + [dataset for child in children for dataset in find_datasets(child, depth - 1)]
    if path.name == "main_data.hdf5" and (path.parent / "metadata.json").is_file():
        return find_datasets(path.parent)
    kinds = {".npz": (".npz", _npz), ".hdf5": ("robomimic", _robomimic), ".h5": ("robomimic", _robomimic)}
    kind = kinds.get(path.suffix.lower())
    return [Dataset(path, kind[0], path.stem, kind[1])] if kind and path.exists() else []


def require_datasets(path: Path) -> list[Dataset]:
    if found := find_datasets(path):
        return found
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    raise InputError(
        f"{path} holds no Minari, LeRobot, robomimic or .npz dataset. Pickles are never read: they run code."
    )


def _npz(path: Path) -> Episodes:
    for file in _files(path, ".npz") if path.is_dir() else [path]:
        try:
            with np.load(file, allow_pickle=False) as arrays:
                columns = dict(arrays)
        except Exception as error:
            raise InputError(f"{file}: cannot read it as plain arrays ({first_line(error)}).") from None
        yield file.name, columns


def _minari(path: Path) -> Episodes:
    from minari.dataset.minari_storage import MinariStorage

    if not {"observation_space", "action_space"} <= _json(path / "metadata.json").keys():
        raise InputError(f"{path} does not state its spaces, so Minari would run the code that it names to find them.")
    storage = MinariStorage.read(path)
    for episode in storage.get_episodes(range(storage.total_episodes)):
        yield f"episode {episode.pop('id')}", dict(_leaves(episode))


def _journal(path: Path) -> Episodes:
    """Read a run's own episodes file by file, so that a damaged or deleted one costs no other."""
    from mtsac.datasets.journal_files import DamagedFile, as_recording, list_episodes, read_arrays

    for number, entry in enumerate(list_episodes(path)):
        try:
            columns, attributes = read_arrays(path / entry.file_name)
        except DamagedFile as error:
            log.warning(f"the episode {path / entry.file_name} is damaged ({error}). The others are used.")
        else:
            yield f"episode {number}", columns | {"expert": as_recording(columns, attributes, entry, "").episode.expert}


def _robomimic(path: Path) -> Episodes:
    import h5py

    with h5py.File(path, "r") as file:
        for name in sorted(file["data"], key=_in_natural_order):
            yield name, dict(_leaves(file["data"][name]))


def _lerobot(path: Path) -> Episodes:
    require_extra("a LeRobot dataset", "pyarrow", "lerobot")
    from mtsac.datasets import lerobot

    return lerobot.episodes(path, _json(path / "meta" / "info.json"))


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{path}/{key}".lstrip("/"))
    elif value is not None:
        yield path, value


def _files(folder: Path, suffix: str) -> list[Path]:
    """Without the hidden ones, such as those that macOS adds to an archive."""
    found = (path for path in folder.iterdir() if path.name.lower().endswith(suffix) and not path.name.startswith("."))
    return sorted(found, key=lambda path: _in_natural_order(path.name))


def _in_natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(12), name)


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: cannot read it ({error}).") from None
