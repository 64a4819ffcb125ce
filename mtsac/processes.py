"""Child processes that use one core each, get a moment to tidy up, and never outlive their parent."""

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

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class StopRequest:
    """Inside `with`, `number` is the first such signal received. A second Ctrl-C exits at once."""

    def __init__(self) -> None:
        self.number: int | None = None
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            under_nohup = {signal.SIGHUP} if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else set()
            self._earlier = {number: signal.signal(number, self._handle) for number in set(SIGNALS) - under_nohup}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self.number == number == signal.SIGINT:
            os._exit(128 + number)  # every file is whole at any instant, and workers follow their parent
        self.number = self.number or number


GRACE_SECONDS = 4

# Waits for its pipe from the parent to close, which it does however the parent ends. Being a process of its own, it
# also ends a child that is stopped, or stuck in C code.
_GUARD = f'trap "" HUP; read line; kill -s TERM $0; kill -s CONT $0; sleep {GRACE_SECONDS}; kill -s KILL 0'


def python(*arguments: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment of a Python that finds the same imports as this process does."""
    imports = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return [sys.executable, "-P", *arguments], {**os.environ, **dict.fromkeys(THREAD_POOLS, "1"), **imports}


class Child:
    """`python -m module`, in a process group of its own: Ctrl-C is for the parent to handle."""

    def __init__(self, module: str, arguments: Sequence[str], output: IO[bytes] | int, **more: str) -> None:
        command, environment = python("-m", module, *arguments)
        self._process = subprocess.Popen(
            command,
            env=environment | more,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        self.output, self.poll, group = self._process.stdout, self._process.poll, self._process.pid
        quiet = subprocess.DEVNULL
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(group)],
            stdin=subprocess.PIPE,
            stdout=quiet,
            stderr=quiet,
            process_group=group,
        )
        self._descendants: list[psutil.Process] | None = None

    def ask_to_end(self) -> None:
        if self._descendants is None:
            self._descendants = []
            if self.poll() is None:
                with suppress(psutil.Error):
                    self._descendants = psutil.Process(self._process.pid).children(recursive=True)
                self._process.terminate()
                self._process.send_signal(signal.SIGCONT)

    def end(self, grace: float = GRACE_SECONDS) -> None:
        """End it, and whatever it started."""
        self.ask_to_end()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace)
        if self._guard.returncode is None:  # until the guard is waited for, the group's number is still ours
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._guard.communicate()
        for descendant in self._descendants or ():
            with suppress(psutil.Error):
                descendant.kill()
        self._process.wait()
