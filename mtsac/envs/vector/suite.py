"""The suite of batched simulators: anything that steps like Gymnasium's `VectorEnv`."""

import copy
import inspect
import itertools
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from mtsac.envs.env import UNOBSERVED, Environment, close_quietly
from mtsac.envs.goals.episode_log import has_goal_observations
from mtsac.envs.gym_env import array_maker
from mtsac.envs.info_keys import CORRECTION_KEY, NO_FLAG
from mtsac.envs.key_order import in_order
from mtsac.envs.normalizers import find_normalizers
from mtsac.envs.probe import TaskTraits, is_scored_at_the_end, probe_action, share_a_simulator, time_limits
from mtsac.envs.suite import Suite, own_command_line
from mtsac.envs.vector.simulator import VectorSimulator, as_array, first_of
from mtsac.envs.wrapping import wrapped
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.settings.schema import Task

_REQUIRED_ATTRIBUTES = "num_envs", "single_observation_space", "single_action_space", "metadata", "unwrapped"


class Vector(Suite):
    """Serves each entry that has `vector`, which names a function that makes the batch."""

    packages = ("gymnasium",)

    @classmethod
    def expand(cls, task: Task) -> list[Task]:
        if not (task.name and task.vector) or task.gym or task.instances or task.external:
            raise ValueError("a batched task has a `name` and `vector`, and no `gym`, `instances` or `external`.")
        if problem := plugins.problem_with_name("simulator", task.vector):
            raise ValueError(f"'vector' {problem}")
        return [task]

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if not self.config.off_policy:
            yield "algorithm", "is a3c, whose workers step one episode at a time, and cannot take a batched simulator."
        if self.config.train.guided_share:
            yield "train.guided_share", "has no effect on a batched simulator. Remove it."

    def traits(self, task: Task) -> TaskTraits:
        traits = super().traits(task)
        with plugins.blamed(f"task '{task.name}' failed"), closing(self.simulator(task)) as simulator:
            simulator.reset(0)
            batch = simulator.env.unwrapped
            traits = traits._replace(
                time_limits=tuple(filter(None, [simulator.time_limit])),
                scored_at_the_end=is_scored_at_the_end(batch),
            )
            sub_envs = batch.envs if isinstance(batch, gymnasium.vector.SyncVectorEnv) else []
            if any(share_a_simulator(env, next_env) for env, next_env in itertools.pairwise(sub_envs)):
                raise InputError(
                    f"the sub-environments of task '{task.name}' share one simulator object, so their episodes would "
                    "run into each other. Make a new environment for each of them."
                )
            # Gymnasium's own batches are made of single environments, which can be checked on their own.
            if factories := getattr(batch, "env_fns", ()):
                with closing(factories[0]()) as sub_env:
                    _check_sub_environment(task.name, sub_env, simulator.mode)
                    traits = traits._replace(
                        time_limits=time_limits(sub_env),
                        has_goals=traits.has_goals or has_goal_observations(sub_env),
                        scored_at_the_end=is_scored_at_the_end(sub_env),
                    )
        return traits

    def simulator(self, task: Task, **more: Any) -> VectorSimulator:
        """Make the whole batch. `more` adds to the entry's `kwargs`."""
        return VectorSimulator(lambda seed: self._make(task, seed, copy.deepcopy(task.kwargs) | more), task)

    def build(self, task: Task, **more: Any) -> "FirstSubEnvironment":
        return FirstSubEnvironment(self.simulator(task, **more))

    def _make(self, task: Task, seed: int, kwargs: dict[str, Any]) -> Any:
        """Call the entry's function, and add the entry's wrappers. Some simulators can be seeded only here."""
        make = plugins.resolve("simulator", task.id)
        env = None
        with own_command_line():
            takes_our_seed = "seed" in inspect.signature(make).parameters and "seed" not in kwargs
            if task.keeps_state or takes_our_seed:
                with suppress(TypeError):  # the function takes no seed after all
                    env = make(**kwargs | {"seed": seed})
            if env is None:
                env = make(**kwargs)
            if missing := [name for name in _REQUIRED_ATTRIBUTES if not hasattr(env, name)]:
                close_quietly(env)
                raise InputError(
                    f"task '{task.name}': {task.vector} gives no VectorEnv, since it has no '{missing[0]}'. "
                    "A single environment goes under 'gym'."
                )
            return wrapped(env, task)


def _check_sub_environment(name: str, env: Environment, mode: AutoresetMode | None) -> None:
    if normalizers := find_normalizers(env):
        raise InputError(
            f"the sub-environments of task '{name}' have {' and '.join(normalizers)}, whose statistics no "
            "checkpoint would hold. Leave that out: the policy and the learner do its job."
        )
    if mode is AutoresetMode.SAME_STEP and _reuses_its_observation(env):
        raise InputError(
            f"the sub-environments of task '{name}' write each observation into the same array, so the "
            "batch's 'final_obs' shows the next episode's start, and not the last observation. Return "
            "a copy from `step`, or use the autoreset mode NextStep."
        )


def _reuses_its_observation(env: Environment) -> bool:
    """Return whether a reset changes the observation that the step before it has returned."""
    as_array = array_maker(env.observation_space)
    env.reset(seed=0)
    observation = env.step(probe_action(env))[0]
    before_reset = as_array(observation).copy()
    env.reset(seed=1)
    return not np.array_equal(as_array(observation), before_reset, equal_nan=True)


class FirstSubEnvironment(gymnasium.Env[Any, Any]):
    """A batch's first sub-environment as a single environment, for probes, videos and recorded datasets.

    The other sub-environments take the same actions, and their results are ignored.
    """

    def __init__(self, simulator: VectorSimulator) -> None:
        self.simulator = simulator
        self.observation_space = in_order(simulator.env.single_observation_space, simulator.task.observation_keys)
        self.action_space = simulator.env.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._observation = first_of(self.simulator.reset(seed))
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        tree = self.simulator.tree
        flat_action = tree.flatten(action) if tree else np.asarray(action)
        steps = self.simulator.step(np.repeat(flat_action[None], self.simulator.num_envs, 0))
        ended = bool(steps.ended[0])
        terminated = bool(steps.terminated[0])
        info: dict[str, Any] = {}
        if ended and steps.blind:  # the simulator gives no last observation, so the previous observation is repeated
            info[UNOBSERVED] = True
        else:
            self._observation = first_of(steps.last if ended and steps.last is not None else steps.observations)
        if steps.success[0] != NO_FLAG:
            info["success"] = bool(steps.success[0])
        if steps.correction:
            corrected, executed_actions = steps.correction
            if corrected[0]:
                info[CORRECTION_KEY] = tree.unflatten(executed_actions[0]) if tree else executed_actions[0]
        return self._observation, float(steps.rewards[0]), terminated, ended and not terminated, info

    def render(self) -> Any:
        return as_array(self.simulator.env.render()[0])

    def close(self) -> None:
        self.simulator.close()
