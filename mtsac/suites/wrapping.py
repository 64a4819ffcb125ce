"""A task's `wrappers`, on any suite's environments."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium

from mtsac.core import parts
from mtsac.core.settings import Wrapper
from mtsac.errors import InputError
from mtsac.suites.env import Env
from mtsac.suites.gym_env import GymEnv
from mtsac.suites.probe import Environment, Traits


def wrapped(env: Environment, wrappers: Sequence[Wrapper]) -> Environment:
    for wrapper in wrappers:
        kind = parts.resolve("wrapper", wrapper.kind)
        if not (isinstance(kind, type) and issubclass(kind, gymnasium.Wrapper)):
            raise InputError(f"the wrapper '{wrapper.kind}' must be a subclass of gymnasium.Wrapper.")
        env = kind(env, **copy.deepcopy(wrapper.kwargs))
    return env


class AsGymnasium(gymnasium.Env[Any, Any]):
    """One of our own environments, for wrappers to go around. `start` is where its next reset begins."""

    def __init__(self, env: Env, traits: Traits) -> None:
        self.env, self.start = env, (0, 0)
        self.observation_space, self.action_space = traits.observations, traits.actions

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)  # for the wrappers' randomness
        return self.env.reset(*self.start), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self.env.step(action)
        return step.observation, step.reward, step.terminated, step.truncated, dict(step.info)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class Rewrapped(GymEnv):
    def __init__(self, inner: AsGymnasium, wrappers: Sequence[Wrapper]) -> None:
        super().__init__(wrapped(inner, wrappers))
        self._inner = inner
        self.reports_success, self.steps_per_frame = inner.env.reports_success, inner.env.steps_per_frame

    def reset(self, seed: int, goal: int, seed_bits: int = 31) -> Any:
        self._inner.start = seed, goal
        return super().reset(seed, goal, seed_bits)
