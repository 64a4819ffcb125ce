"""A run's tasks, as environments that are built when first needed and then reused."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from mtsac.core.settings import MetaWorld, Task
from mtsac.suites.env import SEED_STRIDE, Env
from mtsac.suites.gym_env import GymEnv
from mtsac.suites.metaworld.names import GOALS


class Suite:
    def __init__(self, tasks: Sequence[Task], settings: MetaWorld, render: bool = False) -> None:
        self.tasks = tasks
        self._settings = settings
        self._render = render
        self._idle: dict[int, list[Env]] = defaultdict(list)

    def take(self, task: int) -> Env:
        """An environment for the caller alone. One that raised should not be given back."""
        return self._idle[task].pop() if self._idle[task] else self._build(self.tasks[task])

    def give_back(self, task: int, env: Env) -> None:
        self._idle[task].append(env)

    @contextmanager
    def borrow(self, task: int) -> Iterator[Env]:
        env = self.take(task)
        yield env
        self.give_back(task, env)

    def training_start(self, task: int, rng: np.random.Generator) -> tuple[int, int]:
        """The arguments of `Env.reset` for a training episode."""
        if self.tasks[task].gym is not None:
            return self._settings.goal_seed, int(rng.integers(SEED_STRIDE, 2**31))  # clear of evaluation's
        return self._settings.goal_seed, int(rng.integers(GOALS if self._settings.goals == "varied" else 1))

    def close(self) -> None:
        for envs in self._idle.values():
            while envs:
                envs.pop().close()

    def _build(self, task: Task) -> Env:
        if task.gym is not None:
            return GymEnv(task, self._render)
        from mtsac.suites.metaworld.env import MetaWorldEnv  # slow to import, and Gymnasium runs do without

        names = tuple(task.name for task in self.tasks if task.gym is None)
        return MetaWorldEnv(task.name, names, self._settings, self._render)
