"""A suite is a source of tasks, such as Meta-World, Gymnasium's registry, or a user's own collection."""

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
    """The base class of all suites, built in or a user's.

    A user's suite defines `make`. It may also override `defaults`, `expert`, `tasks`, `packages` and
    `official_episodes`. The other members are internal.
    """

    tasks: ClassVar[tuple[str, ...]] = ()  # an entry without a name means all of these. If empty, any name is accepted.
    packages: ClassVar[tuple[str, ...]] = ()  # the packages whose versions decide how the tasks behave
    official_episodes: ClassVar[int] = 0  # episodes per task in the official score that ends a run. 0: no such score.
    features: ClassVar[tuple[str, ...]] = ("raw",)  # the values of `policy.features` that the tasks support
    needs_opengl: ClassVar[bool] = False  # to record a video
    pays_at_decisions: ClassVar[bool] = False  # a held action earns its last step's reward, and not the mean

    def __init__(self, config: Config) -> None:
        self.config = config

    def make(self, name: str, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """Make a new environment. `kwargs` are those of the task's entry, with `render_mode` added for a video."""
        raise NotImplementedError(f"{type(self).__name__} must define make(name, **kwargs)")

    @classmethod
    def defaults(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return settings that replace the recipe's defaults when all of a run's tasks are from this suite.

        `given` holds the settings that the user has stated. Both mappings use dotted keys, such as "sac.discount".
        """
        return {}

    def expert(self, name: str) -> Callable[[Any], Any] | None:
        """Return a scripted policy for one episode, or None. The policy maps a flat observation to an action."""
        return None

    @classmethod
    def expand(cls, task: Task) -> list[Task]:
        """List the tasks that an entry of the config stands for. Raise a ValueError if the entry is wrong."""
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
        """Yield each config key whose value these tasks cannot work with, together with the reason."""
        yield from ()

    def packages_of(self, task: Task) -> tuple[str, ...]:
        """Return the packages whose versions decide how this task behaves."""
        return self.packages

    def unknown_to_workers(self) -> Iterator[str]:
        """Yield an error message for each task that this process can make, but a worker process could not."""
        yield from ()

    def traits(self, task: Task) -> TaskTraits:
        """Find out the task's spaces, time limit and other traits."""
        return probe(task.name, lambda: self.build(task))

    def return_range(self, task: Task, traits: TaskTraits) -> tuple[float, float] | None:
        """Return the lowest and the highest possible return of the task with its wrappers, or None if unknown."""
        return None

    def is_stock(self, task: Task) -> bool:
        """Return whether the suite knows all about the task, so that it need not be made and checked."""
        return False

    def open(self, task: Task, camera: Camera | None = None) -> Env:
        """Make an environment for rollouts to step. With a `camera`, it can also render frames for a video."""
        video_kwargs = {}
        if camera:
            video_kwargs["render_mode"] = "rgb_array"
            if camera.name:
                video_kwargs["camera_name"] = camera.name
        return GymEnv(self.build(task, **video_kwargs), only_last_success=task.success_at == "last")

    @property
    def fixed_goal(self) -> bool:
        """Return whether every episode of a task has the same goal."""
        return False

    @property
    def background(self) -> list[int]:
        """List the features that would only confuse a guide: another task's policy, which helps to explore.

        For the guide, these features are shifted so that their mean is the mean in the guide's own task.
        """
        return []

    def training_goal(self, rng: np.random.Generator) -> int:
        """Draw the number that decides a training episode's start. Evaluation uses numbers below `SEED_STRIDE`."""
        return int(rng.integers(SEED_STRIDE, 2**31))

    def official_steps(self) -> int:
        """Return the time limit of an episode in the official score."""
        return self.config.eval.max_steps

    def build(self, task: Task, **more: Any) -> gymnasium.Env[Any, Any]:
        """Make the task's Gymnasium environment with its wrappers. `more` adds to the entry's `kwargs`."""
        kwargs = copy.deepcopy(task.kwargs) | more  # a copy, since the task may change what it is given
        with own_command_line():
            env: Any = self.make(task.id, **kwargs)
            num_envs = getattr(getattr(env, "unwrapped", env), "num_envs", 1)
            if isinstance(env, gymnasium.vector.VectorEnv) or num_envs > 1:
                raise InputError(
                    f"task '{task.name}' is a batch of environments. Name what makes it, as in "
                    f"{{name: {task.name}, vector: 'gymnasium:make_vec', kwargs: {{id: Pendulum-v1, num_envs: 8}}}}."
                )
            return wrapped(env, task)


@contextmanager
def own_command_line() -> Iterator[None]:
    """Hide our command-line arguments from a task that parses `sys.argv`, and turn its `sys.exit` into an error."""
    arguments = sys.argv
    sys.argv = arguments[:1]
    try:
        yield
    except SystemExit as request:
        raise RuntimeError(f"it called sys.exit({request.code!r})") from request
    finally:
        sys.argv = arguments
