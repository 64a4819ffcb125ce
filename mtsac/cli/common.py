"""What every command shares: messages, errors without tracebacks, and exit statuses."""

import argparse
import atexit
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TextIO

import msgspec

from mtsac.errors import NOT_FAULTS, InputError, MtsacError, RunError, first_line
from mtsac.machine import THREAD_POOLS


class LogLines(logging.Handler):
    """Looks its stream up for each line, because a live view swaps it to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        try:
            print("warning: " * warning + record.getMessage(), file=sys.stderr if warning else sys.stdout, flush=True)
        except OSError:  # a closed pipe or a full disk under the log is no reason to lose a run
            return


def parser(command: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"python -m {command}", description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def positive_int(text: str) -> int:
    with suppress(ValueError, OverflowError):
        if (number := float(text)) == int(number) >= 1:  # 1e6 will do
            return int(number)
    raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not '{text}'")


def use_one_thread() -> None:
    """Call before numpy or torch loads, so that no thread pools fight over the cores."""
    os.environ.update(dict.fromkeys(THREAD_POOLS, "1"))


class _Ended(BaseException):
    """Unlike SystemExit, which a task may raise too, nothing catches this on its way up."""


def end_tidily_on_signals() -> None:
    """So that every task is closed."""
    numbers = [
        number
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    ]

    def end(number: int, frame: object) -> None:
        for other in numbers:
            signal.signal(other, lambda *_: None)
        raise _Ended(number)

    for number in numbers:
        signal.signal(number, end)


def set_quiet() -> None:
    for name in ("mtsac", "collectors"):
        logging.getLogger(name).setLevel(logging.WARNING)


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yield standard output, and send whatever else is printed, by C code too, to standard error."""
    with suppress(OSError):
        sys.stdout.flush()
    with open(os.dup(1), "w", encoding="utf-8") as reserved:
        usual = os.dup(1)
        os.dup2(2, 1)
        try:
            yield reserved
        finally:
            with suppress(OSError):
                sys.stdout.flush()
            os.dup2(usual, 1)
            os.close(usual)


def print_json(value: Any, file: TextIO | None = None) -> None:
    print_result(json.dumps(msgspec.to_builtins(value), indent=2), file)


def main(command: Callable[[], None]) -> NoReturn:
    # Searching torch's objects for cycles would take a second of start-up and exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    for name in ("mtsac", "collectors"):
        logging.getLogger(name).addHandler(LogLines())
        logging.getLogger(name).setLevel(logging.INFO)
        logging.getLogger(name).propagate = False
    _stand_in_for_closed_streams()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = status_of(command)
    try:
        sys.stdout.flush()
    except OSError:  # only log lines are left in it, or the failure has been reported
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(status)


def print_result(text: str, file: TextIO | None = None) -> None:
    """Unlike a log line, this is what the command is for, so its loss is a failure."""
    try:
        print(text, file=file, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (file or sys.stdout).fileno())
        raise RunError(f"cannot write to standard output: {error.strerror}.") from None


def status_of(command: Callable[[], None]) -> int:
    try:
        command()
    except MtsacError as error:
        _complain(f"error: {error}" if error.exit_status < 128 else str(error))
        return error.exit_status
    except NOT_FAULTS:
        _complain("error: the debugger was quit, or has no terminal. For breakpoints in a task, train with --inline.")
        return InputError.exit_status
    except _Ended as ended:
        return 128 + int(ended.args[0])
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (OSError, MemoryError) as error:
        _complain(f"error: {first_line(error)}")
        return RunError.exit_status
    return 0


def _complain(text: str) -> None:
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def _stand_in_for_closed_streams() -> None:
    """Or the next file to be opened would get that number, and a task's output with it. Writes still fail."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDONLY if name == "stdout" else os.O_WRONLY), number)
            setattr(sys, name, open(number, "w", encoding="utf-8", closefd=False))  # noqa: SIM115
