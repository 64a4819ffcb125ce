"""Starts workers on a Ray cluster. Each worker is the usual command, run as the child process of a Ray actor."""

import logging
import os
import queue
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import ray

from mtsac.errors import InputError
from mtsac.extensions import code
from mtsac.machine import usable_cpus
from mtsac.processes import GRACE_SECONDS, SIGNALS
from mtsac.records.experience import Role
from mtsac.settings.schema import WorkerSettings
from mtsac.wire.client import CODE_VARIABLE
from mtsac.wire.connection import EVERY_INTERFACE, Connection, read_connection
from mtsac.workers.launchers import Exit, Handle, exit_of, relay, start_worker

log = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 100 * 2**20  # small, because weights and experience go through the trainer's socket


class RayLauncher:
    """Starts each worker in a Ray actor, which is sent the keys and the user's code. No shared folder is needed."""

    def __init__(self, settings: WorkerSettings, connection_file: Path) -> None:
        self._code_copy = code.read_copy(connection_file.parent / code.FOLDER)
        self._owns_ray = not ray.is_initialized()
        if self._owns_ray:
            start_ray(settings.ray_address, max(usable_cpus(), settings.collectors + settings.evaluators))
        try:
            self._connection = msgspec.json.encode(_connection_for_other_nodes(connection_file, settings))
        except InputError:
            self.close()
            raise

    def start(self, role: Role, name: str) -> Handle:
        host: Any = ray.remote(num_cpus=1, scheduling_strategy="SPREAD")(_Host)
        return _RayWorker(
            host.remote(role, name, self._connection, self._code_copy, os.environ.get("PYTHONPATH", "")), name
        )

    def close(self) -> None:
        if self._owns_ray:
            ray.shutdown()


def start_ray(address: str | None, local_cpus: int) -> None:
    """Connect to the cluster at `address`, or start a local Ray with `local_cpus` CPUs if it is None."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_worker_niceness", "0")  # otherwise the workers inherit Ray's niceness of 15
    options: dict[str, Any] = {"address": address or "local"}
    if address is None:
        options |= {"num_cpus": local_cpus, "include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
    log.info(f"waiting for Ray ({options['address']})")
    try:
        host, colon, port = options["address"].rpartition("/")[2].rpartition(":")
        if colon:  # fail fast on a wrong address, which Ray itself would try for minutes
            socket.create_connection((host, int(port)), timeout=10).close()
        with _keeping_signal_handlers():
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    # RuntimeError: another version of Ray or Python.
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(
            f"cannot reach Ray at '{options['address']}': {error}. Check the address against `ray status`."
        ) from None


@contextmanager
def _keeping_signal_handlers() -> Iterator[None]:
    """Put the signal handlers back after the block. Ray installs a handler that would exit without saving."""
    handlers = {number: signal.getsignal(number) for number in SIGNALS}
    yield
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _connection_for_other_nodes(connection_file: Path, settings: WorkerSettings) -> Connection:
    """Return the run's connection with an address that the cluster's other nodes can reach."""
    connection = read_connection(connection_file)
    own_address = ray.util.get_node_ip_address()
    assert connection is not None
    has_other_nodes = any(node["Alive"] and node["NodeManagerAddress"] != own_address for node in ray.nodes())
    if has_other_nodes and settings.bind.startswith("127.") and not settings.advertise:
        raise InputError(
            f"Ray has other nodes, which cannot reach {settings.bind}. Set 'workers.bind' to {own_address}."
        )
    if settings.bind in EVERY_INTERFACE and not settings.advertise:  # a host name need not resolve on other nodes
        return msgspec.structs.replace(connection, address=f"tcp://{own_address}:{connection.port}")
    return connection


class _Host:
    """The Ray actor that runs one worker process. The process ends when the actor does."""

    def __init__(self, role: Role, name: str, connection: bytes, code_copy: code.Copy, python_path: str) -> None:
        sys.path += filter(None, python_path.split(os.pathsep))
        # The file has no name, so the keys vanish with the actor, however it ends.
        self._keys = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._keys.write(connection)
        self._code = tempfile.TemporaryDirectory(prefix="mtsac-code-")
        for file, source in code_copy.items():
            Path(self._code.name, file).parent.mkdir(parents=True, exist_ok=True)
            Path(self._code.name, file).write_bytes(source)
        keys = Path(f"/proc/{os.getpid()}/fd/{self._keys.fileno()}")
        self._process = start_worker(role, name, keys, 0, **{CODE_VARIABLE: self._code.name})
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._lines.put(f"runs on {ray.util.get_node_ip_address()}")
        self._relay = relay(self._process, self._lines.put)

    def end(self) -> tuple[list[str], int | None]:
        self._process.end()
        self._code.cleanup()
        return self.report()

    def report(self) -> tuple[list[str], int | None]:
        """Return the worker's new lines of output, and its exit status if it has ended."""
        if (status := self._process.poll()) is not None:
            self._relay.join(1)
        return [self._lines.get() for _ in range(self._lines.qsize())], status


class _RayWorker:
    """The trainer's `Handle` on a `_Host`. It always has one call of `report` pending, so polling never blocks."""

    def __init__(self, actor: Any, name: str) -> None:
        self.placed = False
        self._actor = actor
        self._name = name
        self._next_report = actor.report.remote()
        self._ending: Any = None

    def uses_our_cpu(self) -> bool:
        return True  # Ray may have put it on this machine

    def poll(self) -> Exit | None:
        if not ray.wait([self._next_report], timeout=0)[0]:
            return None
        try:
            lines, status = ray.get(self._next_report)
        except ray.exceptions.RayError as error:
            if getattr(error, "actor_init_failed", False):
                log.warning(f"{self._name}: {error}")
                return Exit("could not start on its node, where mtsac must be installed too", own_fault=True)
            return Exit("was lost with its Ray node or process", own_fault=False)
        self.placed = True
        self._next_report = self._actor.report.remote()
        self._log_output(lines)
        return None if status is None else exit_of(status)

    def ask_to_end(self) -> None:
        self._ending = self._ending or self._actor.end.remote()

    def end(self) -> None:
        self.ask_to_end()
        with suppress(ray.exceptions.RayError):  # the actor was lost, or never got a CPU
            for lines, _ in ray.get(
                [self._next_report, self._ending], timeout=GRACE_SECONDS + 1 if self.placed else 0.1
            ):
                self._log_output(lines)
        ray.kill(self._actor)

    def _log_output(self, lines: list[str]) -> None:
        for line in lines:
            log.info(f"{self._name}: {line}")
