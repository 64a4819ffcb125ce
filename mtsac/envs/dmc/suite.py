"""DeepMind Control, from `dm_control`. Only making a task imports it."""

import importlib
import math
import os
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
    packages = ("dm_control", "mujoco")
    needs_opengl = True

    @classmethod
    def expand(cls, task: Task) -> list[Task]:
        names = DMC10 if task.dmc is None and task.name.upper() == "DMC10" else ()
        return [replace(task, name=name, dmc=name) for name in names] or [
            replace(task, name=task.name or task.dmc or "", dmc=task.dmc or task.name)
        ]

    def return_range(self, task: Task, traits: TaskTraits) -> tuple[float, float] | None:
        """A stock task pays from 0 to 1 at each step. Wrappers may map those, or make them unknown."""
        if task.id.startswith("lqr") or traits.time_limit is None:
            return None
        with closing(self.build(task)) as env:
            *wrappers, bare = layers(env)
            ends = [0.0, 1.0]
            rewards = [step[-1] for step in play(bare)[1:]]
            for wrapper in reversed(wrappers):
                if isinstance(wrapper, gymnasium.RewardWrapper):
                    ends, rewards = ([float(wrapper.reward(one)) for one in some] for some in (ends, rewards))
            if wrappers and not np.allclose(rewards[0], play(env)[1][-1], rtol=1e-5, atol=0):
                return None
        low, high = sorted(traits.time_limit * end for end in ends)
        return (low, high) if low < high else None

    def make(self, name: str, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        require_extra(f"the task '{name}'", "dm_control", "dmc")
        suite = _import_suite()
        known = {
            f"{domain.replace('ball_in_', '')}-{task.replace('_', '-')}": (domain, task)
            for domain, task in suite.ALL_TASKS
        }
        if (key := name.replace("ball_in_", "")) not in known:
            raise ValueError(f"dm_control has no task '{name}'.{suggest(key, known)}")
        filmed, camera = kwargs.pop("render_mode", None), kwargs.pop("camera_name", 0)
        # Some tasks draw their model when they are made.
        env = suite.load(*known[key], task_kwargs={"random": 0} | kwargs)
        if not filmed:  # or quadruped-escape asks for OpenGL, to show it the terrain
            env.physics._make_rendering_contexts = lambda: None
        from mtsac.envs.dmc import lean

        if self.config.metaworld.lean and package_version("dm_control") == lean.COVERED_VERSION:
            lean.make_lean(env)
        return _Control(env, camera)


def _import_suite() -> Any:
    if not hasattr(np, "in1d"):  # which the quadruped still calls
        vars(np)["in1d"] = np.isin
    chosen = "MUJOCO_GL" in os.environ  # as it is for a video
    os.environ.setdefault("MUJOCO_GL", "disable")  # or it looks for a display
    try:
        return importlib.import_module("dm_control.suite")
    finally:
        if not chosen:
            del os.environ["MUJOCO_GL"]


class _Control(gymnasium.Env[Any, Any]):
    def __init__(self, env: Any, camera: str | int) -> None:
        self._env, self._camera, actions = env, camera, env.action_spec()
        parts = [(key, Box(-np.inf, np.inf, part.shape, np.float64)) for key, part in env.observation_spec().items()]
        self.observation_space = Dict(parts, sort_keys=False)
        low, high = (np.broadcast_to(end, actions.shape) for end in (actions.minimum, actions.maximum))
        self.action_space = Box(low, high, dtype=np.float64)
        self.spec = EnvSpec("dmc", max_episode_steps=math.ceil(env._step_limit) if env._step_limit < math.inf else None)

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
        terminated = bool(step.last() and step.discount == 0)
        return step.observation, step.reward, terminated, step.last() and not terminated, {}

    def render(self) -> Any:
        return self._env.physics.render(240, 320, self._camera)

    def close(self) -> None:
        self._env.close()
