"""The one interface through which a rollout steps environments: several at once, each in a *slot*.

`EnvList` has a single environment in each slot. `VectorEnvs` has a sub-environment of a batched simulator in each.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mtsac.envs.env import UNOBSERVED, Env, Step, send_heartbeat
from mtsac.envs.info_keys import NO_FLAG
from mtsac.errors import NOT_FAULTS, Unstable
from mtsac.records.scores import Start

Mask = NDArray[np.bool_]


class Transition(NamedTuple):
    """What one call of `Envs.step` gave. Each array has an entry for each slot."""

    counts: NDArray[np.int_]  # of the simulator steps that were taken
    rewards: Sequence[NDArray[np.float64]]  # in order. Their sum is the reward of all those steps.
    terminated: Mask
    ended: Mask  # terminated or truncated
    success: NDArray[np.int8]  # 1, 0 or NO_FLAG
    info: Mapping[str, NDArray[np.float64]]  # of the keys that are logged. NaN stands for no value.
    corrections: Mapping[int, NDArray[Any]]  # by slot, where somebody took over: the action executed at each step
    failed: Mask | None = None  # the environment raised
    blind: Mask | None = None  # the episode has ended, and the simulator has not shown its last observation
    only_reset: Mask | None = None  # the simulator has spent this step on a reset


class Envs(Protocol):
    observations: Any  # a list or a batch: what the latest step or reset of each slot has led to

    def step(self, actions: Any, repeats: NDArray[np.int_], most_steps: int) -> Transition:
        """Execute each slot's action for up to its number of `repeats`, and for up to `most_steps` in all.

        A batched simulator cannot choose: it takes one step in every slot.
        """


class FullSteps(NamedTuple):
    """How an `EnvList` takes every step of a held action in full."""

    action_repeat: int  # cameras are rendered only after so many steps, when the next decision is due
    stop_at_success: bool  # even in the middle of a held action


class EnvList:
    """Single environments, which may be of different tasks. One that raises does not disturb the others.

    A held action is normally one call of its environment, which lets lean stepping skip all but the physics. With
    `in_full`, every step is a call of its own, as a score needs.
    """

    def __init__(self, slots: int, info_keys: Sequence[str] = (), in_full: FullSteps | None = None) -> None:
        self.observations: list[Any] = [None] * slots
        self.envs: dict[int, Env] = {}  # by slot
        self.errors: dict[int, BaseException] = {}  # by slot: what its environment has raised in this episode
        self._info_keys, self._in_full = info_keys, in_full

    def reset(self, slot: int, env: Env, start: Start) -> None:
        """Put an environment into a slot, and reset it."""
        self.envs[slot] = env
        self.errors.pop(slot, None)
        self.observations[slot] = env.reset(start)

    def step(self, actions: Any, repeats: NDArray[np.int_], most_steps: int) -> Transition:
        slots = len(self.observations)
        counts, success = np.zeros(slots, int), np.array([NO_FLAG] * slots, np.int8)
        rewards = np.zeros((max(1, *repeats.tolist()) if self._in_full else 1, slots))
        terminated, ended = np.zeros(slots, bool), np.zeros(slots, bool)
        failed = blind = None
        info = {key: np.full(slots, math.nan) for key in self._info_keys}
        corrections = {}
        for slot, repeat in enumerate(repeats.tolist()):
            if not (repeat := min(repeat, most_steps)):
                continue
            try:
                step = self._step_one(slot, actions[slot], repeat, rewards[:, slot])
            except NOT_FAULTS:
                raise
            except (Exception, SystemExit) as error:  # a task may also call sys.exit
                self.errors[slot] = error
                failed = np.isin(np.arange(slots), list(self.errors))
                continue
            self.observations[slot], counts[slot] = step.observation, step.steps
            most_steps -= step.steps
            if step.terminated or step.truncated:
                terminated[slot], ended[slot] = step.terminated, True
                blind = np.arange(slots) == slot if UNOBSERVED in step.info else blind
            if step.success is not None:
                success[slot] = step.success
            if step.executed is not None:
                corrections[slot] = step.executed
            for key, values in info.items():
                with suppress(KeyError, TypeError, ValueError):  # not in this step, or not a number
                    values[slot] = np.mean(step.info[key])
            send_heartbeat()
        return Transition(counts, list(rewards), terminated, ended, success, info, corrections, failed, blind)

    def raise_error(self, slot: int) -> None:
        """Raise what the slot's environment has raised. An unstable simulation only makes its episode void."""
        if (error := self.errors.get(slot)) and not isinstance(error, Unstable):
            raise error

    def _step_one(self, slot: int, action: Any, repeat: int, rewards: NDArray[np.float64]) -> Step:
        """Step one environment, and write what it pays into `rewards`."""
        env = self.envs[slot]
        if isinstance(action, np.integer):
            action = int(action)
        if self._in_full:
            step = _step_in_full(env, action, repeat, rewards, self._in_full)
        else:
            step = env.step(action, repeat)
            rewards[0] = step.reward * (step.steps if env.pays_at_decisions else repeat)
        if step.observation.shape != (shape := self.observations[slot].shape):
            raise ValueError(f"expected an observation of shape {shape}, not {step.observation.shape}")
        return step


def _step_in_full(env: Env, action: Any, repeat: int, rewards: NDArray[np.float64], rules: FullSteps) -> Step:
    success, executed = None, None
    for index in range(repeat):
        step = env.step(action, look=index + 1 == rules.action_repeat)
        rewards[index] = step.reward
        success = success or (success if step.success is None else step.success)
        executed = executed if step.executed is None else step.executed
        if step.terminated or step.truncated or (success and rules.stop_at_success):
            break
    return step._replace(success=success, steps=index + 1, executed=executed) if index else step
