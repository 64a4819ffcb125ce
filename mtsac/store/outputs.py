"""Writes into a folder that the user names, and replaces nothing there but what it has written itself."""

import hashlib
import itertools
import logging
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from mtsac.store.files import explained, replacing, write_file

log = logging.getLogger(__name__)


def write_outputs(folder: Path, files: Mapping[str, bytes], kind: str, whole: bool = False) -> dict[str, Path]:
    """Return where each went. A failure leaves all earlier ones. With `whole`, those that it no longer has go."""
    index = folder / f".mtsac-{kind}.json"  # the name and hash of each file of ours
    with explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        known: list[tuple[str, str]] = []
        with suppress(FileNotFoundError, ValueError):
            known = msgspec.json.decode(index.read_bytes(), type=list[tuple[str, str]])
        ours = {name: digest for name, digest in known if _is_unchanged(folder, name, digest)}
        paths = {name: _free_path(folder / name, ours, files) for name in files}
        written = {paths[name].name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        with ExitStack() as stack:
            for name, data in files.items():
                (file := stack.enter_context(replacing(paths[name]))).write(data)
                file.flush()
            write_file(index, msgspec.json.encode([*ours.items(), *written.items()]))
        for name in ours.keys() - written.keys() if whole else ():
            (folder / name).unlink()
    for name, path in paths.items():
        if path.name != name:
            log.info(f"{folder / name} is not as mtsac wrote it, and is kept. The new one is {path.name}.")
    return paths


def _is_unchanged(folder: Path, name: str, digest: str) -> bool:
    path = folder / name
    is_plain_file = path.parent == folder and path.is_file() and not path.is_symlink()
    return is_plain_file and hashlib.sha256(path.read_bytes()).hexdigest() == digest


def _free_path(path: Path, ours: Mapping[str, str], files: Mapping[str, bytes]) -> Path:
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    candidates = itertools.chain([path], (one for one in others if one.name not in files))
    return next(one for one in candidates if one.name in ours or not (one.exists() or one.is_symlink()))
