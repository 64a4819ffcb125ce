"""Child processes that use one core each and never outlive their parent."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import IO

from mtsac.machine import THREAD_POOLS

_PARENT = "MTSAC_PARENT"
_PR_SET_PDEATHSIG = 1


def start_module(module: str, arguments: Sequence[str], output: IO[bytes] | int, **env: str) -> subprocess.Popen[bytes]:
    """Run `python -m module`, finding the same imports as this process does."""
    inherited = {_PARENT: str(os.getpid()), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *arguments],
        env={**os.environ, **dict.fromkeys(THREAD_POOLS, "1"), **inherited, **env},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        process_group=0,  # Ctrl-C is for the parent to handle
    )


def kill(process: subprocess.Popen[bytes]) -> None:
    """End a process from `start_module`, and whatever it started."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def follow_parent(by_kernel: bool = True) -> None:
    """In a process from `start_module`, arrange to end with the parent.

    The kernel's way works on a process that is stuck or stopped, but leaves that process's own children alone.
    """
    if not (parent := os.environ.pop(_PARENT, None)):
        return
    if by_kernel and sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == int(parent):
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    if os.getpgrp() == os.getpid():
        threading.Thread(target=watch, daemon=True).start()
