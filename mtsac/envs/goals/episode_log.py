"""Gymnasium's goal interface: the layer of a task that has it, and a record of what that layer gave in an episode."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict

from mtsac.envs.env import Environment, Step, layers

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


def has_goal_parts(space: object) -> bool:
    return isinstance(space, Dict) and {ACHIEVED, DESIRED} <= space.keys()


def goal_layer(env: Environment) -> Any:
    """The outermost of its layers that has both goals and `compute_reward`, or None."""
    for layer in layers(env):
        has_goals = has_goal_parts(layer.observation_space)
        if has_goals and ("compute_reward" in vars(layer) or hasattr(type(layer), "compute_reward")):
            return layer
    return None


class RawStep(NamedTuple):
    """A step of the goal layer, or its reset."""

    observation: dict[str, Any]
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class Decision(NamedTuple):
    """A step as the policy meets it, outside of all wrappers."""

    action: Any
    repeat: int
    result: Step
    end: int  # the index of its last tick


class EpisodeLog:
    """One episode at a time. Its first decision stands for the reset."""

    def __init__(self) -> None:
        self.ticks: list[RawStep] = []
        self.decisions: list[Decision] = []

    def listening(self, layer: Any) -> AbstractContextManager[Any]:
        """Inside, the goal layer's steps are recorded. They are not changed."""
        reset, step = layer.reset, layer.step

        def recorded_reset(**options: Any) -> Any:
            observation, info = result = reset(**options)
            self.ticks, self.decisions = [RawStep(copied(observation), 0.0, False, False, copied(info))], []
            return result

        def recorded_step(action: Any) -> Any:
            observation, reward, terminated, truncated, info = result = step(action)
            reward = np.asarray(reward, float).item()
            self.ticks.append(RawStep(copied(observation), reward, bool(terminated), bool(truncated), copied(info)))
            return result

        return replaced(vars(layer), {"reset": recorded_reset, "step": recorded_step})

    def note(self, action: Any, repeat: int, result: Step) -> None:
        result = result._replace(observation=result.observation.copy())
        self.decisions.append(Decision(action, repeat, result, len(self.ticks) - 1))


def copied(values: Mapping[str, Any]) -> dict[str, Any]:
    """Tasks and wrappers write into the arrays that they have handed out."""
    return {key: copy_of(value) for key, value in values.items()}


def copy_of(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return copied(value)
    return copy.deepcopy(value) if isinstance(value, list | tuple) else value


@contextmanager
def replaced(attributes: dict[Any, Any], changes: Mapping[Any, Any]) -> Iterator[None]:
    earlier = {key: attributes[key] for key in changes if key in attributes}
    attributes.update(changes)
    try:
        yield
    finally:
        for key in changes:
            attributes.pop(key, None)
        attributes.update(earlier)
