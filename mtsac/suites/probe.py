"""Tries a Gymnasium environment out for a few steps, to learn what its spaces do not say."""

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from mtsac.core.parts import blamed
from mtsac.errors import NOT_FAULTS, InputError
from mtsac.suites.goals import Goals
from mtsac.suites.gym_env import array_maker

Environment = gymnasium.Env[Any, Any]

_STEPS = 2
_NAMING = "Your own task is 'module:Id-v0', with the module on PYTHONPATH."
_OLD_INTERFACE = (
    r"expected 5, got 4|reset\(\) got an unexpected keyword|values to unpack \(expected 2|reset gave no pair"
)


class Traits(NamedTuple):
    observations: gymnasium.Space[Any]
    actions: gymnasium.Space[Any]
    time_limit: int | None = None
    largest_observation: float = 0.0
    has_goals: bool = False
    repeatable: bool = True
    shares_state: bool = False  # its instances in one process get in each other's way


def probe(name: str, make: Callable[[], Environment]) -> Traits:
    with ExitStack() as stack:

        def instance() -> Environment:
            env = make()
            stack.callback(close_quietly, env)
            return env

        with blamed(f"task '{name}': cannot make it", _NAMING):
            env = instance()
            traits = Traits(env.observation_space, env.action_space, env.spec.max_episode_steps if env.spec else None)
            traits = traits._replace(has_goals=Goals.of(env) is not None)
        try:
            alone = _play(env)
            repeatable = _same(alone, _play(env))
            traits = traits._replace(largest_observation=np.abs(alone[0]).max(), repeatable=repeatable)
            return traits._replace(shares_state=_shares(env, instance, alone if repeatable else None))
        except NOT_FAULTS:
            raise
        except (Exception, SystemExit) as error:
            if re.search(_OLD_INTERFACE, str(error)):
                raise InputError(
                    f"task '{name}' has the old Gym interface ({error}). Make reset(seed=None, options=None) return "
                    "(observation, info), and step return (observation, reward, terminated, truncated, info)."
                ) from None
            return traits  # one bad episode proves nothing: the run counts and shows such faults


def close_quietly(env: Any) -> None:
    with suppress(Exception):  # the others still have to be closed
        env.close()


def _play(env: Environment, meanwhile: Callable[[], object] = lambda: None) -> list[np.ndarray]:
    start = env.reset(seed=0)
    if not (isinstance(start, tuple) and len(start) == 2):
        raise TypeError("reset gave no pair")
    as_array, space = array_maker(env.observation_space), env.action_space
    seen = [as_array(start[0]).astype(float)]
    meanwhile()
    for _ in range(_STEPS):
        action = np.clip(np.full_like(space.low, 0.5), space.low, space.high) if hasattr(space, "low") else space.start  # type: ignore[attr-defined]
        observation, reward, terminated, truncated, _ = env.step(action)
        seen.append(np.append(as_array(observation), np.asarray(reward)))
        if terminated or truncated:
            break
    return seen


def _shares(env: Environment, instance: Callable[[], Environment], alone: list[np.ndarray] | None) -> bool:
    """Whether a second instance cannot exist, takes over the class, or changes the first one's episode."""
    try:
        other = instance()
    except Exception:
        return True
    before = _class_state(env)
    other.reset(seed=1)
    if any(before.get(key, value) is not value for key, value in _class_state(env).items()):
        return True
    return alone is not None and not _same(alone, _play(env, lambda: other.reset(seed=1)))


def _class_state(env: Environment) -> dict[str, Any]:
    shared = {key: value for kind in type(env.unwrapped).__mro__ for key, value in vars(kind).items()}
    return {key: value for key, value in shared.items() if not isinstance(value, int)}  # a counter does no harm


def _same(one: list[np.ndarray], other: list[np.ndarray]) -> bool:
    return np.array_equal(np.concatenate(one, axis=None), np.concatenate(other, axis=None), equal_nan=True)
