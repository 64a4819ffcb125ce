"""Writing files whole or not at all, and refusing formats from the future."""

import os
import re
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mtsac.errors import InputError, RunError
from mtsac.records.migration import FORMAT

PARTIAL = ".partial"
OWNER_ONLY = 0o600


class NewerFormat(InputError):
    pass


def file_name(text: str, dots: bool = True) -> str:
    """Safe on any file system. Where characters had to go, a checksum keeps unlike texts apart."""
    safe = re.sub(r"[^\w=.-]+" if dots else r"[^\w-]+", "_", text).strip("._")[:60]
    return safe if safe == text else f"{safe}-{zlib.crc32(text.encode(errors='replace')):08x}"


def check_format(path: Path, found: object) -> None:
    if type(found) is not int or found < 1:
        raise ValueError("it has no format number")
    if found > FORMAT:
        raise NewerFormat(f"{path} has format {found}, newer than this mtsac's {FORMAT}. Upgrade mtsac to open it.")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror or error}. Earlier files are whole. "
            "Make room or fix the cause, then run the same command again."
        ) from None


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path`, durably, once it is complete."""
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}{PARTIAL}")  # which is nobody else's name
    try:
        with explained(path):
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
    with replacing(path, mode) as file:
        file.write(data)


def sync_folder(path: Path) -> None:
    """Make the names in a folder outlast a power cut."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
