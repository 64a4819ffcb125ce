"""The errors that users see, each with the exit status that a command gives for it."""

import bdb
import difflib
import importlib.util
import signal
from collections.abc import Iterable

# Quitting the debugger ends the command. Code that catches a task's or a plug-in's errors must let these pass.
NOT_FAULTS = (bdb.BdbQuit,)

OPENGL_ADVICE = (
    "On Debian or Ubuntu: apt install libegl1 libgl1-mesa-dri (or libosmesa6). "
    "If MUJOCO_GL is set, it should be egl or osmesa."
)


class MtsacError(Exception):
    """The base class of the errors that a command prints without a traceback."""

    exit_status = 1


class InputError(MtsacError):
    """A config, file or argument cannot be used."""

    exit_status = 2


class RunError(MtsacError):
    """Something failed while a command was running."""


class Interrupted(MtsacError):
    """A signal stopped the run, and its state was saved."""

    def __init__(self, number: int, advice: str) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}. {advice}")
        self.exit_status = 128 + number


class BadMessage(Exception):
    """A message from a worker or a client is invalid. The message is dropped, and the run goes on."""


def require_extra(feature: str, module: str, extra: str) -> None:
    """Refuse to use `feature` if `module` is not installed, and name the extra that provides the module."""
    if not importlib.util.find_spec(module):
        raise InputError(
            f'{feature} needs {module}, from the extra "{extra}". In the checkout: pip install ".[{extra}]"'
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that memory ran out. Torch reports that as a RuntimeError."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in ("allocate memory", "out of memory"))


def first_line(error: BaseException) -> str:
    """Return an error's class and the first line of its message, in at most 300 characters."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"[:300]


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean '...'?" for the nearest choice, or nothing if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{near[0]}'?" if near else ""


class Unstable(Exception):
    """The simulation has become unstable, so its episode is void."""
