"""The errors that users see, each with the exit status that a command gives for it."""

import difflib
import signal
from collections.abc import Iterable


class MtsacError(Exception):
    exit_status = 1


class InputError(MtsacError):
    """A config, file or argument cannot be used."""

    exit_status = 2


class RunError(MtsacError):
    """Something failed while running."""


class Interrupted(MtsacError):
    """A signal stopped the run, and its state was saved."""

    def __init__(self, number: int, advice: str) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}. {advice}")
        self.exit_status = 128 + number


class BadMessage(Exception):
    """A message from the wire is dropped. The run goes on."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean '...'?" for the nearest choice, or nothing if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{near[0]}'?" if near else ""
