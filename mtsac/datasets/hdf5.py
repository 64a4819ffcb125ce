"""Writes HDF5 to a disk that may run out of room. The HDF5 library itself crashes on a failed write."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import h5py

_SECTOR_BYTES = 512
_COMPARED_BYTES = 2**16  # of each write, with what the file holds already


@contextmanager
def writing_hdf5(file: BinaryIO) -> Iterator[Any]:
    """Open `file` as HDF5, to fill it or to add to it. If a write fails, raise its OSError when the block ends."""
    shield = _ShieldedFile(file.fileno())
    try:
        with h5py.File(shield, "r+" if shield.size else "w") as opened:
            yield opened
    finally:
        if shield.error:  # this replaces any error that the library has raised over the missing bytes
            raise shield.error


class _ShieldedFile(io.RawIOBase):
    """A file that reports every write to the library as a success, and keeps the first failure in `error`."""

    def __init__(self, descriptor: int) -> None:
        self.error: OSError | None = None
        self.size = os.fstat(descriptor).st_size
        self._descriptor = descriptor
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        view[:] = os.pread(self._descriptor, len(view), self._position).ljust(len(view), b"\0")
        self._position += len(view)
        return len(view)

    def write(self, data: Any) -> int:
        view = memoryview(data)
        try:
            for start, stop in () if self.error else self._changed_ranges(view):
                while start < stop:
                    start += os.pwrite(self._descriptor, view[start:stop], self._position + start)
        except OSError as error:
            self.error = error
        self._position += len(view)
        self.size = max(self.size, self._position)
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        try:
            os.ftruncate(self._descriptor, self.size)
        except OSError as error:
            self.error = self.error or error
        return self.size

    def _changed_ranges(self, view: memoryview) -> list[tuple[int, int]]:
        """Return the ranges of `view` that differ from the file. To add one link, the library rewrites up to 64 kB."""
        old = os.pread(self._descriptor, min(len(view), _COMPARED_BYTES), self._position)
        sectors = [(start, min(start + _SECTOR_BYTES, len(old))) for start in range(0, len(old), _SECTOR_BYTES)]
        changed = [(start, stop) for start, stop in sectors if view[start:stop] != old[start:stop]]
        return [*changed, (len(old), len(view))]
