"""The two files that make a folder of episode files a Minari dataset: an index of links, and the metadata."""

import fcntl
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import h5py
import minari
from minari.serialization import serialize_space

from mtsac.datasets.hdf5 import writing_hdf5
from mtsac.datasets.journal_files import INDEX, Entry
from mtsac.datasets.minari import dataset_id
from mtsac.envs.external import spaces_of
from mtsac.settings.schema import External
from mtsac.store.files import explain_write_errors, write_file

_SPARE, _RETIRING = ".spare-index", ".retiring-index"


class Index:
    """Adding an episode costs the same however many there are, and a reader never meets a half-written index.

    There are two copies. The missing links are added to the spare one, and then the two change places.
    """

    def __init__(self, task: str, external: External) -> None:
        self._task, self._external = task, external
        self._metadata: bytes | None = None  # without its counts. An image's bounds make it slow to encode.
        self._published: int | None = None  # links in the index, if this process has written it
        self._in_spare: int | None = None

    def forget(self) -> None:
        """Build the index anew next time, because an episode has left the list."""
        self._published = self._in_spare = None

    def publish(self, folder: Path, entries: Sequence[Entry], total_steps: int) -> None:
        if len(entries) == self._published and (folder / INDEX).exists():
            return
        try:
            with explain_write_errors(folder / INDEX):
                try:
                    self._fill_spare(folder / _SPARE, entries)
                except (OSError, ValueError, RuntimeError):  # somebody has damaged it. A full disk fails again.
                    self.forget()
                    self._fill_spare(folder / _SPARE, entries)
                self._swap(folder, len(entries))
        except BaseException:
            self.forget()
            raise
        counts = b'{"total_episodes": %d, "total_steps": %d, ' % (len(entries), total_steps)
        write_file(folder / "metadata.json", counts + self._encode_metadata()[1:])

    def _fill_spare(self, spare: Path, entries: Sequence[Entry]) -> None:
        if self._in_spare is None or not spare.exists() or _is_being_read(spare):
            spare.unlink(missing_ok=True)
            self._in_spare = 0
        with open(os.open(spare, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            with writing_hdf5(file) as index:
                for number in range(self._in_spare, len(entries)):
                    index[f"episode_{number}"] = h5py.ExternalLink(entries[number].file_name, "/")
            os.fsync(file.fileno())

    def _swap(self, folder: Path, links: int) -> None:
        retiring = folder / _RETIRING
        retiring.unlink(missing_ok=True)
        with suppress(OSError):  # without hard links there is no spare, and each index is built anew
            retiring.hardlink_to(folder / INDEX)
        (folder / _SPARE).replace(folder / INDEX)
        if retiring.exists():
            retiring.replace(folder / _SPARE)
        self._in_spare, self._published = self._published, links

    def _encode_metadata(self) -> bytes:
        if self._metadata is None:
            observations, actions = map(serialize_space, spaces_of(self._external))
            facts = {"dataset_id": dataset_id(self._task), "task": self._task, "minari_version": minari.__version__}
            facts |= {"data_format": "hdf5", "jpeg_encoding": False}
            self._metadata = json.dumps(facts | {"observation_space": observations, "action_space": actions}).encode()
        return self._metadata


def _is_being_read(path: Path) -> bool:
    """Return whether a reader still has the file open from when it was the index, or a backup links to it."""
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # HDF5's readers hold a shared lock
        except BlockingIOError:
            return True
        except OSError:  # a file system without locks
            pass
        return os.fstat(file.fileno()).st_nlink > 1
