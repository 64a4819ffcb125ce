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
from contextlib import contextmanager
from typing import Any, NoReturn, TextIO

import msgspec

from mtsac.errors import MtsacError
from mtsac.machine import THREAD_POOLS


class _Lines(logging.Handler):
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
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not '{text}'")
    return int(text)


def use_one_thread() -> None:
    """Call before numpy or torch loads, so that no thread pools fight over the cores."""
    os.environ.update(dict.fromkeys(THREAD_POOLS, "1"))


def set_quiet() -> None:
    for name in ("mtsac", "collectors"):
        logging.getLogger(name).setLevel(logging.WARNING)


@contextmanager
def reserved_stdout() -> Iterator[TextIO]:
    """Yield standard output, and send whatever else is printed, by C code too, to standard error."""
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding="utf-8") as reserved:
        os.dup2(2, 1)
        yield reserved


def print_json(value: Any, file: TextIO | None = None) -> None:
    print(json.dumps(msgspec.to_builtins(value), indent=2), file=file)


def main(command: Callable[[], None]) -> NoReturn:
    # Searching torch's objects for cycles would take a second of start-up and exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    for name in ("mtsac", "collectors"):
        logging.getLogger(name).addHandler(_Lines())
        logging.getLogger(name).setLevel(logging.INFO)
        logging.getLogger(name).propagate = False
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        command()
    except MtsacError as error:
        print(f"error: {error}" if error.exit_status < 128 else error, file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    sys.exit(0)
