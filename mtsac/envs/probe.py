"""Runs a Gymnasium environment for a few steps, to learn what its spaces do not say."""

import copy
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from mtsac.envs.env import Environment, close_quietly, layers
from mtsac.envs.goals.episode_log import has_goal_observations
from mtsac.envs.gym_env import array_maker, seed_globals
from mtsac.errors import NOT_FAULTS, InputError
from mtsac.extensions.plugins import blamed
from mtsac.spaces.action_tree import mixed_tree

_PROBE_STEPS = 2
_NAMING_ADVICE = "Your own task is 'module:Id-v0', with the module on PYTHONPATH."
_OLD_GYM_ERRORS = (
    r"expected 5, got 4|reset\(\) got an unexpected keyword|values to unpack \(expected 2|reset gave no pair"
)
# Fetch and the Shadow Hand count a success only at an episode's last step (Plappert et al., 2018).
# These are their base classes' module in Gymnasium-Robotics, and their classes in EnvPool.
_SCORED_AT_THE_END = {
    "gymnasium_robotics.envs.robot_env",
    "_GymnasiumRoboticsFetchEnvPool",
    "_GymnasiumRoboticsHandEnvPool",
}


class TaskTraits(NamedTuple):
    """What is known about a task before training. The defaults of many settings follow from it."""

    observations: gymnasium.Space[Any]
    actions: gymnasium.Space[Any]
    time_limits: tuple[int, ...] = ()  # in steps, from the outermost wrapper inwards
    largest_observation: float = 0.0  # the largest magnitude in the first observation
    largest_reward: float = 0.0  # the largest magnitude among the probe's rewards
    signature: tuple[float, ...] = ()  # a summary of the probe's steps, by which a resume notices a changed task
    idle_reward: float | None = None  # the reward while nothing happens, if the probe's steps all paid the same
    pays_the_flag: bool = False  # the reward is known to be the success flag, and nothing else
    may_end: bool = True  # an episode can terminate before its time limit
    has_goals: bool = False  # it observes `achieved_goal` and `desired_goal`
    scored_at_the_end: bool = False  # only a success at the last step counts
    repeatable: bool = True  # the same seed gives the same episode
    keeps_state: bool = False  # the same seed gives the same episode only in a new instance
    shares_state: bool = False  # two instances in one process disturb each other

    @property
    def time_limit(self) -> int | None:
        return min(self.time_limits, default=None)


class ProbeEpisode(NamedTuple):
    """The first few steps of an episode."""

    observations: np.ndarray  # a flat row for the reset, and one for each step
    rewards: np.ndarray

    def has_same_observations(self, other: "ProbeEpisode") -> bool:
        return np.array_equal(self.observations, other.observations, equal_nan=True)

    def is_same_as(self, other: "ProbeEpisode") -> bool:
        return self.has_same_observations(other) and np.array_equal(self.rewards, other.rewards, equal_nan=True)


def probe(name: str, make: Callable[[], Environment]) -> TaskTraits:
    """Make the task, play a few steps of it, and return its traits."""
    with ExitStack() as stack:

        def new_instance() -> Environment:
            env = make()
            stack.callback(close_quietly, env)
            return env

        with blamed(f"task '{name}': cannot make it", _NAMING_ADVICE):
            env = new_instance()
            traits = TaskTraits(
                env.observation_space,
                env.action_space,
                time_limits(env),
                has_goals=has_goal_observations(env),
                scored_at_the_end=is_scored_at_the_end(env),
            )
        try:
            return _with_played_traits(traits, env, new_instance)
        except NOT_FAULTS:
            raise
        except (Exception, SystemExit) as error:
            if re.search(_OLD_GYM_ERRORS, str(error)):
                raise InputError(
                    f"task '{name}' has the old Gym interface ({error}). Make reset(seed=None, options=None) return "
                    "(observation, info), and step return (observation, reward, terminated, truncated, info)."
                ) from None
            return traits  # one bad episode proves nothing. The run itself counts and reports such faults.


