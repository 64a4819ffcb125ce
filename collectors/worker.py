"""The loop that every worker runs: ask, do, report."""

import logging
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from typing import Any, Protocol

from mtsac.acting.policy import Policy, load
from mtsac.envs.env import HEARTBEAT
from mtsac.envs.pool import EnvPool
from mtsac.errors import NOT_FAULTS
from mtsac.records.experience import Fault
from mtsac.settings.schema import Config
from mtsac.wire.client import Client
from mtsac.wire.messages import Act, Ask, Evaluate, Poll, Rejoin, Stop

log = logging.getLogger(__name__)

Heartbeat = Callable[[], None]

# Work fetched before a chunk that took longer than this is stale, and a round trip is cheap beside such a chunk.
_SLOW_SECONDS = 3.0


class Job(Protocol):
    def __init__(self, config: Config, pool: EnvPool, heartbeat: Heartbeat) -> None: ...

    def __call__(self, work: Any, policy: Policy) -> Ask: ...


# A task may also call sys.exit.
TASK_ERRORS = (Exception, SystemExit)


def fault_of(task: int) -> Fault:
    """Describe the exception that is being handled."""
    if isinstance(error := sys.exception(), NOT_FAULTS):
        raise error
    return Fault(task, traceback.format_exc()[-10_000:].rstrip().encode(errors="replace").decode())


def work_until_the_end(client: Client, kind: type[Job], niceness: int) -> None:
    os.nice(max(niceness, 0))  # only now, or a busy machine would stretch the imports to a minute
    HEARTBEAT.set(client.heartbeat)
    with closing(client):
        while client.join() and client.config:
            log.info(f"joined the run as {client.name}")
            with closing(EnvPool(client.config)) as pool:
                if isinstance(_work(client, client.config, kind(client.config, pool, client.heartbeat)), Stop):
                    break
    log.info("the run is over")


def _work(client: Client, config: Config, job: Job) -> Stop | Rejoin:
    policy: Policy | None = None
    result: Ask | None = None
    slow = False
    work = client.ask(Poll())
    while not isinstance(work, Stop | Rejoin):
        if not isinstance(work, Act | Evaluate) or (result and slow):
            work, result = client.ask(result or Poll()), None
            continue
        policy, began = load(policy, client.snapshot, config), time.monotonic()  # the only place where weights change
        if isinstance(work, Act) and work.ahead and not slow:
            client.send(result or Poll())  # the answer arrives while this chunk is collected
            result = job(work, policy)
            work = client.receive()
        else:
            work = client.ask(job(work, policy))
        slow = time.monotonic() - began > _SLOW_SECONDS
    return work
