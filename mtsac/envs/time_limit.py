"""Handles tasks that report their time limit as `terminated`, as robosuite's do.

After a terminal step, the critics expect no further reward. At a time limit that is wrong, since the
policy sees no clock.
"""

from typing import Any

import gymnasium

from mtsac.envs.env import Environment, layers
from mtsac.envs.info_keys import read_success


def with_time_limit(env: Environment, stated: int | None) -> Environment:
    """Report a time-out as truncated. Its step is the entry's `time_limit`, or else the task's attribute `horizon`."""
    if stated:
        return _TimeIsUp(gymnasium.wrappers.TimeLimit(env, stated), stated)
    horizons = (getattr(layer, "horizon", None) for layer in layers(env))
    horizon = next((steps for steps in horizons if type(steps) is int), None)
    return _TimeIsUp(env, horizon) if horizon else env


class _TimeIsUp(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Turns `terminated` into `truncated` at one step of each episode, unless that step is a success."""

    def __init__(self, env: Environment, limit: int) -> None:
        super().__init__(env)
        self._limit, self._steps = limit, 0

    def reset(self, **options: Any) -> Any:
        self._steps = 0
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        if terminated and self._steps == self._limit and not read_success(info, True):
            terminated, truncated = False, True
        return observation, reward, terminated, truncated, info
