"""Writes the two files that make a folder of episode files a Minari dataset: an index of links, and the metadata."""

import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import h5py

from mtsac.datasets import minari
from mtsac.datasets.hdf5 import writing_hdf5
from mtsac.datasets.journal_files import INDEX, Entry
from mtsac.envs.external import spaces_of
from mtsac.settings.schema import External
from mtsac.store.files import explain_write_errors, write_file

_SPARE = ".spare-index"
_RETIRING = ".retiring-index"


class Index:
    """The index of one task's episodes, which links to each episode's file.

    There are two copies. New links are added to the spare copy, and then the two change places. So adding an episode
    costs the same however many there are, and a reader never meets a half-written index.
    """

    def __init__(self, task: str, external: External) -> None:
        self._task = task
        self._external = external
        # How many links each copy has, or None if this process has not written that copy.
        self._links_in_index: int | None = None
        self._links_in_spare: int | None = None
        self._file_bytes = 0  # of the episodes that the index links to

    def forget(self) -> None:
        """Build the index anew next time. Call this when an episode has left the list."""
        self._links_in_index = self._links_in_spare = None

    def publish(self, folder: Path, entries: Sequence[Entry], total_steps: int) -> None:
        """Make the dataset in `folder` list these episodes."""
        if len(entries) == self._links_in_index and (folder / INDEX).exists():
            return
        self._measure_new_files(folder, entries)
        try:
            with explain_write_errors(folder / INDEX):
                try:
                    self._fill_spare(folder / _SPARE, entries)
                except (OSError, ValueError, RuntimeError):  # the spare may be damaged. A full disk fails again.
                    self.forget()
                    self._fill_spare(folder / _SPARE, entries)
                self._swap(folder, len(entries))
        except BaseException:
            self.forget()
            raise
        metadata = minari.with_counts(self._header, len(entries), total_steps, self._file_bytes)
        write_file(folder / minari.METADATA_FILE, metadata)

    @cached_property
    def _header(self) -> bytes:
        facts = {"fps": self._external.fps} if self._external.fps else {}
        return minari.Header(self._task, *spaces_of(self._external), facts).encode()

    def _measure_new_files(self, folder: Path, entries: Sequence[Entry]) -> None:
        if self._links_in_index is None:
            self._file_bytes = 0
        for entry in entries[self._links_in_index or 0 :]:
            with suppress(OSError):  # the journal names a missing file
                self._file_bytes += (folder / entry.file_name).stat().st_size

    def _fill_spare(self, spare: Path, entries: Sequence[Entry]) -> None:
        if self._links_in_spare is None or not spare.exists() or _is_being_read(spare):
            spare.unlink(missing_ok=True)
            self._links_in_spare = 0
        with open(os.open(spare, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            with writing_hdf5(file) as index:
                for number in range(self._links_in_spare, len(entries)):
                    index[f"episode_{number}"] = h5py.ExternalLink(entries[number].file_name, "/")
            os.fsync(file.fileno())

    def _swap(self, folder: Path, links: int) -> None:
        """Make the spare copy, which has this many links, the index. The earlier index becomes the spare."""
        retiring = folder / _RETIRING
        retiring.unlink(missing_ok=True)
        with suppress(OSError):  # without hard links there is no spare, and each index is built anew
            retiring.hardlink_to(folder / INDEX)
        (folder / _SPARE).replace(folder / INDEX)
        if retiring.exists():
            retiring.replace(folder / _SPARE)
        self._links_in_spare = self._links_in_index
        self._links_in_index = links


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
