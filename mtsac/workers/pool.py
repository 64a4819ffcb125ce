"""Sets up a run's workers: as processes behind a socket, or inside the trainer's own process."""

import logging
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from mtsac.records.experience import Role
from mtsac.settings.schema import Config
from mtsac.store.run_folder import RunFolder
from mtsac.wire.connection import FILE_NAME
from mtsac.wire.messages import Transport
from mtsac.workers.launchers import make_launcher
from mtsac.workers.listening import listening
from mtsac.workers.supervisor import Supervisor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerPool:
    """The trainer's means of starting its workers, talking to them and watching them."""

    transport: Transport
    start: Callable[[Role, int], None]  # starts this many workers of a role
    round_size: int  # the number of collectors in a lock-step round
    is_inline: bool = False  # the workers run only while the trainer waits for a request
    supervisor: Supervisor | None = None  # None if the workers are not processes

    def all_wait(self) -> bool:
        """Return whether the workers are processes, of which none is using a CPU of this machine at this moment."""
        return self.supervisor is not None and self.supervisor.all_wait()


@contextmanager
def process_workers(config: Config, folder: RunFolder) -> Iterator[WorkerPool]:
    """Open the trainer's socket, and yield a pool whose workers are processes. End the processes on exit."""
    settings = config.workers
    with listening(settings, folder) as server:
        launcher = make_launcher(config, folder.path / FILE_NAME)
        with closing(Supervisor(launcher, settings.timeout_seconds)) as supervisor:
            evaluators = settings.evaluators if config.is_scored else 0
            log.info(f"starting up (collectors: {settings.collectors}, evaluators: {evaluators})")
            yield WorkerPool(server, supervisor.add, settings.collectors, supervisor=supervisor)


@contextmanager
def inline_workers(config: Config, folder: RunFolder) -> Iterator[WorkerPool]:
    """Yield a pool whose workers run in this process."""
    # The class is looked up by name, because the `mtsac` package never imports the `collectors` package.
    with closing(pkgutil.resolve_name("collectors.inline:InlineWorkers")(config, folder.path)) as workers:
        yield WorkerPool(workers, workers.start, workers.round_size, is_inline=True)
