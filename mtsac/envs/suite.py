"""A suite: a source of tasks. The built-in ones and a user's derive from this class."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import gymnasium
import numpy as np
from msgspec.structs import replace

from mtsac.envs.env import Camera, Env
from mtsac.envs.gym_env import GymEnv
from mtsac.envs.probe import TaskTraits, probe
from mtsac.envs.wrapping import wrapped
from mtsac.errors import InputError, suggest
from mtsac.records.scores import SEED_STRIDE
from mtsac.settings.schema import Config, Task


class Suite:
    """Public: `make`, `defaults`, `expert`, `tasks`, `packages` and `official_episodes`."""

    tasks: ClassVar[tuple[str, ...]] = ()  # what an entry without a name stands for; if empty, any name will do
    packages: ClassVar[tuple[str, ...]] = ()  # whose versions decide how the tasks behave
    official_episodes: ClassVar[int] = 0  # for each task, in the scores that end a run
    features: ClassVar[tuple[str, ...]] = ("raw",)
    needs_opengl: ClassVar[bool] = False
    pays_at_decisions: ClassVar[bool] = False  # a held action gets its last step's reward, and not the mean

    def __init__(self, config: Config) -> None:
        self.config = config

    def make(self, name: str, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """A new environment, given its entry's `kwargs` and, for a video, `render_mode`."""
        raise NotImplementedError(f"{type(self).__name__} must define make(name, **kwargs)")

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return defaults over the recipe, if all tasks are this suite's. Both are settings by dotted key."""
        return {}

    def expert(self, name: str) -> Callable[[Any], Any] | None:
        """A scripted policy for one episode, from a flat observation to an action, if the suite has one."""
        return None

    @classmethod
    def expand(cls, task: Task) -> list[Task]:
        """The tasks that an entry stands for. A ValueError says what is wrong with it."""
        if task.gym is not None:
            raise ValueError(f"'gym' is for Gymnasium's own tasks, and this one is from '{task.suite}'.")
        if not task.name and cls.tasks:
            return [replace(task, name=name) for name in cls.tasks]
        if not task.name:
            raise ValueError(f"'{task.suite}' lists no tasks, so the entry needs a name.")
        if cls.tasks and task.name not in cls.tasks:
            raise ValueError(f"'{task.suite}' has no task '{task.name}'.{suggest(task.name, cls.tasks)}")
        return [task]

    def conflicts(self) -> Iterator[tuple[str, str]]:
        """Yield each key that these tasks cannot work with, and what is wrong with it."""
        yield from ()

    def packages_of(self, task: Task) -> tuple[str, ...]:
        return self.packages

    def unknown_to_workers(self) -> Iterator[str]:
        """Yield a refusal for each task that only this process can make."""
        yield from ()

    def traits(self, task: Task) -> TaskTraits:
        return probe(task.name, lambda: self.build(task))

    def return_range(self, task: Task, traits: TaskTraits) -> tuple[float, float] | None:
        """The least and the most that the task, as it is made, can return, where the suite knows that."""
        return None

    def is_stock(self, task: Task) -> bool:
        """Whether all is known of the task without making it."""
        return False

    def open(self, task: Task, camera: Camera | None = None) -> Env:
        filming = {"render_mode": "rgb_array"} | ({"camera_name": camera.name} if camera.name else {}) if camera else {}
        return GymEnv(self.build(task, **filming), only_last_success=task.success_at == "last")

    @property
    def fixed_goal(self) -> bool:
        return False

    @property
    def background(self) -> list[int]:
        """The features that a guide is shown at the values that it is used to."""
        return []

    def training_goal(self, rng: np.random.Generator) -> int:
        return int(rng.integers(SEED_STRIDE, 2**31))  # clear of evaluation's

    def official_steps(self) -> int:
        return self.config.eval.max_steps

    def build(self, task: Task, **more: Any) -> gymnasium.Env[Any, Any]:
        """The task gets its own copy of its settings."""
        with own_command_line():
            env: Any = self.make(task.id, **copy.deepcopy(task.kwargs) | more)
            if (
                isinstance(env, gymnasium.vector.VectorEnv)
                or getattr(getattr(env, "unwrapped", env), "num_envs", 1) > 1
            ):
                raise InputError(
                    f"task '{task.name}' is a batch of environments. Name what makes it, as in "
                    f"{{name: {task.name}, vector: 'gymnasium:make_vec', kwargs: {{id: Pendulum-v1, num_envs: 8}}}}."
                )
            return wrapped(env, task)


@contextmanager
def own_command_line() -> Iterator[None]:
    """A task that is made inside sees none of ours, and cannot end the process."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    except SystemExit as request:
        raise RuntimeError(f"it called sys.exit({request.code!r})") from request
    finally:
        sys.argv = arguments
