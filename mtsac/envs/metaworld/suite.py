"""The suite of Meta-World tasks. The simulator is imported only when a task is made."""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, flatdim
from msgspec.structs import replace

from mtsac.envs.env import Camera, Env, Environment
from mtsac.envs.metaworld.names import BENCHMARKS, CAMERAS, GOALS, HAND_SIZE, HORIZON, MT50, STATE_SIZE
from mtsac.envs.probe import TaskTraits
from mtsac.envs.suite import Suite
from mtsac.envs.wrapping import AsGymnasium, Rewrapped, wrapped
from mtsac.errors import InputError, suggest
from mtsac.records.scores import Start
from mtsac.settings.schema import Task

log = logging.getLogger(__name__)


class MetaWorld(Suite):
    """Serves each entry that is a Meta-World task's name, such as reach-v3, or a task list, such as MT10."""

    tasks = MT50
    packages = ("metaworld", "mujoco")
    official_episodes = GOALS
    features = ("raw", "motion")
    needs_opengl = True
    pays_at_decisions = True

    @classmethod
    def expand(cls, task: Task) -> list[Task]:
        name = task.name.strip()
        if task.kwargs:
            raise ValueError(f"'{name}' has kwargs but no 'gym'. Meta-World tasks take the 'metaworld' settings.")
        if task.success_at == "last":
            raise ValueError("'success_at' is not for Meta-World, whose protocol counts a success at any step.")
        if name in MT50 or name.upper() in BENCHMARKS:
            return [replace(task, name=task_name) for task_name in BENCHMARKS.get(name.upper(), [name])]
        if (current := re.sub(r"-v[12]$", "-v3", name)) in MT50:
            raise ValueError(f"'{name}' is an old Meta-World name. Use '{current}'.")
        advice = suggest(name, [*MT50, *BENCHMARKS])
        raise ValueError(f"'{name}' is not a Meta-World task.{advice} For a Gymnasium task, write {{gym: {name}}}.")

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if self.config.metaworld.protocol == "standard":
            yield from self._conflicts_with_standard_protocol()
        cameras = self.config.metaworld.cameras
        for name in cameras:
            if name not in CAMERAS or cameras.count(name) > 1:
                yield "metaworld.cameras", f"names '{name}', and takes each of {', '.join(CAMERAS)} once at most."
        if cameras and self.config.policy.sees is None:
            yield (
                "policy.sees",
                f"must name its observation keys, or it would get the state too. Try [{', '.join(cameras)}, hand].",
            )
        limits = {"train.episode_steps": self.config.train.episode_steps, "eval.max_steps": self.config.eval.max_steps}
        for key, steps in limits.items():
            if steps > HORIZON and self._task_names == self.config.task_names:
                yield key, f"is {steps}, but Meta-World ends episodes after {HORIZON} steps. Lower it."

    def traits(self, task: Task) -> TaskTraits:
        if (task.name, self.config.metaworld.reward_version) == ("hand-insert-v3", "v1"):
            log.warning("under v1 rewards, Meta-World never reports success on hand-insert-v3")
        if self.config.metaworld.cameras:
            from mtsac.envs.opengl import drawing

            with drawing():  # this refuses a machine that cannot render, before any worker starts
                pass
        sparse = self.config.metaworld.reward_version == "sparse"
        if not task.wrappers:
            return self._stock_traits._replace(idle_reward=0.0 if sparse else None, pays_the_flag=sparse, may_end=False)
        traits = super().traits(task)
        changes_size = flatdim(traits.observations) != flatdim(self._stock_traits.observations)
        if changes_size and self.config.policy.features == "motion":
            raise InputError(
                f"the wrappers of task '{task.name}' change its observations' shape. Set 'policy.features: raw'."
            )
        return traits._replace(time_limits=(*traits.time_limits, HORIZON))

    def expert(self, name: str) -> Callable[[Any], Any]:
        from mtsac.envs.metaworld import lean

        return lean.expert(name)

    def is_stock(self, task: Task) -> bool:
        return not task.wrappers

    def build(self, task: Task, **more: Any) -> Environment:
        env = self._without_wrappers(task, Camera() if more.get("render_mode") else None)
        return wrapped(self._as_gymnasium(env), task)

    def open(self, task: Task, camera: Camera | None = None) -> Env:
        env = self._without_wrappers(task, camera)
        return Rewrapped(self._as_gymnasium(env), task) if task.wrappers else env

    @property
    def fixed_goal(self) -> bool:
        return self.config.metaworld.goals == "fixed"

    @property
    def background(self) -> list[int]:
        """List the features of the first object's orientation, and of the second object's pose."""
        if self.config.metaworld.cameras:
            return []
        features = list(range(7, 18))
        if self.config.policy.features == "raw":  # a raw observation holds the previous frame too
            features += range(25, 36)
        return features

    def training_goal(self, rng: np.random.Generator) -> int:
        return int(rng.integers(1 if self.fixed_goal else GOALS))

    def official_steps(self) -> int:
        return HORIZON

    def _conflicts_with_standard_protocol(self) -> Iterator[tuple[str, str]]:
        acting = self.config.policy
        rule = "but under 'metaworld.protocol: standard' the agent"
        if acting.action_repeat != 1:
            yield "policy.action_repeat", f"is {acting.action_repeat}, {rule} acts at every step. Remove it."
        if acting.features != "raw":
            yield "policy.features", f"is '{acting.features}', {rule} sees the raw observation. Remove it."
        if self.config.metaworld.cameras:
            yield "metaworld.cameras", f"is set, {rule} sees the raw observation. Remove one."
        for task in self.config.tasks:
            if task.wrappers and task.suite == "metaworld":
                yield "tasks", f"gives '{task.name}' wrappers, {rule} sees the unmodified task. Remove them."

    def _as_gymnasium(self, env: Env) -> AsGymnasium:
        return AsGymnasium(env, self._stock_traits, lambda rng: Start(self.config.start_seed, self.training_goal(rng)))

    def _without_wrappers(self, task: Task, camera: Camera | None = None) -> Env:
        from mtsac.envs.metaworld.env import MetaWorldEnv

        return MetaWorldEnv(task.name, self._task_names, self.config.metaworld, camera)

    @property
    def _stock_traits(self) -> TaskTraits:
        """Return the traits of any Meta-World task without wrappers."""
        settings = self.config.metaworld
        state = Box(-np.inf, np.inf, (STATE_SIZE,), np.float64)
        hand = Box(-np.inf, np.inf, (HAND_SIZE,), np.float64)
        image_shape = settings.image_size, settings.image_size, 3
        frames = [(name, Box(0, 255, image_shape, np.uint8)) for name in settings.cameras]
        observations = Dict([("state", state), ("hand", hand), *frames], sort_keys=False) if frames else state
        return TaskTraits(observations, Box(-1, 1, (4,), np.float32), (HORIZON,))

    @property
    def _task_names(self) -> tuple[str, ...]:
        """Return the run's Meta-World tasks, whose order decides which goals are drawn."""
        return tuple(task.name for task in self.config.tasks if task.suite == "metaworld")
