"""Gymnasium tasks."""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from mtsac.core.settings import Task
from mtsac.suites.env import SEED_STRIDE, Step


def make(task: Task, **kwargs: Any) -> gymnasium.Env[Any, Any]:
    assert task.gym is not None
    return gymnasium.make(task.gym, **{"disable_env_checker": True, **task.kwargs, **kwargs})


class GymEnv:
    reports_success = False

    def __init__(self, task: Task, render: bool = False) -> None:
        self._env = make(task, render_mode="rgb_array") if render else make(task)

    def reset(self, seed: int, goal: int) -> NDArray[Any]:
        return np.asarray(self._env.reset(seed=(seed * SEED_STRIDE + goal) % 2**32)[0])

    def step(self, action: Any, repeat: int = 1) -> Step:
        total, steps, success = 0.0, 0, None
        terminated = truncated = False
        while steps < repeat and not (terminated or truncated):
            observation, reward, terminated, truncated, info = self._env.step(action)
            total += np.asarray(reward, dtype=float).item()
            steps += 1
            if (flag := info.get("success", info.get("is_success"))) is not None:
                success = success or bool(flag > 0)
        # Over `repeat`, not `steps`: a reward at a terminal step then keeps its weight beside the others.
        return Step(np.asarray(observation), total / repeat, bool(terminated), bool(truncated), success, steps)

    def render(self) -> NDArray[Any]:
        return np.asarray(self._env.render())

    def close(self) -> None:
        self._env.close()
