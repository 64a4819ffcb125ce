"""Tries a Gymnasium environment out for a few steps, to learn what its spaces do not say."""

import itertools
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from mtsac.envs.env import Environment, close_quietly, layers
from mtsac.envs.goals.episode_log import goal_layer
from mtsac.envs.gym_env import array_maker, seed_globals
from mtsac.errors import NOT_FAULTS, InputError
from mtsac.extensions.plugins import blamed

_STEPS = 2
_NAMING = "Your own task is 'module:Id-v0', with the module on PYTHONPATH."
_OLD_INTERFACE = (
    r"expected 5, got 4|reset\(\) got an unexpected keyword|values to unpack \(expected 2|reset gave no pair"
)
# Fetch and the Shadow Hand (Plappert et al., 2018): Gymnasium-Robotics' module, and EnvPool's classes.
_SCORED_AT_THE_END = {
    "gymnasium_robotics.envs.robot_env",
    "_GymnasiumRoboticsFetchEnvPool",
    "_GymnasiumRoboticsHandEnvPool",
}


class TaskTraits(NamedTuple):
    observations: gymnasium.Space[Any]
    actions: gymnasium.Space[Any]
    time_limits: tuple[int, ...] = ()  # of its layers, from the outside in
    largest_observation: float = 0.0
    largest_reward: float = 0.0
    signature: tuple[float, ...] = ()  # the size of its first observations, and its first rewards
    idle_reward: float | None = None  # what it paid at each of those steps, if that was the same
    pays_the_flag: bool = False  # it is known to pay for nothing but success
    may_end: bool = True  # before its time limit
    has_goals: bool = False
    scored_at_the_end: bool = False
    repeatable: bool = True
    keeps_state: bool = False  # it repeats only in a new instance
    shares_state: bool = False  # its instances in one process get in each other's way

    @property
    def time_limit(self) -> int | None:
        return min(self.time_limits, default=None)


def probe(name: str, make: Callable[[], Environment]) -> TaskTraits:
    with ExitStack() as stack:

        def instance() -> Environment:
            env = make()
            stack.callback(close_quietly, env)
            return env

        with blamed(f"task '{name}': cannot make it", _NAMING):
            env = instance()
            traits = TaskTraits(
                env.observation_space,
                env.action_space,
                time_limits(env),
                has_goals=goal_layer(env) is not None,
                scored_at_the_end=is_scored_at_the_end(env),
            )
        try:
            return _tried(traits, env, instance)
        except NOT_FAULTS:
            raise
        except (Exception, SystemExit) as error:
            if re.search(_OLD_INTERFACE, str(error)):
                raise InputError(
                    f"task '{name}' has the old Gym interface ({error}). Make reset(seed=None, options=None) return "
                    "(observation, info), and step return (observation, reward, terminated, truncated, info)."
                ) from None
            return traits  # one bad episode proves nothing: the run counts and shows such faults


def play(
    env: Environment, actions: Sequence[Any] = (), meanwhile: Callable[[], object] = lambda: None
) -> list[np.ndarray]:
    """The first observation of one episode, and each later one with its reward at the end."""
    seed_globals(0)
    start = env.reset(seed=0)
    if not (isinstance(start, tuple) and len(start) == 2):
        raise TypeError("reset gave no pair")
    as_array = array_maker(env.observation_space)
    seen = [as_array(start[0]).astype(float)]
    meanwhile()
    seed_globals(0)
    for action in actions or [usual_action(env)] * _STEPS:
        observation, reward, terminated, truncated, _ = env.step(action.copy())
        seen.append(np.append(as_array(observation), np.asarray(reward)))
        if terminated or truncated:
            break
    return seen


def time_limits(env: Environment) -> tuple[int, ...]:
    wrapped = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, gymnasium.wrappers.TimeLimit)]
    spec = env.unwrapped.spec  # `gymnasium.make` moves its limit to a wrapper
    return (*wrapped, *filter(None, [spec.max_episode_steps if spec else None]))


def is_scored_at_the_end(env: Environment) -> bool:
    return any({kind.__module__, kind.__name__} & _SCORED_AT_THE_END for kind in type(env.unwrapped).__mro__)


def share_a_simulator(one: Environment, other: Environment) -> bool:
    """Return whether two environments are one object, or hold one object that is stepped."""

    def stepped(env: Environment) -> set[int]:
        held = [env.unwrapped, *getattr(env.unwrapped, "__dict__", {}).values()]
        is_stepped = (callable(getattr(type(part), "step", None)) or type(part).__name__ == "MjData" for part in held)
        return set(map(id, itertools.compress(held, is_stepped)))

    return bool(stepped(one) & stepped(other))


def _tried(traits: TaskTraits, env: Environment, instance: Callable[[], Environment]) -> TaskTraits:
    first = play(env)
    repeatable = same(first, play(env))
    traits = traits._replace(
        largest_observation=float(np.abs(first[0]).max()),
        largest_reward=max(abs(float(step[-1])) for step in first[1:]),
        signature=tuple(np.nan_to_num([[np.abs(step).sum(), step[-1]] for step in first[1:]]).ravel().tolist()),
        idle_reward=float(first[1][-1]) if first[1][-1] == first[-1][-1] else None,
        repeatable=repeatable,
    )
    try:
        other = instance()
    except Exception:
        return traits._replace(shares_state=True)
    before = _class_state(env)
    keeps_state = same(first, play(other)) and not repeatable
    takes_over = any(before.get(key, value) is not value for key, value in _class_state(env).items())

    def run_the_other() -> None:
        other.reset(seed=1)
        other.step(usual_action(other).copy())  # a task that always starts from one pose shows nothing at a reset

    shares_state = takes_over or share_a_simulator(env, other)
    shares_state = shares_state or (repeatable and not same(first, play(env, meanwhile=run_the_other)))
    return traits._replace(repeatable=repeatable or keeps_state, keeps_state=keeps_state, shares_state=shares_state)


def usual_action(env: Environment) -> Any:
    space: Any = env.action_space
    return np.clip(np.full_like(space.low, 0.5), space.low, space.high) if hasattr(space, "low") else space.start


def _class_state(env: Environment) -> dict[str, Any]:
    shared = {key: value for kind in type(env.unwrapped).__mro__ for key, value in vars(kind).items()}
    return {key: value for key, value in shared.items() if not isinstance(value, int)}  # a counter does no harm


def same(one: list[np.ndarray], other: list[np.ndarray]) -> bool:
    return np.array_equal(np.concatenate(one, axis=None), np.concatenate(other, axis=None), equal_nan=True)
