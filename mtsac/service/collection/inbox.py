"""Puts episodes together from the pieces that loops send."""

import time
from contextlib import suppress

import numpy as np

from mtsac.errors import BadMessage
from mtsac.store.files import explained
from mtsac.store.run_folder import RunFolder
from mtsac.wire.messages import Piece

_FORGOTTEN_SECONDS = 7 * 24 * 3600  # after which a half-received episode is deleted. Its loop still has all of it.


class Inbox:
    """A half-received episode is a file, so that its transfer goes on after a cut link or a restart of either side."""

    def __init__(self, folder: RunFolder, largest_size: int) -> None:
        self._run, self._largest_size = folder, largest_size
        for path in folder.incoming.glob("*"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _FORGOTTEN_SECONDS:
                    path.unlink()

    def add(self, piece: Piece) -> int | memoryview:
        """Return the whole episode if this piece completes it, and otherwise how many of its bytes are here."""
        if piece.size > self._largest_size:
            raise BadMessage(f"it has {piece.size:,} bytes, which is more than any of the run's tasks can fill")
        data, path = piece.plain_data(), self._run.incoming / piece.name
        if len(data) == piece.size:
            return memoryview(data)
        with explained(path):
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                if file.tell() == piece.offset:  # any other piece is a repeat, or follows one that was lost
                    file.write(data)
                received = file.tell()
        return received if received < piece.size else np.memmap(path, mode="r").data

    def remove(self, name: str) -> None:
        (self._run.incoming / name).unlink(missing_ok=True)
