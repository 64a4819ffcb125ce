"""A run's workers, as the main loop sees them: processes behind a socket, or turns in this one."""

import logging
import pkgutil
from contextlib import ExitStack
from typing import Protocol

from mtsac.records.experience import Role
from mtsac.settings.schema import Config
from mtsac.store.run_folder import RunFolder
from mtsac.wire.connection import FILE_NAME
from mtsac.wire.messages import Transport
from mtsac.workers import listening
from mtsac.workers.launchers import make_launcher
from mtsac.workers.roster import Roster
from mtsac.workers.supervisor import Supervisor

log = logging.getLogger(__name__)


class WorkerPool(Protocol):
    transport: Transport
    takes_turns: bool
    seats: int  # collectors in a lock-step round

    @property
    def replaced(self) -> int: ...

    def hire(self, role: Role, count: int) -> None: ...

    def dismiss(self, role: Role, roster: Roster) -> None: ...

    def check(self, roster: Roster) -> None:
        """Replace those that have died or hung."""

    def mark_finished(self) -> None: ...

    def close(self) -> None: ...


class ProcessWorkers:
    takes_turns = False

    def __init__(self, config: Config, folder: RunFolder) -> None:
        workers, self._folder = config.workers, folder
        self.seats = workers.collectors
        with ExitStack() as stack:
            self.transport: Transport = stack.enter_context(listening.listening(workers, folder))
            self._supervisor = Supervisor(make_launcher(config, folder.path / FILE_NAME), workers.timeout_seconds)
            stack.callback(self._supervisor.close)
            self._stack = stack.pop_all()
        log.info(f"starting up (collectors: {workers.collectors}, evaluators: {workers.evaluators})")

    @property
    def replaced(self) -> int:
        return self._supervisor.replaced

    def hire(self, role: Role, count: int) -> None:
        self._supervisor.add(role, count)

    def dismiss(self, role: Role, roster: Roster) -> None:
        self._supervisor.remove(role, roster)

    def check(self, roster: Roster) -> None:
        self._supervisor.check(roster)

    def mark_finished(self) -> None:
        listening.mark_finished(self._folder)

    def close(self) -> None:
        self._stack.close()


def inline_workers(config: Config, folder: RunFolder) -> WorkerPool:
    """By name, as the workers' commands are started: the library does not import its workers."""
    pool: WorkerPool = pkgutil.resolve_name("collectors.inline:InlineWorkers")(config)
    return pool
