"""Tells a run from a copy of its folder.

Each run has an id, which is in its `run.json`. Episodes that wait on a client's computer are filed under that id. Each
run also has a home, which is the folder in which it last trained.

Suppose that a run is started in a folder other than its home. If the home still holds the run, the new folder is a
copy, and gets an id of its own. Otherwise the run has been moved or restored, and keeps its id.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from mtsac.machine import state_folder

HOMES = Path("resume", "homes.json")  # maps ids to homes, for this run and each run that it was copied from


def id_from_key(trainer_key: str) -> str:
    """Derive an id for a run of format 3, which stored none. That run's outbox folders have this name."""
    return hashlib.sha256(trainer_key.encode()).hexdigest()[:16]


def find_original(folder: Path, run_id: str | None = None) -> Path | None:
    """Return the folder that `folder` is a copy of, or None if `folder` is the run itself."""
    if not (run_id := run_id or _read_id(folder)):
        return None
    # The record in the user's state folder comes first. It knows of moves since a backup was made.
    for home in (_recall_home(run_id), read_homes(folder).get(run_id)):
        if home and _read_id(Path(home)) == run_id and not os.path.samefile(home, folder):
            return Path(home)
    return None


def ids_served_by(folder: Path) -> tuple[str, ...]:
    """List the ids whose waiting episodes this folder takes: its own, then those of runs that it has replaced."""
    replaced = (run_id for run_id, home in read_homes(folder).items() if Path(home) == folder.resolve())
    return tuple(dict.fromkeys(filter(None, [_read_id(folder), *replaced])))


def read_homes(folder: Path) -> dict[str, str]:
    with suppress(OSError, ValueError, TypeError):  # a lost record only makes a copy look like a move
        return dict(json.loads((folder / HOMES).read_bytes()))
    return {}


def remember_home(run_id: str, folder: Path) -> None:
    """Record the run's home in the user's state folder, which outlasts the loss of the run's own record."""
    with suppress(OSError, RuntimeError):  # the user may have no writable state folder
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
