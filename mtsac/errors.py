"""The errors that users see, each with the exit status that a command gives for it."""

import bdb
import difflib
import importlib.util
import signal
from collections.abc import Iterable

# Leaving the debugger ends the command. It is no fault of the code that was being debugged.
NOT_FAULTS = (bdb.BdbQuit,)

OPENGL_ADVICE = (
    "On Debian or Ubuntu: apt install libegl1 libgl1-mesa-dri (or libosmesa6). "
    "If MUJOCO_GL is set, it should be egl or osmesa."
)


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


def require_extra(feature: str, module: str, extra: str) -> None:
    if not importlib.util.find_spec(module):
        raise InputError(
            f'{feature} needs {module}, from the extra "{extra}". In the checkout: pip install ".[{extra}]"'
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Torch reports it as a RuntimeError."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in ("allocate memory", "out of memory"))


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:300]


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean '...'?" for the nearest choice, or nothing if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{near[0]}'?" if near else ""


class Unstable(Exception):
    """The simulation can no longer be believed, so its episode is void."""
