"""Workers that take turns with the trainer in its own process. They send the same messages, with no wire between."""

import pkgutil
import time
from collections import deque
from collections.abc import Generator
from contextlib import closing

from collectors.options import JOBS
from mtsac.acting.policy import load
from mtsac.envs.pool import EnvPool
from mtsac.errors import RunError
from mtsac.networks.building import plain_torch
from mtsac.records.experience import Role
from mtsac.settings.schema import Config
from mtsac.wire import messages as m

Worker = Generator[m.Request, m.Answer, None]


def inline_worker(name: str, role: Role) -> Worker:
    greeting = (yield m.Request("", name, 1, None, m.Hello(role))).work
    if isinstance(greeting, m.Identify):  # it is the trainer's own code, whatever has become of the files
        greeting = (yield m.Request("", name, 2, None, m.Hello(role, greeting.origin))).work
    if not isinstance(greeting, m.Welcome):
        return
    with closing(EnvPool(greeting.config)) as pool:
        job = pkgutil.resolve_name(JOBS[role])(greeting.config, pool, lambda: None)
        policy, answer = None, (yield m.Request(greeting.start, name, 3, None, m.Poll()))
        while not isinstance(work := answer.work, m.Stop):
            if isinstance(work, m.Refused):
                raise RunError(f"the trainer refused its own {role} worker: {work.reason}")
            result: m.Ask = m.Poll()
            if isinstance(work, m.Act | m.Evaluate):
                with plain_torch(threads=1):  # as in a worker's process: more would round differently
                    policy = load(policy, answer.snapshot, greeting.config) if answer.snapshot else policy
                    result = job(work, policy)
            holds = policy.version if policy else None
            answer = yield m.Request(greeting.start, name, answer.sequence + 1, holds, result)


class InlineWorkers:
    """It is its own transport: the trainer's wait for a request is one worker's turn. Scoring goes first."""

    takes_turns = True
    replaced = 0

    def __init__(self, config: Config) -> None:
        self.transport = self
        self.seats = config.workers.collectors if config.train.deterministic else 1
        self.workers: dict[str, Worker] = {}
        self.requests: deque[m.Request] = deque()
        self.answers: dict[str, m.Answer] = {}

    def hire(self, role: Role, count: int) -> None:
        for index in range(1 if role == "evaluate" else self.seats):
            self.add(f"{role}-{index}", role)

    def add(self, name: str, role: Role) -> None:
        if name not in self.workers:
            self.workers[name] = inline_worker(name, role)
            self.requests.append(next(self.workers[name]))

    def wait(self, seconds: float) -> bool:
        if seconds and not self.requests:
            if self.answers:
                self.take_turn(min(self.answers, key=lambda name: not name.startswith("evaluate")))
            else:
                time.sleep(seconds / 50)  # all wait for the trainer, which may be waiting for its compiler
        return bool(self.requests)

    def take_turn(self, name: str) -> None:
        try:
            self.requests.append(self.workers[name].send(self.answers.pop(name)))
        except StopIteration:
            del self.workers[name]

    def receive(self) -> tuple[bytes, m.Request]:
        request = self.requests.popleft()
        return request.worker.encode(), request

    def send(self, route: bytes, answer: m.Answer) -> None:
        self.answers[route.decode()] = answer

    def dismiss(self, role: Role, roster: object) -> None:
        """They are told to stop when they next ask."""

    def check(self, roster: object) -> None:
        pass

    def mark_finished(self) -> None:
        pass

    def close(self) -> None:
        for worker in self.workers.values():
            worker.close()
