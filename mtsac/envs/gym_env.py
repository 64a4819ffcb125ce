"""Puts a Gymnasium environment behind the `Env` interface."""

import copy
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from mtsac.envs.env import Environment, Step
from mtsac.envs.goals.episode_log import EpisodeLog, goal_layer
from mtsac.envs.info_keys import read_correction, read_success
from mtsac.records.scores import Start
from mtsac.spaces.action_tree import mixed_tree
from mtsac.spaces.structure import describe, rebuild


def array_maker(space: gymnasium.Space[Any]) -> Callable[[Any], NDArray[Any]]:
    """Return a function from an observation to one array. An observation that is no Box is flattened."""
    if isinstance(space, gymnasium.spaces.Box):
        return np.asarray
    plain = rebuild(describe(space))
    return lambda observation: np.asarray(gymnasium.spaces.flatten(plain, observation))


def seed_globals(seed: int) -> None:
    """Seed the global random streams, since many tasks draw from those and not from their `np_random`."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


class GymEnv:
    """Holds actions, and reads success and corrections from `info`."""

    reports_success = False
    pays_at_decisions = False
    steps_per_frame = 1

    def __init__(self, env: Environment, only_last_success: bool = False) -> None:
        self.episode_log: EpisodeLog | None = None
        self._only_last_success, self._stack = only_last_success, ExitStack()
        self._env, self._as_array = env, array_maker(env.observation_space)
        tree = mixed_tree(env.action_space)
        # The task gets a copy of each action, since some write into it.
        self._as_own_action: Callable[[Any], Any] = tree.unflatten if tree else copy.copy
        self._as_flat_action: Callable[[Any], Any] = tree.flatten if tree else np.array
        self.simulator = env.unwrapped
        self._renderer = getattr(env.unwrapped, "mujoco_renderer", None)

    def record(self) -> EpisodeLog:
        """Keep each episode's steps for hindsight from now on, and return the log that holds them."""
        if self.episode_log is None:
            self.episode_log = EpisodeLog()
            self._stack.enter_context(self.episode_log.logging_steps_of(goal_layer(self._env)))
        return self.episode_log

    def reset(self, start: Start) -> NDArray[Any]:
        seed_globals(start.reset_seed)
        return self.begin(start.reset_seed)

    def begin(self, seed: int | None = None) -> NDArray[Any]:
        """Reset the environment, and leave the global random streams alone."""
        self._take_context()
        observation = self._as_array(self._env.reset(seed=seed)[0])
        if self.episode_log:
            self.episode_log.log_decision(None, 0, Step(observation, 0.0))
        return observation

    def step(self, action: Any, repeat: int = 1, look: bool = True) -> Step:
        self._take_context()
        total, steps, success, corrections = 0.0, 0, None, {}
        terminated = truncated = False
        while steps < repeat and not (terminated or truncated):
            observation, reward, terminated, truncated, info = self._env.step(self._as_own_action(action))
            total += np.asarray(reward, dtype=float).item()
            steps += 1
            if (correction := read_correction(info)) is not None:
                corrections[steps] = self._as_flat_action(correction)
            if (flag := read_success(info, bool(terminated or truncated) or not self._only_last_success)) is not None:
                success = success or flag
        # Divided by `repeat` and not by `steps`, so that a terminal step's reward keeps its weight beside the others.
        step = Step(
            self._as_array(observation), total / repeat, bool(terminated), bool(truncated), success, steps, info
        )
        if corrections:
            executed = [np.reshape(corrections.get(index + 1, action), np.shape(action)) for index in range(steps)]
            step = step._replace(executed=np.array(executed))
        if self.episode_log:
            self.episode_log.log_decision(action, repeat, step)
        return step

    def render(self) -> NDArray[Any]:
        self._take_context()
        return np.asarray(self._env.render())

    def close(self) -> None:
        self._take_context()
        self._stack.close()
        self._env.close()

    def _take_context(self) -> None:
        """Make this task's OpenGL context current. Gymnasium would draw in the one that was made last."""
        if viewer := getattr(self._renderer, "viewer", None):
            viewer.make_context_current()
