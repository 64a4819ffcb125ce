"""Atomic writes: a file is replaced whole or not at all, even if the process is killed or the power fails."""

import os
import re
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mtsac.errors import RunError

PARTIAL = ".partial"  # the suffix of a file that is still being written
OWNER_ONLY = 0o600


def file_name(text: str, dots: bool = True) -> str:
    """Turn any text into a name that is safe on every file system. Without `dots`, it has no "." or "=" either.

    If the text had to be changed, a checksum is appended, so that different texts get different names.
    """
    unsafe = r"[^\w=.-]+" if dots else r"[^\w-]+"
    safe = re.sub(unsafe, "_", text).strip("._")[:60]
    return safe if safe == text else f"{safe}-{zlib.crc32(text.encode(errors='replace')):08x}"


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turn an OSError from writing `path`, such as a full disk, into a RunError that says what to do."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror or error}. Earlier files are whole. "
            "Make room or fix the cause, then run the same command again."
        ) from None


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a temporary file for writing. If the block ends normally, sync that file and rename it to `path`."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}{PARTIAL}")  # random, so that two writers never clash
    try:
        with explain_write_errors(path):
            with open(os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
            sync_folder(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


def write_file(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Replace the file at `path` atomically."""
    with replacing(path, mode) as file:
        file.write(data)


def sync_folder(path: Path) -> None:
    """Flush a folder's entries to disk, so that a new or renamed file survives a power cut."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
