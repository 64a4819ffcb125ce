"""Writes HDF5 into a file that may run out of room. The HDF5 library itself crashes on a failed write."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import h5py

_SECTOR, _LARGEST_BLOCK = 512, 2**16  # bytes


@contextmanager
def writing_hdf5(file: BinaryIO) -> Iterator[Any]:
    """Open `file` as HDF5, to fill it or to add to it. A failed write raises its OSError at the end."""
    shield = _Shield(file.fileno())
    try:
        with h5py.File(shield, "r+" if shield.size else "w") as opened:
            yield opened
    finally:
        if shield.error:  # and not whatever the library has made of the missing bytes
            raise shield.error


class _Shield(io.RawIOBase):
    """A file that tells the library of no failure, and remembers the first."""

    def __init__(self, descriptor: int) -> None:
        self.error: OSError | None = None
        self.size, self._descriptor, self._position = os.fstat(descriptor).st_size, descriptor, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = len(view := memoryview(buffer))
        view[:] = os.pread(self._descriptor, length, self._position).ljust(length, b"\0")
        self._position += length
        return length

    def write(self, data: Any) -> int:
        view = memoryview(data)
        try:
            for first, stop in () if self.error else self._stretches_to_write(view):
                while first < stop:
                    first += os.pwrite(self._descriptor, view[first:stop], self._position + first)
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

    def _stretches_to_write(self, view: memoryview) -> list[tuple[int, int]]:
        """Leave out what the file has already. To add one link, the library writes a whole block of up to 64 kB."""
        old = os.pread(self._descriptor, min(len(view), _LARGEST_BLOCK), self._position)
        sectors = ((first, min(first + _SECTOR, len(old))) for first in range(0, len(old), _SECTOR))
        return [*((a, b) for a, b in sectors if view[a:b] != old[a:b]), (len(old), len(view))]
