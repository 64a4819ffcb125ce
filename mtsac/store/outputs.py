"""Writes reports and clips into a folder that the user names, without overwriting any file of the user's.

A hidden index in the folder holds the name and hash of each file that mtsac wrote. Only a file that still has that
hash is replaced. Otherwise the new file gets a number, as in methods-2.tex.
"""

import hashlib
import itertools
import logging
import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path

import msgspec

from mtsac.store.files import explain_write_errors, replacing, write_file

log = logging.getLogger(__name__)


def write_outputs(folder: Path, files: Mapping[str, bytes], kind: str, remove_stale: bool = False) -> dict[str, Path]:
    """Write `files`, and return the path that each name got. If a write fails, all earlier files stay as they were.

    `kind` names the index. With `remove_stale`, earlier outputs of this kind that are not among `files` are deleted.
    """
    index = folder / f".mtsac-{kind}.json"
    with explain_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        replaceable = {name: digest for name, digest in _read_index(index) if _is_unchanged(folder, name, digest)}
        paths = {name: _free_path(folder / name, replaceable, taken=files) for name in files}
        written = {paths[name].name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        with ExitStack() as renames:  # no file is renamed into place until all of them are written
            for name, data in files.items():
                file = renames.enter_context(replacing(paths[name]))
                file.write(data)
                file.flush()
            write_file(index, msgspec.json.encode([*replaceable.items(), *written.items()]))
        if remove_stale:
            for name in replaceable.keys() - written.keys():
                (folder / name).unlink()
    for name, path in paths.items():
        if path.name != name:
            log.info(f"{folder / name} is not as mtsac wrote it, and is kept. The new one is {path.name}.")
    return paths


def _read_index(index: Path) -> list[tuple[str, str]]:
    try:
        return msgspec.json.decode(index.read_bytes(), type=list[tuple[str, str]])
    except (FileNotFoundError, ValueError):
        return []


def _is_unchanged(folder: Path, name: str, digest: str) -> bool:
    path = folder / name
    is_plain_file = path.parent == folder and path.is_file() and not path.is_symlink()
    return is_plain_file and hashlib.sha256(path.read_bytes()).hexdigest() == digest


def _free_path(wanted: Path, replaceable: Collection[str], taken: Collection[str]) -> Path:
    """Return `wanted` if it may be written, or else the first numbered name that may, and that is not `taken`."""
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in itertools.count(2))
    candidates = itertools.chain([wanted], (path for path in numbered if path.name not in taken))
    return next(path for path in candidates if path.name in replaceable or not os.path.lexists(path))
