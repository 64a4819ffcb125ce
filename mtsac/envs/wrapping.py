"""Applies the `wrappers` of a task's entry, to the environments of any suite."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium

from mtsac.envs.env import Env, Environment
from mtsac.envs.gym_env import GymEnv
from mtsac.envs.key_order import with_keys_in_order
from mtsac.envs.normalizers import without
from mtsac.envs.probe import TaskTraits
from mtsac.envs.time_limit import with_time_limit
from mtsac.extensions import plugins
from mtsac.records.scores import Start
from mtsac.settings.schema import Task


def wrapped(env: Environment, task: Task) -> Environment:
    """Apply the entry's `wrappers`, `unwrap` and `time_limit`, and put the observation keys in its order."""
    base = gymnasium.vector.VectorWrapper if task.vector else gymnasium.Wrapper
    for wrapper in task.wrappers:
        wrapper_class = plugins.resolve("wrapper", wrapper.kind, base)
        env = wrapper_class(env, **copy.deepcopy(wrapper.kwargs))
    if task.unwrap:
        env = without(task.unwrap, env)
    return env if task.vector else with_keys_in_order(with_time_limit(env, task.time_limit), task)


class AsGymnasium(gymnasium.Env[Any, Any]):
    """Gives an `Env`, such as a Meta-World task, Gymnasium's interface, so that wrappers can go around it."""

    def __init__(self, env: Env, traits: TaskTraits, draw_start: Callable[[Any], Start]) -> None:
        self.env = env
        self.observation_space = traits.observations
        self.action_space = traits.actions
        self.start: Start | None = None  # where the next episode begins. If None, `draw_start` draws that.
        self._draw_start = draw_start

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)  # this seeds `np_random`, which the wrappers may use too
        return self._unflatten(self.env.reset(self.start or self._draw_start(self.np_random))), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self.env.step(action)
        return self._unflatten(step.observation), step.reward, step.terminated, step.truncated, dict(step.info)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _unflatten(self, observation: Any) -> Any:
        is_dict = isinstance(self.observation_space, gymnasium.spaces.Dict)
        return gymnasium.spaces.unflatten(self.observation_space, observation) if is_dict else observation


class Rewrapped(GymEnv):
    """Turns an `AsGymnasium`, with the task's wrappers around it, back into an `Env`."""

    def __init__(self, inner: AsGymnasium, task: Task) -> None:
        super().__init__(wrapped(inner, task))
        self._inner = inner
        self.reports_success = inner.env.reports_success
        self.steps_per_frame = inner.env.steps_per_frame

    def reset(self, start: Start) -> Any:
        self._inner.start = start  # Gymnasium's `reset` could pass only a seed through the wrappers
        return super().reset(start)