def play(env: Environment, actions: Sequence[Any] = (), after_reset: Callable[[], None] | None = None) -> ProbeEpisode:
    """Play these actions from seed 0. Without actions, play a few steps of `probe_action`."""
    seed_globals(0)
    start = env.reset(seed=0)
    if not (isinstance(start, tuple) and len(start) == 2):
        raise TypeError("reset gave no pair")
    as_array = array_maker(env.observation_space)
    observations = [as_array(start[0]).astype(float).ravel()]
    rewards = []
    if after_reset:
        after_reset()
    seed_globals(0)
    for action in actions or [probe_action(env)] * _PROBE_STEPS:
        observation, reward, terminated, truncated, _ = env.step(copy.deepcopy(action))
        observations.append(as_array(observation).astype(float).ravel())
        rewards.append(np.asarray(reward, float).item())
        if terminated or truncated:
            break
    return ProbeEpisode(np.array(observations), np.array(rewards))


def probe_action(env: Environment) -> Any:
    """Return a fixed, valid action: 0.5 in each dimension as far as the bounds allow, or the first discrete one."""
    space: Any = env.action_space
    if tree := mixed_tree(space):
        return tree.unflatten(np.where(tree.is_choice, tree.low, np.clip(0.5, tree.low, tree.high)))
    return np.clip(np.full_like(space.low, 0.5), space.low, space.high) if hasattr(space, "low") else space.start


def time_limits(env: Environment) -> tuple[int, ...]:
    """List the limits of the `TimeLimit` wrappers from the outside in, and then a limit that the task itself states."""
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, gymnasium.wrappers.TimeLimit)]
    spec = env.unwrapped.spec  # it has no limit after `gymnasium.make`, which moves the limit to a wrapper
    if spec and spec.max_episode_steps:
        limits.append(spec.max_episode_steps)
    return tuple(limits)


def is_scored_at_the_end(env: Environment) -> bool:
    """Return whether the task is from a library whose convention counts only a success at the last step."""
    return any({base.__module__, base.__name__} & _SCORED_AT_THE_END for base in type(env.unwrapped).__mro__)


def share_a_simulator(env: Environment, other: Environment) -> bool:
    """Return whether two environments are the same object, or hold the same simulator object."""
    return bool(_simulator_ids(env) & _simulator_ids(other))


def _simulator_ids(env: Environment) -> set[int]:
    """Return the ids of the environment and of each attribute that has a `step` method or is MuJoCo's data."""
    candidates = [env.unwrapped, *getattr(env.unwrapped, "__dict__", {}).values()]
    return {
        id(candidate)
        for candidate in candidates
        if callable(getattr(type(candidate), "step", None)) or type(candidate).__name__ == "MjData"
    }


def _with_played_traits(traits: TaskTraits, env: Environment, new_instance: Callable[[], Environment]) -> TaskTraits:
    """Fill in the traits that only playing shows: magnitudes, repeatability, and whether instances are independent."""
    episode = play(env)
    rewards = episode.rewards.tolist()
    repeatable = episode.is_same_as(play(env))
    traits = traits._replace(
        largest_observation=float(np.abs(episode.observations[0]).max()),
        largest_reward=max(map(abs, rewards)),
        signature=_signature(episode),
        idle_reward=rewards[0] if rewards[0] == rewards[-1] else None,
        repeatable=repeatable,
    )

    try:
        other = new_instance()
    except Exception:  # the task allows only one instance at a time
        return traits._replace(shares_state=True)
    attributes_before = _class_attributes(env)
    keeps_state = episode.is_same_as(play(other)) and not repeatable
    other_changed_class = any(
        attributes_before.get(name, value) is not value for name, value in _class_attributes(env).items()
    )

    def run_other() -> None:
        other.reset(seed=1)
        other.step(probe_action(other))  # a reset alone would show nothing if every start is the same

    shares_state = (
        other_changed_class
        or share_a_simulator(env, other)
        or (repeatable and not episode.is_same_as(play(env, after_reset=run_other)))
    )
    return traits._replace(repeatable=repeatable or keeps_state, keeps_state=keeps_state, shares_state=shares_state)


def _signature(episode: ProbeEpisode) -> tuple[float, ...]:
    """Return two numbers for each step: the summed magnitudes of its observation and reward, and its reward."""
    pairs = [
        (np.abs(np.append(observation, reward)).sum(), reward)
        for observation, reward in zip(episode.observations[1:], episode.rewards, strict=True)
    ]
    return tuple(np.nan_to_num(pairs).ravel().tolist())


def _class_attributes(env: Environment) -> dict[str, Any]:
    """Return the attributes that all instances of the task share. Integers are left out: a counter does no harm."""
    attributes = {name: value for base in type(env.unwrapped).__mro__ for name, value in vars(base).items()}
    return {name: value for name, value in attributes.items() if not isinstance(value, int)}
