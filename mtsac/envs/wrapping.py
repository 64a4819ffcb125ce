"""A task's `wrappers`, on any suite's environments."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium

from mtsac.envs.env import Env, Environment
from mtsac.envs.gym_env import GymEnv
from mtsac.envs.key_order import with_keys_in_order
from mtsac.envs.normalizers import without
from mtsac.envs.probe import TaskTraits
from mtsac.extensions import plugins
from mtsac.records.scores import Start
from mtsac.settings.schema import Task


def wrapped(env: Environment, task: Task) -> Environment:
    base = gymnasium.vector.VectorWrapper if task.vector else gymnasium.Wrapper
    for wrapper in task.wrappers:
        env = plugins.resolve("wrapper", wrapper.kind, base)(env, **copy.deepcopy(wrapper.kwargs))
    env = without(task.unwrap, env) if task.unwrap else env
    return env if task.vector else with_keys_in_order(env, task)


class AsGymnasium(gymnasium.Env[Any, Any]):
    """One of our own environments, for wrappers to go around. `start`, if set, is where its next reset begins."""

    def __init__(self, env: Env, traits: TaskTraits, draw_start: Callable[[Any], Start]) -> None:
        self.env, self._draw_start = env, draw_start
        self.start: Start | None = None
        self.observation_space, self.action_space = traits.observations, traits.actions

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)  # for the wrappers' randomness too
        return self._by_part(self.env.reset(self.start or self._draw_start(self.np_random))), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self.env.step(action)
        return self._by_part(step.observation), step.reward, step.terminated, step.truncated, dict(step.info)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _by_part(self, observation: Any) -> Any:
        is_dict = isinstance(self.observation_space, gymnasium.spaces.Dict)
        return gymnasium.spaces.unflatten(self.observation_space, observation) if is_dict else observation


class Rewrapped(GymEnv):
    def __init__(self, inner: AsGymnasium, task: Task) -> None:
        super().__init__(wrapped(inner, task))
        self._inner = inner
        self.reports_success, self.steps_per_frame = inner.env.reports_success, inner.env.steps_per_frame

    def reset(self, start: Start) -> Any:
        self._inner.start = start
        return super().reset(start)
