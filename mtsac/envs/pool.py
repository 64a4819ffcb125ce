"""A worker's environments. Each is built when it is first needed, and is then reused."""

from collections import defaultdict

from mtsac.envs.env import Camera, Env, close_quietly
from mtsac.envs.goals.relabeler import GoalRelabeler
from mtsac.envs.gym_env import GymEnv
from mtsac.envs.task_set import TaskSet
from mtsac.envs.vector.simulator import VectorSimulator
from mtsac.envs.vector.suite import Vector
from mtsac.errors import InputError
from mtsac.settings.schema import Config


class EnvPool:
    """Lends environments out, and closes all of them in the end."""

    def __init__(self, config: Config, camera: Camera | None = None) -> None:
        self.config, self.suite_of = config, TaskSet(config).suite_of
        self._camera = camera
        self._idle: dict[int, list[Env]] = defaultdict(list)
        self._open: list[Env | GoalRelabeler | VectorSimulator] = []
        self._relabelers: dict[int, GoalRelabeler] = {}
        self._simulators: dict[int, VectorSimulator] = {}

    def take(self, task: int, new: bool = False) -> Env:
        """Lend out an environment. The caller gives it back, or discards it if it has raised."""
        if self._idle[task] and not new:
            return self._idle[task].pop()
        env = self.suite_of[task].open(self.config.tasks[task], self._camera)
        idle = [spare for envs in self._idle.values() for spare in envs]
        if isinstance(env, GymEnv) and any(
            isinstance(other, GymEnv) and other.simulator is env.simulator and other not in idle for other in self._open
        ):
            raise InputError(
                f"task '{self.config.task_names[task]}' was made as the same object as an environment that is in "
                "mid-episode. Make a new object at each call, or give its entry 'instances: 1'."
            )
        self._open.append(env)
        return env

    def relabeler(self, task: int, batched: bool) -> GoalRelabeler:
        """Return the task's relabeler, which has an instance of the task to itself."""
        if task not in self._relabelers:
            self._relabelers[task] = GoalRelabeler(self.suite_of[task].build(self.config.tasks[task]), batched)
            self._open.append(self._relabelers[task])
        return self._relabelers[task]

    def simulator(self, task: int) -> VectorSimulator:
        """Return the batched simulator of a `vector` task. It is the same object until it is discarded."""
        if self._simulators.get(task) not in self._open:
            suite = self.suite_of[task]
            assert isinstance(suite, Vector)
            self._simulators[task] = suite.simulator(self.config.tasks[task])
            self._open.append(self._simulators[task])
        return self._simulators[task]

    def give_back(self, task: int, env: Env) -> None:
        self._idle[task].append(env)

    def discard(self, env: Env | VectorSimulator) -> None:
        self._open.remove(env)
        close_quietly(env)

    def close(self) -> None:
        self._idle.clear()
        self._relabelers.clear()
        while self._open:
            close_quietly(self._open.pop())
