"""What every command shares: log lines, errors without tracebacks, signals and exit statuses."""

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
    """Prints warnings to standard error, and other log lines to standard output.

    It looks the stream up for each line, because the live view replaces the stream to print above itself.
    """

    def emit(self, record: logging.LogRecord) -> None:
        prefix, stream = ("warning: ", sys.stderr) if record.levelno >= logging.WARNING else ("", sys.stdout)
        with suppress(OSError):  # a run goes on if its log goes to a closed pipe or a full disk
            print(prefix + record.getMessage(), file=stream, flush=True)


def parser(command: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=command if " " in command else f"python -m {command}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_set_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a setting, as in --set sac.n_step=3; may be repeated",
    )


def positive_int(text: str) -> int:
    """Parse an argument that must be a whole number of at least 1."""
    with suppress(ValueError, OverflowError):
        if (number := float(text)) == int(number) >= 1:  # accepts 1e6
            return int(number)
    raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not '{text}'")


def use_one_thread() -> None:
    """Limit numpy and torch to one thread, so that processes do not fight over cores. Call this before they load."""
    os.environ.update(dict.fromkeys(THREAD_POOLS, "1"))


class _EndedBySignal(BaseException):
    """Raised when a signal ends the command. A task may raise SystemExit itself, so signals need their own class."""


def end_tidily_on_signals() -> None:
    """Turn SIGTERM, SIGUSR1 and SIGHUP into an exception, so that every environment is closed on the way out."""
    numbers = [
        number
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    ]

    def end(number: int, frame: object) -> None:
        for other in numbers:  # a second signal must not interrupt the clean-up
            signal.signal(other, lambda *_: None)
        raise _EndedBySignal(number)

    for number in numbers:
        signal.signal(number, end)


def set_quiet() -> None:
    """Print only warnings and errors."""
    for name in ("mtsac", "collectors"):
        logging.getLogger(name).setLevel(logging.WARNING)


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yield standard output for the command's result. Anything else that Python or C prints goes to standard error."""
    with suppress(OSError):
        sys.stdout.flush()
    with open(os.dup(1), "w", encoding="utf-8") as reserved:
        original = os.dup(1)
        os.dup2(2, 1)
        try:
            yield reserved
        finally:
            with suppress(OSError):
                sys.stdout.flush()
            os.dup2(original, 1)
            os.close(original)


def print_json(value: Any, file: TextIO | None = None) -> None:
    print_result(json.dumps(msgspec.to_builtins(value), indent=2), file)


def main(command: Callable[[], None]) -> NoReturn:
    """Set up logging, run a command, and exit with its status."""
    # Run the garbage collector rarely. Its search through torch's objects would add a second to start-up and exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    for name in ("mtsac", "collectors"):
        logging.getLogger(name).addHandler(LogLines())
        logging.getLogger(name).setLevel(logging.INFO)
        logging.getLogger(name).propagate = False
    _replace_closed_streams()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    status = status_of(command)
    try:
        sys.stdout.flush()
    except OSError:  # only log lines are lost, since `print_result` reports its own failure
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(status)


def print_result(text: str, file: TextIO | None = None) -> None:
    """Print a command's result. Unlike a log line, a result that cannot be written makes the command fail."""
    try:
        print(text, file=file, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), (file or sys.stdout).fileno())
        raise RunError(f"cannot write to standard output: {error.strerror}.") from None


def status_of(command: Callable[[], None]) -> int:
    """Run a command, print its error if it fails, and return its exit status."""
    try:
        command()
    except MtsacError as error:
        _print_error(f"error: {error}" if error.exit_status < 128 else str(error))
        return error.exit_status
    except NOT_FAULTS:
        _print_error(
            "error: the debugger was quit, or has no terminal. For breakpoints in a task, train with --inline."
        )
        return InputError.exit_status
    except _EndedBySignal as ended:
        return 128 + int(ended.args[0])
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except (OSError, MemoryError) as error:
        _print_error(f"error: {first_line(error)}")
        return RunError.exit_status
    return 0


def _print_error(text: str) -> None:
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def _replace_closed_streams() -> None:
    """Open /dev/null in place of a closed standard output or standard error.

    Otherwise the next file to be opened would get that descriptor, and a task's prints would go into the file.
    Standard output is opened read-only, so that printing a result still fails.
    """
    for number, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDONLY if name == "stdout" else os.O_WRONLY), number)
            setattr(sys, name, open(number, "w", encoding="utf-8", closefd=False))  # noqa: SIM115
