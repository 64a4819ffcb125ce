"""The suite of DeepMind Control tasks. `dm_control` is imported only when a task is made."""

import importlib
import math
import os
import re
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict
from msgspec.structs import replace

from mtsac.envs.env import layers
from mtsac.envs.probe import TaskTraits, play
from mtsac.envs.suite import Suite
from mtsac.errors import Unstable, require_extra, suggest
from mtsac.machine import package_version
from mtsac.settings.schema import Task

DMC10 = (
    "cartpole-swingup", "cheetah-run", "walker-walk", "walker-run", "finger-spin",
    "finger-turn-hard", "reacher-hard", "cup-catch", "hopper-hop", "fish-swim",
)  # fmt: skip


class DeepMindControl(Suite):
    """Serves each entry that has `dmc`, such as {dmc: walker-walk}, and the task list `DMC10`."""

    packages = ("dm_control", "mujoco")
    needs_opengl = True

    @classmethod
    def expand(cls, task: Task) -> list[Task]:
        if task.dmc is None and task.name.upper() == "DMC10":
            return [replace(task, name=name, dmc=name) for name in DMC10]
        return [replace(task, name=task.name or task.dmc or "", dmc=task.dmc or task.name)]

    def return_range(self, task: Task, traits: TaskTraits) -> tuple[float, float] | None:
        """Return the range of returns, given that a stock task pays from 0 to 1 at each step.

        Reward wrappers are applied to that range. If any other wrapper changes the reward, the range is unknown.
        """
        if task.id.startswith("lqr") or traits.time_limit is None:  # the lqr tasks' rewards are unbounded
            return None
        with closing(self.build(task)) as env:
            *wrappers, bare = layers(env)
            reward_bounds = [0.0, 1.0]
            expected_reward = float(play(bare).rewards[0])
            for wrapper in reversed(wrappers):
                if isinstance(wrapper, gymnasium.RewardWrapper):
                    reward_bounds = [float(wrapper.reward(bound)) for bound in reward_bounds]
                    expected_reward = float(wrapper.reward(expected_reward))
            if wrappers and not np.allclose(expected_reward, play(env).rewards[0], rtol=1e-5, atol=0):
                return None
        low, high = sorted(traits.time_limit * bound for bound in reward_bounds)
        return (low, high) if low < high else None

    def make(self, name: str, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        require_extra(f"the task '{name}'", "dm_control", "dmc")
        suite = _import_suite()
        known = {_plain_name(f"{domain}-{task}"): (domain, task) for domain, task in suite.ALL_TASKS}
        if (key := _plain_name(name)) not in known:
            raise ValueError(f"dm_control has no task '{name}'.{suggest(key, known)}")
        renders = kwargs.pop("render_mode", None)
        camera = kwargs.pop("camera_name", 0)
        # Some tasks draw a random model when they are made. A fixed seed gives every instance the same model.
        env = suite.load(*known[key], task_kwargs={"random": 0} | kwargs)
        if not renders:  # quadruped-escape would ask for OpenGL at each reset, to upload its terrain
            env.physics._make_rendering_contexts = lambda: None
        from mtsac.envs.dmc import lean

        if self.config.metaworld.lean and package_version("dm_control") == lean.COVERED_VERSION:
            lean.make_lean(env)
        return _ControlAsGymnasium(env, camera)


def _plain_name(name: str) -> str:
    """Give the usual spellings of a task one form. `ball_in_cup/catch` becomes `cup-catch`."""
    return re.sub("[_/]", "-", name).removeprefix("ball-in-")


def _import_suite() -> Any:
    """Import `dm_control.suite` so that it works without a display, and with the current numpy."""
    if not hasattr(np, "in1d"):  # numpy has removed this function, and the quadruped tasks still call it
        vars(np)["in1d"] = np.isin
    has_backend = "MUJOCO_GL" in os.environ  # the user has chosen one, or a video is being recorded
    os.environ.setdefault("MUJOCO_GL", "disable")
    try:
        return importlib.import_module("dm_control.suite")
    finally:
        if not has_backend:
            del os.environ["MUJOCO_GL"]


class _ControlAsGymnasium(gymnasium.Env[Any, Any]):
    """Gives a dm_control environment Gymnasium's interface."""

    def __init__(self, env: Any, camera: str | int) -> None:
        self._env = env
        self._camera = camera
        boxes = [(key, Box(-np.inf, np.inf, spec.shape, np.float64)) for key, spec in env.observation_spec().items()]
        self.observation_space = Dict(boxes, sort_keys=False)
        actions = env.action_spec()
        low = np.broadcast_to(actions.minimum, actions.shape)
        high = np.broadcast_to(actions.maximum, actions.shape)
        self.action_space = Box(low, high, dtype=np.float64)
        time_limit = math.ceil(env._step_limit) if env._step_limit < math.inf else None
        self.spec = EnvSpec("dmc", max_episode_steps=time_limit)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._env.task.random.seed(seed)
        return self._env.reset().observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        from dm_control.rl.control import PhysicsError

        try:
            step = self._env.step(action)
        except PhysicsError as error:
            raise Unstable(str(error)) from None
        terminated = bool(step.last() and step.discount == 0)  # at a time limit, the discount stays 1
        return step.observation, step.reward, terminated, step.last() and not terminated, {}

    def render(self) -> Any:
        return self._env.physics.render(240, 320, self._camera)

    def close(self) -> None:
        self._env.close()
