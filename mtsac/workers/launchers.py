"""Starts worker processes.

A launcher only decides where a process runs. Every worker talks to the trainer through the same socket.
"""

import logging
import pkgutil
import signal
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from mtsac import processes
from mtsac.errors import InputError, require_extra
from mtsac.machine import usable_cpus
from mtsac.records.experience import Role
from mtsac.settings.schema import Config

log = logging.getLogger(__name__)

# Niceness lowers a process's priority. The shares are those of a core on which a process of niceness 0 is also busy.
SPARE_NICENESS = 8  # a collector that has no core of its own gets about a seventh
EVALUATOR_NICENESS = 2  # an evaluator gets about two fifths
YIELDING_NICENESS = 8  # added for all collectors if `eval.step_share` limits scoring, so that scores come soon


class Exit(NamedTuple):
    """How a worker process ended."""

    cause: str
    own_fault: bool  # False if it was killed from outside, or lost with its machine
    silent: bool = False  # it was ended because it had stopped reporting progress
    refused: bool = False  # it exited on bad input, such as a refusal by the trainer


class Handle(Protocol):
    """A worker process that a launcher has started."""

    placed: bool  # false while it waits for a free CPU

    def poll(self) -> Exit | None:
        """Return how the process ended, or None while it runs."""

    def uses_our_cpu(self) -> bool:
        """Return whether the process may be computing on the trainer's machine at this moment."""

    def ask_to_end(self) -> None:
        """Tell the process to stop, without waiting."""

    def end(self) -> None:
        """Stop the process, and wait until it is gone."""


class Launcher(Protocol):
    """Starts worker processes somewhere: on this machine, or on a cluster."""

    def start(self, role: Role, name: str) -> Handle: ...

    def close(self) -> None: ...


def make_launcher(config: Config, connection_file: Path) -> Launcher:
    settings = config.workers
    if settings.launcher == "local":
        free_cpus = max(usable_cpus() - config.train.threads, 1)
        return LocalLauncher(connection_file, free_cpus, YIELDING_NICENESS if config.paces_scores else 0)
    require_extra("'workers.launcher: ray'", "ray", "ray")
    launcher: Launcher = pkgutil.resolve_name("mtsac.workers.ray_launcher:RayLauncher")(settings, connection_file)
    return launcher


def start_worker(role: Role, name: str, connection_file: Path, niceness: int = 0, **variables: str) -> processes.Child:
    """Run the same command that a user would type on another machine. `niceness` applies only to a collector."""
    nice = EVALUATOR_NICENESS if role == "evaluate" else niceness
    arguments = [
        "--connect",
        str(connection_file.absolute()),
        "--name",
        name,
        "--quiet",
        f"--nice={nice}",
        "--trust-imports",
    ]
    return processes.Child(f"collectors.{role}", arguments, subprocess.PIPE, PYTHONUNBUFFERED="1", **variables)


def relay(process: processes.Child, sink: Callable[[str], None]) -> threading.Thread:
    """Start a thread that passes each line of a worker's output to `sink`."""

    def read() -> None:
        assert process.output is not None
        with process.output as output:
            for line in output:
                sink(line.decode(errors="replace").rstrip())

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    return thread


def exit_of(status: int) -> Exit:
    """Interpret a process's exit status. A negative status is the number of the signal that ended it."""
    if status >= 0:
        return Exit(f"exited with status {status}", own_fault=status < 128, refused=status == InputError.exit_status)
    return Exit(f"was ended by signal {-status}", own_fault=-status not in (signal.SIGKILL, signal.SIGTERM))


class LocalLauncher:
    """Starts workers on this machine.

    Collectors beyond the free CPUs are spares. They run at a low priority, so they mostly use the learner's idle time.
    """

    def __init__(self, connection_file: Path, free_cpus: int, niceness: int) -> None:
        self._connection_file, self._free_cpus, self._niceness = connection_file, free_cpus, niceness
        self._on_own_cpu: list[Handle] = []

    def start(self, role: Role, name: str) -> Handle:
        self._on_own_cpu = [worker for worker in self._on_own_cpu if worker.poll() is None]
        is_spare = role == "collect" and len(self._on_own_cpu) >= self._free_cpus
        niceness = self._niceness + (SPARE_NICENESS if is_spare else 0)
        worker = _LocalWorker(start_worker(role, name, self._connection_file, niceness), name)
        if role == "collect" and not is_spare:
            self._on_own_cpu.append(worker)
        return worker

    def close(self) -> None:
        pass


class _LocalWorker:
    placed = True

    def __init__(self, process: processes.Child, name: str) -> None:
        self._process = process
        self._relay = relay(process, lambda line: log.info(f"{name}: {line}"))

    def poll(self) -> Exit | None:
        status = self._process.poll()
        return None if status is None else exit_of(status)

    def uses_our_cpu(self) -> bool:
        return self._process.is_computing()

    def ask_to_end(self) -> None:
        self._process.ask_to_end()

    def end(self) -> None:
        self._process.end()
        self._relay.join(1)
