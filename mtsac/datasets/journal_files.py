"""Writes and reads the file of one stored episode of an external task.

The file is HDF5, and holds what Minari keeps in one episode's group. It is never changed once it is written.
"""

import json
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from mtsac.datasets import minari
from mtsac.datasets.columns import nested_actions
from mtsac.datasets.hdf5 import writing_hdf5
from mtsac.errors import first_line
from mtsac.records.experience import Recording
from mtsac.spaces.action_tree import ActionTree, join_parts
from mtsac.store.files import replacing

log = logging.getLogger(__name__)

INDEX = minari.MAIN_FILE  # in a run's dataset, Minari's main file only links to the episodes' files
_NAME = re.compile(r"(\d{9,})-(\d+)-([0-9a-f]{32})\.hdf5")
_STEP_ARRAYS = "actions", "rewards", "terminations", "infos/corrected"


class DamagedFile(Exception):
    """An episode's file cannot be read, or is not as it was written."""


class Entry(NamedTuple):
    """What the name of an episode's file says."""

    number: int  # the episode's place among those of all of the run's tasks
    steps: int
    id: str

    @property
    def file_name(self) -> str:
        return f"{self.number:09d}-{self.steps}-{self.id}.hdf5"


def list_episodes(folder: Path) -> list[Entry]:
    """List the episode files in a dataset's folder, oldest first. Warn of each file that only the index still has."""
    names = {path.name for path in folder.glob("*.hdf5")}
    linked: list[str] = []
    with suppress(Exception), h5py.File(folder / INDEX, "r", locking=False) as index:  # a damaged index is rebuilt
        linked = [index.get(key, getlink=True).filename for key in index]
    for name in sorted(set(linked) - names):
        warn_of_missing(folder / name)
    matches = filter(None, map(_NAME.fullmatch, names))
    return sorted(Entry(int(match[1]), int(match[2]), match[3]) for match in matches)


def warn_of_missing(path: Path) -> None:
    log.warning(f"the episode {path} is missing. The others are used.")


def write_episode(path: Path, recording: Recording, number_in_dataset: int, tree: ActionTree) -> None:
    """Write an episode's file, whole or not at all."""
    steps = len(recording.actions)
    infos = {"corrected": recording.corrected}
    if recording.success is not None:
        infos["success"] = (np.arange(steps) == steps - 1) & recording.success
    stored = (
        recording.episode.replace(actions=tree.unflatten(recording.actions)) if tree.is_mixed else recording.episode
    )
    with replacing(path) as file, writing_hdf5(file) as episode:
        minari.fill_group(episode, minari.arrays_of(stored, infos), number_in_dataset)
        episode.attrs.update(purpose=recording.purpose, version=-1 if recording.version is None else recording.version)
        if recording.info:
            episode.attrs["info"] = json.dumps(recording.info)


def read_episode(path: Path, entry: Entry, task: str) -> Recording:
    """Read an episode, and check it against its checksum. Large arrays are mapped from the file, and not copied."""
    with _opened(path) as episode:
        arrays = {name: _mapped(path, episode[name]) for name in _array_names(episode)}
        checksum = 0
        for array in arrays.values():
            for _, block in minari.blocks_of(array):
                checksum = zlib.crc32(block, checksum)
        if checksum != episode.attrs.get("crc32", checksum):  # format 3 has no checksum
            raise ValueError("it does not match its checksum")
        return _as_recording(arrays, episode.attrs, entry, task)


def read_without_observations(path: Path, entry: Entry, task: str) -> Recording:
    """Read all of an episode but its observations. This is quick, and checks only the file's structure."""
    with _opened(path) as episode:
        if missing := [name for name in ("observations", *_STEP_ARRAYS) if name not in episode]:
            raise ValueError(f"it has no '{missing[0]}'")
        arrays = {name: episode[name][:] for name in _array_names(episode) if not name.startswith("observations")}
        return _as_recording(arrays, episode.attrs, entry, task)


def read_actions(path: Path) -> Any:
    """Read an episode's actions in the task's own structure. A `Recording` has them flat."""
    with _opened(path) as episode:
        return _actions_in({name: episode[name][:] for name in _array_names(episode) if name.startswith("actions")})


def _array_names(episode: Any) -> list[str]:
    names: list[str] = []
    episode.visititems(lambda name, item: names.append(name) if isinstance(item, h5py.Dataset) else None)
    return sorted(names)


def _actions_in(arrays: minari.Arrays) -> Any:
    return nested_actions(
        {name.partition("/")[2]: arrays[name] for name in arrays if name.partition("/")[0] == "actions"}
    )


def _as_recording(arrays: minari.Arrays, attributes: Any, entry: Entry, task: str) -> Recording:
    observed = [name for name in arrays if name.partition("/")[0] == "observations"]
    version = int(attributes["version"])
    return Recording(
        id=entry.id,
        task=task,
        purpose=attributes["purpose"],
        version=None if version < 0 else version,
        observations={name.partition("/")[2]: arrays[name] for name in observed},
        actions=join_parts(_actions_in(arrays)),
        base_actions=arrays[minari.BASE_ACTIONS][1:] if minari.BASE_ACTIONS in arrays else None,
        rewards=arrays["rewards"],
        corrected=arrays["infos/corrected"][1:],
        terminated=bool(arrays["terminations"][-1]),
        success=bool(arrays["infos/success"][-1]) if "infos/success" in arrays else None,
        info=dict(json.loads(attributes.get("info", "{}"))),
    )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """Open an episode's file. Any error in the block is blamed on the file."""
    try:
        with h5py.File(path, "r", locking=False) as episode:
            yield episode
    except (MemoryError, PermissionError):  # these say nothing of the file's content
        raise
    except Exception as error:  # damage can surface as nearly anything in HDF5
        raise DamagedFile(first_line(error)) from None


def _mapped(path: Path, dataset: Any) -> np.ndarray:
    if dataset.nbytes < minari.BLOCK_BYTES:
        return np.asarray(dataset[:])
    return np.asarray(np.memmap(path, dataset.dtype, "r", dataset.id.get_offset(), dataset.shape))
