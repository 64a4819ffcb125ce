"""Reads .npz files. A file holds one episode, or many end to end."""

import functools
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from mtsac.datasets.columns import Column, Columns
from mtsac.datasets.flat_files import Aliases, split_file
from mtsac.datasets.stored import Listing, StoredEpisode, as_text, reading, visible_files

PATTERN = "*.[nN][pP][zZ]"
_DRQ_KEYS = {"observation", "action", "reward", "discount"}


def list_npz(path: Path, aliases: Aliases) -> Listing:
    """List the episodes of one file, or of all files in a folder."""
    archives = _Archives()
    episodes = []
    for file in visible_files(path, PATTERN) if path.is_dir() else [path]:
        with reading(file):
            episodes += _list_file(file, archives, aliases)
    return Listing(".npz", episodes)


def _list_file(file: Path, archives: "_Archives", aliases: Aliases) -> list[StoredEpisode]:
    with archives.open(file) as columns:
        facts: dict[str, Any] = {"id": file.name}
        if "fps" in columns and columns["fps"].shape == (1,):
            facts["fps"] = float(columns["fps"].read(slice(1))[0])
        if "task" in columns and columns["task"].shape == (1,) and archives.holds_text("task"):
            facts["task"] = as_text(columns["task"].read(slice(1))[0])
        if columns.keys() == _DRQ_KEYS and _begins_with_a_dummy_action(columns):
            facts["observed"] = "after"
        return split_file(columns, functools.partial(archives.open, file), str(file), aliases, **facts)


def _begins_with_a_dummy_action(columns: Columns) -> bool:
    """Return whether the first row is a reset with an action of zeros, which is how DrQ-v2 stores an episode."""
    if len({column.shape[0] for column in columns.values()}) > 1:
        return False
    return not (columns["action"].read(slice(1)).any() or columns["reward"].read(slice(1)).any())


class _Archives:
    """Opens the files of one dataset. It keeps the latest file's arrays, which can only be read whole."""

    def __init__(self) -> None:
        self._file: Path | None = None
        self._headers: dict[str, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        self._arrays: dict[str, np.ndarray] = {}

    @contextmanager
    def open(self, file: Path) -> Iterator[Columns]:
        with zipfile.ZipFile(file) as archive:
            if file != self._file:
                self._headers, self._arrays, self._file = _read_headers(archive), {}, file
            yield {
                key: Column(shape or (1,), functools.partial(self._read, archive, key), dtype.kind in "biuf")
                for key, (shape, dtype) in self._headers.items()
            }

    def holds_text(self, key: str) -> bool:
        return self._headers[key][1].kind in "US"

    def _read(self, archive: zipfile.ZipFile, key: str, rows: slice) -> np.ndarray:
        if key not in self._arrays:
            with archive.open(f"{key}.npy") as member:
                self._arrays[key] = np.atleast_1d(npy.read_array(member, allow_pickle=False))
        return self._arrays[key][rows].copy()  # the user may write into an episode


def _read_headers(archive: zipfile.ZipFile) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
    """Read each array's shape and type. Refuse an array that is larger than its place in the archive."""
    headers = {}
    for entry in archive.infolist():
        key = entry.filename.removesuffix(".npy")
        if key == entry.filename or Path(key).name.startswith("."):
            continue
        with archive.open(entry) as member:
            shape, dtype = _read_header(member)
        if not dtype.hasobject and math.prod(length or 1 for length in shape) * dtype.itemsize > entry.file_size:
            raise ValueError(f"'{key}' declares the shape {list(shape)}, which is more than the file holds")
        headers[key] = shape, dtype
    return headers


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(member)
    return shape, dtype
