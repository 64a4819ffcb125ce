"""Remembers which runs are this user's own, so that going on with one needs no --trust-imports.

It is kept outside of run folders, since whoever made a folder could have written anything into it.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

from mtsac.machine import state_folder


def remember(*facts: object) -> None:
    with suppress(OSError, RuntimeError):  # without a home to write to, the user is asked each time
        (file := _file(facts)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.touch()


def is_remembered(*facts: object) -> bool:
    with suppress(OSError, RuntimeError):
        return _file(facts).exists()
    return False


def _file(facts: object) -> Path:
    return state_folder() / "own" / hashlib.sha256(repr(facts).encode()).hexdigest()
