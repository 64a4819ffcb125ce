"""Controls the life of processes: a tidy stop on a signal, and children that never outlive their parent."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType
from typing import IO, Any

import psutil

from mtsac.machine import THREAD_POOLS

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)  # each asks for a tidy stop
GRACE_SECONDS = 4  # the time that a child gets to tidy up before it is killed

# The shell script that guards each child. It waits until its pipe from the parent closes, which happens however the
# parent ends, and then ends the child. As a separate process, it can also end a child that is paused or stuck in C.
_GUARD = f'trap "" HUP; read line; kill -s TERM $0; kill -s CONT $0; sleep {GRACE_SECONDS}; kill -s KILL 0'


class StopRequest:
    """Catches the stop signals inside a `with` block, so that the caller can stop at a safe point.

    `number` is the first signal that has arrived, or None. A second Ctrl-C exits at once.
    """

    def __init__(self) -> None:
        self.number: int | None = None
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            # Under nohup, a hang-up stays ignored.
            ignored = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
            self._earlier_handlers = {number: signal.signal(number, self._handle) for number in set(SIGNALS) - ignored}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.number == number == signal.SIGINT:
            os._exit(128 + number)  # this is safe: files are replaced atomically, and workers end with their parent
        self.number = self.number or number


def python(*arguments: str) -> tuple[list[str], dict[str, str]]:
    """Return the command and the environment variables for a one-threaded Python with this process's import path."""
    imports = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return [sys.executable, "-P", *arguments], {**os.environ, **dict.fromkeys(THREAD_POOLS, "1"), **imports}


class Child:
    """A `python -m module` process, which ends when its parent does.

    It has its own process group, so that Ctrl-C reaches only the parent.
    """

    def __init__(self, module: str, arguments: Sequence[str], output: IO[bytes] | int, **more_variables: str) -> None:
        command, variables = python("-m", module, *arguments)
        self._process = subprocess.Popen(
            command,
            env=variables | more_variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        self.output = self._process.stdout
        self.poll = self._process.poll
        group = self._process.pid
        quiet = subprocess.DEVNULL
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(group)],
            stdin=subprocess.PIPE,
            stdout=quiet,
            stderr=quiet,
            process_group=group,
        )
        self._descendants: list[psutil.Process] | None = None
        self._watched = psutil.Process(self._process.pid)

    def is_computing(self) -> bool:
        """Return whether the child's main thread is on a CPU, or is waiting for one."""
        with suppress(psutil.Error):
            return bool(self._watched.status() == psutil.STATUS_RUNNING)
        return False

    def ask_to_end(self) -> None:
        """Send SIGTERM without waiting. First note the child's descendants, which `end` kills."""
        if self._descendants is None:
            self._descendants = []
            if self.poll() is None:
                with suppress(psutil.Error):
                    self._descendants = self._watched.children(recursive=True)
                self._process.terminate()
                self._process.send_signal(signal.SIGCONT)

    def end(self, grace: float = GRACE_SECONDS) -> None:
        """End the child and all that it started. Kill it if it has not left after `grace` seconds."""
        self.ask_to_end()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        # Until the guard has been waited for, no other process can get this group's id.
        if self._guard.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._guard.communicate()
        for descendant in self._descendants or ():
            with suppress(psutil.Error):
                descendant.kill()
        self._process.wait()
