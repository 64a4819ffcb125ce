"""Records an episode of a goal-conditioned task, both inside and outside of the task's wrappers.

The *goal layer* is the environment or wrapper that has Gymnasium's goal interface: a Dict observation with
`achieved_goal` and `desired_goal`, and a `compute_reward` method. Wrappers around it may flatten or stack its
observations, and may change its rewards. A *raw step* is a step of the goal layer. A *decision* is a step as the policy
sees it: outside of all wrappers, and as long as its action is held.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Dict

from mtsac.envs.env import Environment, Step, layers

ACHIEVED = "achieved_goal"
DESIRED = "desired_goal"


def has_goal_keys(space: object) -> bool:
    return isinstance(space, Dict) and {ACHIEVED, DESIRED} <= space.keys()


def has_goal_observations(env: Environment) -> bool:
    """Return whether the environment observes both goals, even if a wrapper then hides them."""
    return any(has_goal_keys(layer.observation_space) for layer in layers(env))


def goal_layer(env: Environment) -> Any:
    """Return the outermost layer that has both goal keys and its own `compute_reward`, or None."""
    for layer in layers(env):
        # `hasattr(layer, ...)` would be true for a wrapper that only forwards attributes.
        computes_rewards = "compute_reward" in vars(layer) or hasattr(type(layer), "compute_reward")
        if computes_rewards and has_goal_keys(layer.observation_space):
            return layer
    return None


class RawStep(NamedTuple):
    """What the goal layer returned from a step. A reset is stored as a step with no reward."""

    observation: dict[str, Any]
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]

    @property
    def achieved_goal(self) -> Any:
        return self.observation[ACHIEVED]

    @property
    def desired_goal(self) -> Any:
        return self.observation[DESIRED]


class LoggedDecision(NamedTuple):
    """One action of the policy, and what the wrapped environment returned for it."""

    action: Any
    repeat: int  # the number of steps for which the action was to be held
    result: Step
    last_raw_step: int  # an index into `EpisodeLog.raw_steps`


class EpisodeLog:
    """The raw steps and the decisions of the current episode. Entry 0 of both lists is the reset."""

    def __init__(self) -> None:
        self.raw_steps: list[RawStep] = []
        self.decisions: list[LoggedDecision] = []

    def logging_steps_of(self, layer: Any) -> AbstractContextManager[Any]:
        """Return a context in which the goal layer's steps are logged. Each reset starts the log anew."""
        real_reset = layer.reset
        real_step = layer.step

        def logged_reset(**options: Any) -> Any:
            result = real_reset(**options)
            observation, info = result
            self.raw_steps = [RawStep(copy_arrays(observation), 0.0, False, False, copy_arrays(info))]
            self.decisions = []
            return result

        def logged_step(action: Any) -> Any:
            result = real_step(action)
            observation, reward, terminated, truncated, info = result
            reward = np.asarray(reward, float).item()
            self.raw_steps.append(
                RawStep(copy_arrays(observation), reward, bool(terminated), bool(truncated), copy_arrays(info))
            )
            return result

        return patched(vars(layer), {"reset": logged_reset, "step": logged_step})

    def log_decision(self, action: Any, repeat: int, result: Step) -> None:
        """Log a decision that ends at the latest raw step. For the reset, the action is None."""
        result = result._replace(observation=result.observation.copy())
        self.decisions.append(LoggedDecision(action, repeat, result, len(self.raw_steps) - 1))

    def last_step_of(self, decision: int) -> RawStep:
        return self.raw_steps[self.decisions[decision].last_raw_step]


def copy_arrays(value: Any) -> Any:
    """Copy an observation, a goal or an `info`. Tasks and wrappers may write into arrays that they have returned."""
    if isinstance(value, np.ndarray):
        return value.copy()
    import optree  # here, since tasks without goals never need it

    tree: Any = dict(value) if isinstance(value, dict) else value  # optree would take a subclass of dict for a leaf
    leaves, structure = optree.tree_flatten(tree)
    return structure.unflatten([leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves])


@contextmanager
def patched(attributes: dict[Any, Any], changes: Mapping[Any, Any]) -> Iterator[None]:
    """Apply `changes` to a dict of attributes, and undo them when the context ends."""
    originals = {key: attributes[key] for key in changes if key in attributes}
    attributes.update(changes)
    try:
        yield
    finally:
        for key in changes:
            attributes.pop(key, None)
        attributes.update(originals)
