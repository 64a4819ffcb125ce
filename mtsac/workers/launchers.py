"""Starting worker processes. A launcher only places them: they talk to the trainer over the same wire."""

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

# Against training at 0, a spare collector gets about a seventh of a busy core, and an evaluator two fifths.
SPARE_NICENESS, EVALUATOR_NICENESS = 8, 2
YIELDING_NICENESS = 8  # of all collectors, where what scores may cost is bounded: then they had better come soon


class Exit(NamedTuple):
    cause: str
    own_fault: bool  # not a kill from outside or a lost machine
    silent: bool = False
    refused: bool = False


class Handle(Protocol):
    placed: bool  # false while it waits for a free CPU

    def poll(self) -> Exit | None: ...

    def ask_to_end(self) -> None: ...

    def end(self) -> None: ...


class Launcher(Protocol):
    def start(self, role: Role, name: str) -> Handle: ...

    def close(self) -> None: ...


def make_launcher(config: Config, connection_file: Path) -> Launcher:
    settings = config.workers
    if settings.launcher == "local":
        free_cpus = max(usable_cpus() - config.train.threads, 1)
        return LocalLauncher(connection_file, free_cpus, YIELDING_NICENESS * config.paces_scores)
    require_extra("'workers.launcher: ray'", "ray", "ray")
    launcher: Launcher = pkgutil.resolve_name("mtsac.workers.ray_launcher:RayLauncher")(settings, connection_file)
    return launcher


def start_worker(
    role: Role, name: str, connection_file: Path, niceness: int = 0, **environment: str
) -> processes.Child:
    """The very command that a user types on another machine. `niceness` is a collector's."""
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
    return processes.Child(f"collectors.{role}", arguments, subprocess.PIPE, PYTHONUNBUFFERED="1", **environment)


def relay(process: processes.Child, sink: Callable[[str], None]) -> threading.Thread:
    """Pass each line of a worker's output on, until it ends."""

    def read() -> None:
        assert process.output is not None
        with process.output as output:
            for line in output:
                sink(line.decode(errors="replace").rstrip())

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    return thread


def exit_of(status: int) -> Exit:
    if status >= 0:
        return Exit(f"exited with status {status}", own_fault=status < 128, refused=status == InputError.exit_status)
    return Exit(f"was ended by signal {-status}", own_fault=-status not in (signal.SIGKILL, signal.SIGTERM))


class LocalLauncher:
    """Collectors beyond the free CPUs are spares: they use the learner's idle time, and take little else."""

    def __init__(self, connection_file: Path, free_cpus: int, niceness: int) -> None:
        self._connection_file, self._free_cpus, self._niceness = connection_file, free_cpus, niceness
        self._on_own_cpu: list[Handle] = []

    def start(self, role: Role, name: str) -> Handle:
        self._on_own_cpu = [worker for worker in self._on_own_cpu if worker.poll() is None]
        spare = role == "collect" and len(self._on_own_cpu) >= self._free_cpus
        niceness = self._niceness + SPARE_NICENESS * spare
        worker = _LocalWorker(start_worker(role, name, self._connection_file, niceness), name)
        if role == "collect" and not spare:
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

    def ask_to_end(self) -> None:
        self._process.ask_to_end()

    def end(self) -> None:
        self._process.end()
        self._relay.join(1)
