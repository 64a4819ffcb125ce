"""Stores the bytes of one episode. They go to disk as they come, so that memory does not grow with the episode."""

import fcntl
import os
import threading
import time
import uuid
import weakref
import zlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from mtsac.store.files import OWNER_ONLY, sync_folder

RUNNING = ".running"  # the file's suffix while the episode runs
ENDED = ".episode"  # its suffix once the episode is whole and saved
_BUFFER_BYTES = 2**20


class Spool:
    """One episode's file. Bytes that a full disk refuses stay in memory, and can still be read and sent."""

    def __init__(self, folder: Path) -> None:
        self.id = uuid.uuid4().hex
        self.size = 0
        self.checksum = 0
        self.path = folder / f"{self.id}{RUNNING}"
        self.is_saved = False
        self.disk_error: OSError | None = None
        self._file: BinaryIO | None = None
        self._unwritten = bytearray()  # the bytes that have not reached the file yet
        self._lock = threading.Lock()

    @classmethod
    def of_file(cls, path: Path) -> "Spool":
        """Open the saved episode that an earlier client has left in the outbox."""
        spool = cls(path.parent)
        spool.path = path
        spool.is_saved = True
        spool.id = path.stem.rpartition("-")[2]
        with suppress(OSError):  # `read` will fail too, and report why
            spool.size = path.stat().st_size
        return spool

    def append(self, *blocks: bytes) -> None:
        joined = b"".join(blocks)
        self._unwritten += joined
        self.size += len(joined)
        self.checksum = zlib.crc32(joined, self.checksum)
        if len(self._unwritten) > _BUFFER_BYTES:
            with suppress(OSError):  # `save` tries again
                self._write()

    def save(self) -> bool:
        """Write the whole episode durably to disk, and return whether that worked. Call this only after its end."""
        with self._lock:
            if not self.is_saved:
                try:
                    self._save()
                except OSError as error:
                    self.disk_error = error
            return self.is_saved

    def read(self, offset: int, length: int) -> bytes:
        """Read up to `length` bytes. An OSError says that the saved file is gone or unreadable."""
        with self._lock:
            if self.is_saved:
                with self.path.open("rb") as file:
                    data = os.pread(file.fileno(), length, offset)
                if len(data) < min(length, self.size - offset):
                    raise OSError("it has been cut short")
                return data
            written = self.size - len(self._unwritten)
            if self._file and offset < written:
                return os.pread(self._file.fileno(), length, offset)
            return bytes(self._unwritten[offset - written : offset - written + length])

    def delete(self) -> None:
        with self._lock:
            self.is_saved = True  # so that `save` does not write the file again
            _remove(self._file, self.path)

    def _write(self) -> BinaryIO:
        """Move the unwritten bytes into the file, which is created and locked on first use."""
        if self._file is None:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._file = open(os.open(self.path, os.O_RDWR | os.O_CREAT, OWNER_ONLY), "r+b", buffering=0)  # noqa: SIM115
            weakref.finalize(self, _remove, self._file, self.path)  # in case the episode is never ended
            with suppress(OSError):  # a file system without locks
                fcntl.flock(self._file, fcntl.LOCK_EX)
        while self._unwritten:
            del self._unwritten[: self._file.write(self._unwritten)]
        return self._file

    def _save(self) -> None:
        if self._file and not self.path.exists():  # somebody has emptied the folder while the episode ran
            with self._file as unlinked:
                unlinked.seek(0)
                self._unwritten[:0] = unlinked.read()
                self._file = None
        file = self._write()
        os.fsync(file.fileno())
        self.path = self.path.replace(self.path.with_name(f"{time.time_ns()}-{self.id}{ENDED}"))
        self.is_saved = True
        file.close()
        sync_folder(self.path.parent)


def remove_abandoned(folder: Path) -> None:
    """Delete the unfinished episodes of clients that were killed. A live client holds a lock on its running files."""
    for path in folder.glob(f"*{RUNNING}"):
        with suppress(OSError), path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _remove(file: BinaryIO | None, path: Path) -> None:
    with suppress(OSError):
        if file:
            file.close()
        path.unlink()
