"""Remembers which runs this user has started, so that resuming such a run needs no --trust-imports.

The record is kept outside the run folders, because whoever made a folder could have written anything into it.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from mtsac.machine import state_folder


def remember(*facts: object) -> None:
    """Record that this user trusts the run that `facts` identify."""
    with suppress(OSError, RuntimeError):  # without a writable home folder, the user is asked each time
        file = _file(facts)
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.touch()


def is_remembered(*facts: object) -> bool:
    """Return whether `remember` has been called with exactly these facts."""
    with suppress(OSError, RuntimeError):
        return _file(facts).exists()
    return False


def _file(facts: object) -> Path:
    return state_folder() / "own" / hashlib.sha256(repr(facts).encode()).hexdigest()
