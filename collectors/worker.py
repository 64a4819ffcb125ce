"""The loop that every worker process runs: ask the trainer for work, do the work, and report the result."""

import logging
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from typing import Any, Protocol

from mtsac.acting.policy import Policy
from mtsac.envs.env import HEARTBEAT
from mtsac.envs.pool import EnvPool
from mtsac.errors import NOT_FAULTS
from mtsac.policy_files import load_version
from mtsac.records.experience import Fault
from mtsac.settings.schema import Config
from mtsac.wire.client import Client
from mtsac.wire.messages import Act, Ask, Evaluate, Poll, Rejoin, Stop

log = logging.getLogger(__name__)

TASK_ERRORS = (Exception, SystemExit)  # what a task may raise. Some tasks call `sys.exit`.
# After a chunk that took longer than this, work that was fetched ahead is dropped, because its weights are stale.
_SLOW_SECONDS = 3.0

Heartbeat = Callable[[], None]  # called during long work, to tell the trainer that it is making progress


class Job(Protocol):
    """What a worker of one role does: it turns a piece of work and a policy into a result for the trainer."""

    def __init__(self, config: Config, pool: EnvPool, heartbeat: Heartbeat) -> None: ...

    def __call__(self, work: Any, policy: Policy) -> Ask: ...


def fault_of(task: int) -> Fault:
    """Describe the exception that is being handled, as a fault of this task. Raise it again if no task is to blame."""
    if isinstance(error := sys.exception(), NOT_FAULTS):
        raise error
    return Fault(task, traceback.format_exc()[-10_000:].rstrip().encode(errors="replace").decode())


def work_until_the_end(client: Client, job_class: type[Job], niceness: int) -> None:
    """Join the run and work until it is over. Join again after each restart of the trainer."""
    os.nice(max(niceness, 0))  # only after the imports, which could otherwise take a minute on a busy machine
    HEARTBEAT.set(client.heartbeat)
    with closing(client):
        while client.join() and client.config:
            log.info(f"joined the run as {client.name}")
            with closing(EnvPool(client.config)) as pool:
                if isinstance(_work(client, client.config, job_class(client.config, pool, client.heartbeat)), Stop):
                    break
    log.info("the run is over")


def _work(client: Client, config: Config, job: Job) -> Stop | Rejoin:
    """Do the trainer's work until the trainer stops or restarts. Return the message that said so."""
    policy: Policy | None = None
    result: Ask | None = None  # a result that has not been sent yet
    was_slow = False
    work = client.ask(Poll())
    while not isinstance(work, Stop | Rejoin):
        if not isinstance(work, Act | Evaluate) or (result and was_slow):
            work = client.ask(result or Poll())
            result = None
            continue
        # The weights change only here, so all of a chunk or a job runs on one version.
        policy = load_version(policy, client.snapshot, config, client.folder, collects=isinstance(work, Act))
        began = time.monotonic()
        if isinstance(work, Act) and work.ahead and not was_slow:
            client.send(result or Poll())  # the answer arrives while this chunk is collected
            result = job(work, policy)
            work = client.receive()
        else:
            work = client.ask(job(work, policy))
        was_slow = time.monotonic() - began > _SLOW_SECONDS
    return work
