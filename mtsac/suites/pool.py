"""Environments that are built when first needed, reused, and all closed in the end."""

from collections import defaultdict

from mtsac.core.settings import Config
from mtsac.suites.env import Camera, Env
from mtsac.suites.probe import close_quietly
from mtsac.suites.task_set import TaskSet


class EnvPool:
    def __init__(self, config: Config, camera: Camera | None = None) -> None:
        self.config, self.suite_of = config, TaskSet(config).suite_of
        self._camera = camera
        self._idle: dict[int, list[Env]] = defaultdict(list)
        self._open: list[Env] = []

    def take(self, task: int) -> Env:
        """An environment for the caller alone, to give back or, if it has raised, to discard."""
        if self._idle[task]:
            return self._idle[task].pop()
        self._open.append(self.suite_of[task].open(self.config.tasks[task], self._camera))
        return self._open[-1]

    def give_back(self, task: int, env: Env) -> None:
        self._idle[task].append(env)

    def discard(self, env: Env) -> None:
        self._open.remove(env)
        close_quietly(env)

    def close(self) -> None:
        self._idle.clear()
        while self._open:
            close_quietly(self._open.pop())
