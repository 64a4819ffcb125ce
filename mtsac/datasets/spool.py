"""Keeps arrays in temporary files instead of memory, until replay takes them."""

import tempfile
from contextlib import ExitStack
from typing import IO

import numpy as np

_FILE_BYTES = 2**28


class Spool:
    """Moves arrays of bytes to disk. The system maps them back when they are read."""

    def __init__(self) -> None:
        self._open_file = ExitStack()
        self._file: IO[bytes] | None = None
        self._room = np.zeros(0, np.uint8)  # the mapped part of the latest file that is still unused

    def store(self, array: np.ndarray) -> np.ndarray:
        """Return an equal array that takes no memory of its own."""
        if self._file is None or array.size > self._room.size:
            self.close()
            self._file = self._open_file.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._room = np.asarray(np.memmap(self._file, np.uint8, "w+", shape=max(array.size, _FILE_BYTES)))
            self._file.seek(0)
        self._file.write(array.tobytes())  # not through the map, where a full disk would end the process
        self._file.flush()
        stored, self._room = np.split(self._room, [array.size])
        return stored.reshape(array.shape)

    def close(self) -> None:
        """Close the latest file. The stored arrays stay readable."""
        self._open_file.close()
        self._file, self._room = None, np.zeros(0, np.uint8)
