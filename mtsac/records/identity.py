"""Tells a run from a copy of its folder.

A run has an id, which `run.json` holds, and a home: the folder in which it last trained. Episodes wait for an id.
A folder that starts away from its home is a copy if the home still holds the run, and then gets an id of its own.
Otherwise the run has been moved or restored, and keeps its id.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from mtsac.machine import state_folder

HOMES = Path("resume", "homes.json")  # the home of this run, and of each run that it was copied from, by id


def id_from_key(trainer_key: str) -> str:
    """Derive the id of a run of format 3, which had none. Its outbox folders have this name."""
    return hashlib.sha256(trainer_key.encode()).hexdigest()[:16]


def find_original(folder: Path, run_id: str | None = None) -> Path | None:
    """Return the folder that `folder` is a copy of, or None if `folder` is the run itself."""
    if not (run_id := run_id or _read_id(folder)):
        return None
    # The user's own record outlasts the loss of the folder's, and knows of moves since a backup was made.
    for home in (_recall_home(run_id), read_homes(folder).get(run_id)):
        if home and _read_id(Path(home)) == run_id and not os.path.samefile(home, folder):
            return Path(home)
    return None


def ids_served_by(folder: Path) -> tuple[str, ...]:
    """List the runs whose episodes this folder takes: its own, then any whose place it has been restored to."""
    replaced = (run_id for run_id, home in read_homes(folder).items() if Path(home) == folder.resolve())
    return tuple(dict.fromkeys(filter(None, [_read_id(folder), *replaced])))


def read_homes(folder: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):  # a lost record only makes a copy look like a move
        return dict(json.loads((folder / HOMES).read_bytes()))
    return {}


def remember_home(run_id: str, folder: Path) -> None:
    with suppress(OSError, RuntimeError):  # this user has no home folder to write to
        (file := _home_file(run_id)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_bytes(bytes(folder.resolve()))


def _recall_home(run_id: str) -> str | None:
    with suppress(OSError, RuntimeError):
        return os.fsdecode(_home_file(run_id).read_bytes())
    return None


def _home_file(run_id: str) -> Path:
    return state_folder() / "homes" / hashlib.sha256(run_id.encode()).hexdigest()[:16]


def _read_id(folder: Path) -> str:
    with suppress(OSError, ValueError, TypeError, KeyError):
        return str(json.loads((folder / "run.json").read_bytes())["id"])
    return ""
