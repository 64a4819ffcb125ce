"""A Gymnasium environment, as rollouts step it."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from mtsac.core.structure import describe, rebuild
from mtsac.suites.env import SEED_STRIDE, Step
from mtsac.suites.goals import Goals


def array_maker(space: gymnasium.Space[Any]) -> Callable[[Any], NDArray[Any]]:
    """What is no Box is flattened, exactly as a loaded policy does it."""
    if isinstance(space, gymnasium.spaces.Box):
        return np.asarray
    plain = rebuild(describe(space))
    return lambda observation: np.asarray(gymnasium.spaces.flatten(plain, observation))


class GymEnv:
    reports_success = False
    steps_per_frame = 1

    def __init__(self, env: gymnasium.Env[Any, Any], only_last_success: bool = False) -> None:
        self.goals, self._only_last_success = Goals.of(env), only_last_success
        self._env, self._as_array = env, array_maker(env.observation_space)

    def reset(self, seed: int, goal: int, seed_bits: int = 31) -> NDArray[Any]:
        return self._as_array(self._env.reset(seed=(seed * SEED_STRIDE + goal) % 2**seed_bits)[0])

    def step(self, action: Any, repeat: int = 1) -> Step:
        total, steps, success = 0.0, 0, None
        terminated = truncated = False
        while steps < repeat and not (terminated or truncated):
            observation, reward, terminated, truncated, info = self._env.step(copy.copy(action))  # it may write to it
            total += np.asarray(reward, dtype=float).item()
            steps += 1
            if (flag := info.get("success", info.get("is_success"))) is not None:
                counts = terminated or truncated or not self._only_last_success
                success = success or bool(flag > 0 and counts)
        # Over `repeat`, not `steps`: a reward at a terminal step then keeps its weight beside the others.
        return Step(
            self._as_array(observation), total / repeat, bool(terminated), bool(truncated), success, steps, info
        )

    def render(self) -> NDArray[Any]:
        return np.asarray(self._env.render())

    def close(self) -> None:
        self._env.close()
