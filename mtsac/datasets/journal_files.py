"""One stored episode of an external task: an HDF5 file in Minari's layout, which is never changed."""

import logging
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from mtsac.datasets.hdf5 import writing_hdf5
from mtsac.errors import first_line
from mtsac.records.experience import Recording
from mtsac.store.files import replacing

log = logging.getLogger(__name__)

INDEX = "main_data.hdf5"  # Minari's main file, which only links to the episodes' files
_NAME = re.compile(r"(\d{9,})-(\d+)-([0-9a-f]{32})\.hdf5")
_BLOCK_BYTES = 2**24  # that are in memory at once
_STEP_ARRAYS = "actions", "rewards", "terminations", "truncations", "infos/corrected"


class DamagedFile(Exception):
    """An episode's file cannot be read, or is not as it was written."""


class Entry(NamedTuple):
    """What an episode's file name says."""

    number: int  # its place among all of the run's episodes
    steps: int
    id: str

    @property
    def file_name(self) -> str:
        return f"{self.number:09d}-{self.steps}-{self.id}.hdf5"


def list_episodes(folder: Path) -> list[Entry]:
    """List the episode files in a dataset's folder, oldest first. Warn of each that the index has, and that is gone."""
    names = {path.name for path in folder.glob("*.hdf5")}
    linked: list[str] = []
    with suppress(Exception), h5py.File(folder / INDEX, "r", locking=False) as index:  # it is only ever rebuilt
        linked = [index.get(key, getlink=True).filename for key in index]
    for name in sorted(set(linked) - names):
        warn_of_missing(folder / name)
    return sorted(Entry(int(found[1]), int(found[2]), found[3]) for found in map(_NAME.fullmatch, names) if found)


def warn_of_missing(path: Path) -> None:
    log.warning(f"the episode {path} is missing. The others are used.")


def write_episode(path: Path, recording: Recording, index: int) -> None:
    steps = len(recording.actions)
    is_last = np.arange(steps) == steps - 1
    arrays = {f"observations/{name}".removesuffix("/"): array for name, array in recording.observations.items()}
    arrays |= {"actions": recording.actions, "rewards": recording.rewards}
    arrays |= {"terminations": is_last & recording.terminated, "truncations": is_last & (not recording.terminated)}
    arrays["infos/corrected"] = np.append(False, recording.corrected)
    if recording.success is not None:
        arrays["infos/success"] = np.append(False, is_last & recording.success)
    with replacing(path) as file, writing_hdf5(file) as episode:
        checksum = 0
        for name, array in sorted(arrays.items()):
            dataset = episode.create_dataset(name, array.shape, array.dtype)
            for rows, block in _blocks(array):
                dataset[rows], checksum = block, zlib.crc32(block, checksum)
        version = -1 if recording.version is None else recording.version
        episode.attrs.update(id=index, total_steps=steps, purpose=recording.purpose, version=version, crc32=checksum)


def read_help(path: Path) -> tuple[str, int]:
    """Return an episode's purpose and its number of corrected steps. This checks only the file's structure."""
    with _opened(path) as episode:
        if missing := [name for name in ("observations", *_STEP_ARRAYS) if name not in episode]:
            raise ValueError(f"it has no '{missing[0]}'")
        return episode.attrs["purpose"], int(episode["infos/corrected"][:].sum())


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Return an episode's arrays and attributes, checked against its checksum. Large arrays are mapped, not read."""
    with _opened(path) as episode:
        names: list[str] = []
        episode.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
        arrays, checksum = {name: _mapped(path, episode[name]) for name in sorted(names)}, 0
        for array in arrays.values():
            for _, block in _blocks(array):
                checksum = zlib.crc32(block, checksum)
        if checksum != episode.attrs.get("crc32", checksum):  # format 3 has none
            raise ValueError("it does not match its checksum")
        return arrays, dict(episode.attrs)


def as_recording(arrays: dict[str, np.ndarray], attributes: dict[str, Any], entry: Entry, task: str) -> Recording:
    observed = (name for name in arrays if name.partition("/")[0] == "observations")
    return Recording(
        id=entry.id,
        task=task,
        purpose=attributes["purpose"],
        version=None if attributes["version"] < 0 else int(attributes["version"]),
        observations={name.partition("/")[2]: arrays[name] for name in observed},
        actions=arrays["actions"],
        rewards=arrays["rewards"],
        corrected=arrays["infos/corrected"][1:],
        terminated=bool(arrays["terminations"][-1]),
        success=bool(arrays["infos/success"][-1]) if "infos/success" in arrays else None,
    )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with h5py.File(path, "r", locking=False) as episode:
            yield episode
    except (MemoryError, PermissionError):  # which say nothing of the file's content
        raise
    except Exception as error:  # damage can surface as nearly anything in HDF5
        raise DamagedFile(first_line(error)) from None


def _mapped(path: Path, dataset: Any) -> np.ndarray:
    if dataset.nbytes < _BLOCK_BYTES:
        return np.asarray(dataset[:])
    return np.asarray(np.memmap(path, dataset.dtype, "r", dataset.id.get_offset(), dataset.shape))


def _blocks(array: np.ndarray) -> Iterator[tuple[slice, Any]]:
    rows = math.ceil(_BLOCK_BYTES / array[:1].nbytes)
    for first in range(0, len(array), rows):
        yield slice(first, first + rows), np.ascontiguousarray(array[first : first + rows])
