"""Workers that run inside the trainer's own process. They exchange the usual messages, but through no socket."""

import pkgutil
import time
from collections import deque
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from collectors.options import JOBS
from mtsac.envs.pool import EnvPool
from mtsac.errors import RunError
from mtsac.networks.building import plain_torch
from mtsac.policy_files import load_version
from mtsac.records.experience import Role
from mtsac.settings.schema import Config
from mtsac.wire import messages as m

Worker = Generator[m.Request, m.Answer, None]


def inline_worker(name: str, role: Role, folder: Path) -> Worker:
    """Run a worker as a generator, which yields each request and is sent each answer."""
    greeting = (yield m.Request("", name, 1, None, m.Hello(role))).work
    if isinstance(greeting, m.Identify):  # this process runs the trainer's code, whatever the files hold by now
        greeting = (yield m.Request("", name, 2, None, m.Hello(role, greeting.origin))).work
    if not isinstance(greeting, m.Welcome):
        return
    with closing(EnvPool(greeting.config)) as pool:
        job = pkgutil.resolve_name(JOBS[role])(greeting.config, pool, lambda: None)
        policy = None
        answer = yield m.Request(greeting.start, name, 3, None, m.Poll())
        while not isinstance(work := answer.work, m.Stop):
            if isinstance(work, m.Refused):
                raise RunError(f"the trainer refused its own {role} worker: {work.reason}")
            result: m.Ask = m.Poll()
            if isinstance(work, m.Act | m.Evaluate):
                with plain_torch(threads=1):  # as in a worker process: more threads would round differently
                    if answer.snapshot:
                        policy = load_version(policy, answer.snapshot, greeting.config, folder, role == "collect")
                    result = job(work, policy)
            holds = policy.version if policy else None
            answer = yield m.Request(greeting.start, name, answer.sequence + 1, holds, result)


class InlineWorkers:
    """The inline workers, and the `Transport` to them.

    Each time that the trainer waits for a request, one worker does its work. An evaluator goes before a collector.
    """

    def __init__(self, config: Config, folder: Path) -> None:
        self._folder = folder
        self.round_size = config.workers.collectors if config.train.deterministic else 1
        self.workers: dict[str, Worker] = {}
        self.requests: deque[m.Request] = deque()
        self.answers: dict[str, m.Answer] = {}  # by worker: the answer that it has not acted on yet

    def start(self, role: Role, count: int) -> None:
        """Add one evaluator, or enough collectors for a round. More would be no faster, so `count` is ignored."""
        for index in range(1 if role == "evaluate" else self.round_size):
            self.add(f"{role}-{index}", role)

    def add(self, name: str, role: Role) -> None:
        if name not in self.workers:
            self.workers[name] = inline_worker(name, role, self._folder)
            self.requests.append(next(self.workers[name]))

    def wait(self, seconds: float) -> bool:
        if seconds and not self.requests:
            if self.answers:
                self.run_worker(min(self.answers, key=lambda name: not name.startswith("evaluate")))
            else:
                time.sleep(seconds / 50)  # all workers wait for the trainer, which may be waiting for its compiler
        return bool(self.requests)

    def run_worker(self, name: str) -> None:
        """Give a worker its answer, and run the worker until its next request."""
        try:
            self.requests.append(self.workers[name].send(self.answers.pop(name)))
        except StopIteration:
            del self.workers[name]

    def receive(self) -> tuple[bytes, m.Request]:
        request = self.requests.popleft()
        return request.worker.encode(), request

    def send(self, route: bytes, answer: m.Answer) -> None:
        self.answers[route.decode()] = answer

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()
