"""Whatever a callable gives that steps like Gymnasium's `VectorEnv`."""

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
from mtsac.envs.goals.episode_log import has_goal_parts
from mtsac.envs.gym_env import array_maker
from mtsac.envs.info_keys import CORRECTION_KEY, NO_FLAG
from mtsac.envs.key_order import in_order
from mtsac.envs.normalizers import find_normalizers
from mtsac.envs.probe import TaskTraits, is_scored_at_the_end, share_a_simulator, time_limits, usual_action
from mtsac.envs.suite import Suite, own_command_line
from mtsac.envs.vector.simulator import VectorSimulator, as_array, first_of
from mtsac.envs.wrapping import wrapped
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.settings.schema import Task

_NEEDED = "num_envs", "single_observation_space", "single_action_space", "metadata", "unwrapped"


class Vector(Suite):
    packages = ("gymnasium",)

    @classmethod
    def expand(cls, task: Task) -> list[Task]:
        if not (task.name and task.vector) or task.gym or task.instances or task.external:
            raise ValueError("a batched task has a `name` and `vector`, and no `gym`, `instances` or `external`.")
        if problem := plugins.misnaming("simulator", task.vector):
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
                has_goals=has_goal_parts(traits.observations),
                scored_at_the_end=is_scored_at_the_end(batch),
            )
            members = batch.envs if isinstance(batch, gymnasium.vector.SyncVectorEnv) else []
            if any(share_a_simulator(one, other) for one, other in itertools.pairwise(members)):
                raise InputError(
                    f"the members of task '{task.name}' share one simulator object, so their episodes would run into "
                    "each other. Make a new environment for each member."
                )
            for make in getattr(batch, "env_fns", ())[:1]:  # Gymnasium's own batches are made of single environments
                with closing(make()) as member:
                    if scalers := find_normalizers(member):
                        raise InputError(
                            f"the members of task '{task.name}' have {' and '.join(scalers)}, whose statistics no "
                            "checkpoint would hold. Leave that out: the policy and the learner do its job."
                        )
                    if simulator.mode is AutoresetMode.SAME_STEP and _reuses_its_observation(member):
                        raise InputError(
                            f"the members of task '{task.name}' write each observation into the same array, so the "
                            "batch's 'final_obs' shows the next episode's start, and not the last observation. Return "
                            "a copy from `step`, or use the autoreset mode NextStep."
                        )
                    traits = traits._replace(
                        time_limits=time_limits(member), scored_at_the_end=is_scored_at_the_end(member)
                    )
        return traits

    def simulator(self, task: Task, **more: Any) -> VectorSimulator:
        return VectorSimulator(lambda seed: self._make(task, seed, copy.deepcopy(task.kwargs) | more), task)

    def build(self, task: Task, **more: Any) -> "FirstMember":
        return FirstMember(self.simulator(task, **more))

    def _make(self, task: Task, seed: int, kwargs: dict[str, Any]) -> Any:
        make, env = plugins.resolve("simulator", task.id), None
        with own_command_line():
            if task.keeps_state or ("seed" in inspect.signature(make).parameters.keys() - kwargs.keys()):
                with suppress(TypeError):  # it takes none
                    env = make(**kwargs | {"seed": seed})
            env = make(**kwargs) if env is None else env
            if missing := [name for name in _NEEDED if not hasattr(env, name)]:
                close_quietly(env)
                raise InputError(
                    f"task '{task.name}': {task.vector} gives no VectorEnv, since it has no '{missing[0]}'. "
                    "A single environment goes under 'gym'."
                )
            return wrapped(env, task)


def _reuses_its_observation(member: Environment) -> bool:
    """Return whether a reset changes the observation that the step before it has returned."""
    flat = array_maker(member.observation_space)
    member.reset(seed=0)
    observation = member.step(usual_action(member).copy())[0]
    before = flat(observation).copy()
    member.reset(seed=1)
    return not np.array_equal(flat(observation), before, equal_nan=True)


class FirstMember(gymnasium.Env[Any, Any]):
    """For whatever needs one environment: probes, videos and datasets. The other members take the same actions."""

    def __init__(self, simulator: VectorSimulator) -> None:
        self.simulator = simulator
        self.observation_space = in_order(simulator.env.single_observation_space, simulator.task.observation_keys)
        self.action_space = simulator.env.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._observation = first_of(self.simulator.reset(seed))
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        steps = self.simulator.step(np.repeat(np.asarray(action)[None], self.simulator.members, 0))
        ended, terminated = bool(steps.ended[0]), bool(steps.terminated[0])
        if not (ended and steps.blind):
            self._observation = first_of(steps.last if ended and steps.last is not None else steps.observations)
        info: dict[str, Any] = {} if steps.success[0] == NO_FLAG else {"success": bool(steps.success[0])}
        info |= {CORRECTION_KEY: steps.correction[1][0]} if steps.correction and steps.correction[0][0] else {}
        info |= {UNOBSERVED: True} if ended and steps.blind else {}
        return self._observation, float(steps.rewards[0]), terminated, ended and not terminated, info

    def render(self) -> Any:
        return as_array(self.simulator.env.render()[0])

    def close(self) -> None:
        self.simulator.close()
