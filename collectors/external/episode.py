"""One episode of a user's own loop."""

import functools
import json
import math
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from collectors.external.dispatcher import Assignment
from collectors.external.spool import Spool
from mtsac.acting.actor import PolicyActor
from mtsac.acting.exploration import Explorer
from mtsac.acting.policy import require_base_if_given
from mtsac.envs.external import LARGEST_NUMBER, action_tree_of, is_finite
from mtsac.records.experience import checked_info
from mtsac.settings.schema import Config
from mtsac.wire import episode_file

_LARGEST_REWARD = LARGEST_NUMBER / 1e6  # so that an episode's sum is finite too

HandIn = Callable[[Assignment, Spool | None], None]


class _Step(NamedTuple):
    """One row of the episode's file."""

    observation: list[np.ndarray]
    action: Any  # flat
    is_corrected: bool
    base_action: Any  # flat, or None if no base was asked


def _while_open(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(episode: "LiveEpisode", *arguments: Any, **options: Any) -> Any:
        with episode._lock:
            if episode.over:
                raise RuntimeError(f"{method.__name__}() after the episode has ended")
            return method(episode, *arguments, **options)

    return guarded


class LiveEpisode:
    """An episode that a user's own loop is playing.

    `version` is the version of the policy that acts in it. `scored` says that the trainer wants it for a score.
    A call that raises a ValueError has changed nothing.
    """

    def __init__(self, config: Config, assignment: Assignment, outbox: Path, hand_in: HandIn) -> None:
        self.assignment, self._hand_in = assignment, hand_in
        index, policy = assignment.task, assignment.policy
        self._policy = policy
        task = config.tasks[index]
        assert task.external
        self.task, self.max_steps, self.version = task.name, task.external.max_steps, policy.version if policy else None
        self.scored, self.over = assignment.job is not None, False
        self._columns, self._tree = episode_file.columns_of(task.external), action_tree_of(task.external)
        self._base_setting = config.policy.base
        self._names = [name for name, _, _ in self._columns]
        self._lock = threading.Lock()
        self._spool, self._steps = Spool(outbox), 0
        self._latest: _Step | None = None  # earlier steps are in the spool
        self._rewards: np.ndarray | None = None
        self._has_rested = False  # the policy's latest action was not finite
        self._actor: PolicyActor | None = None
        if policy:
            explorer = None if self.scored else Explorer(1, policy.head, np.random.default_rng(), config.train)
            self._actor = PolicyActor(policy, [index], explorer)

    @_while_open
    def act(self, observation: Any, base: Any = None) -> Any:
        """Return the action for this observation: finite, and within the bounds. In a demonstration it is zero.

        With `policy.base: given`, pass the base's action for this observation as `base`.
        """
        if self._steps == self.max_steps:
            raise ValueError(f"task '{self.task}' has max_steps: {self.max_steps}, so this episode has to end")
        arrays = self._checked(observation)
        require_base_if_given(base, self._base_setting)
        action, base_action = self._choose_action(arrays, None if base is None else self._tree.checked(base))
        if self._latest:
            self._spool.append(*episode_file.encode_row(*self._latest))
        self._latest, self._steps = _Step(arrays, action, self._actor is None, base_action), self._steps + 1
        self.assignment.steps, self.assignment.used_at = self._steps, time.monotonic()
        return self._tree.unflatten(action.reshape(-1))

    @_while_open
    def correct(self, action: Any) -> Any:
        """Say what is executed instead of the latest action. Return it, within the bounds."""
        if self._latest is None:
            raise ValueError("correct() replaces the latest action, so call act() first")
        try:
            own_action = self._tree.unflatten(self._tree.checked(action))
        except ValueError as error:
            raise ValueError(f"a correction must be an action of task '{self.task}': {error}") from None
        self._latest = self._latest._replace(action=self._tree.flatten(own_action), is_corrected=True)
        return own_action

    @_while_open
    def reward(self, reward: float, step: int = -1) -> None:
        """Add to the reward of a step, counted from 0, or by default of the latest."""
        if not self._steps:
            raise ValueError("reward() pays for a step, so call act() first")
        if not -self._steps <= step < self._steps:
            raise ValueError(f"there is no step {step}: the episode has {self._steps} so far")
        rewards, step = np.zeros(self.max_steps) if self._rewards is None else self._rewards, step % self._steps
        if not math.fabs(reward) + abs(rewards[step]) < _LARGEST_REWARD:
            raise ValueError(f"a reward must be finite, not {reward}")
        rewards[step] += float(reward)
        self._rewards = rewards

    @_while_open
    def end(
        self,
        observation: Any,
        terminated: bool = False,
        success: bool | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> None:
        """End the episode, and store it. `observation` is what the last action has led to.

        `info` holds your own plain values, such as the operator's name. They are stored with the episode.
        """
        terminated = bool(_checked_flag("terminated", terminated))
        self._end(
            observation, terminated, _checked_flag("success", success), {} if info is None else checked_info(info)
        )

    @_while_open
    def cut(self, observation: Any, success: bool | None) -> None:
        """End the episode at one of the run's limits on its steps, before its task has ended it."""
        self._end(observation, False, success, {}, cut=True)

    @_while_open
    def discard(self) -> None:
        """End the episode so that nothing is learned from it. A scored one counts as a failure."""
        self._spool.delete()
        self._spool, self.assignment.steps = Spool(self._spool.path.parent), 0
        if self.scored:
            self._close(np.zeros(0), False, None, {}, False)
        else:
            self.over = True
            self._hand_in(self.assignment, None)

    def _end(
        self, observation: Any, terminated: bool, success: bool | None, info: dict[str, Any], cut: bool = False
    ) -> None:
        if self._latest is None:
            raise ValueError("an episode without a step cannot end: discard() it")
        if success is None and self._rewards is None:
            raise ValueError("an episode needs `success` or rewards, or nothing can be learned from it")
        last = self._checked(observation)
        if (rewards := self._rewards) is None:
            rewards = np.append(np.zeros(self._steps - 1), float(bool(success)))
        self._spool.append(*episode_file.encode_row(*self._latest))
        self._spool.append(*episode_file.encode_row(last, 0 * self._tree.low, False, self._latest.base_action))
        self._close(rewards[: self._steps], terminated, success, info, cut)

    def _close(
        self, rewards: np.ndarray, terminated: bool, success: bool | None, info: dict[str, Any], cut: bool
    ) -> None:
        policy, claim = self._policy, self.assignment.claim
        trailer = episode_file.Trailer(
            id=self._spool.id,
            task=self.task,
            purpose="score" if self.scored else "training" if policy else "demonstration",
            version=self.version,
            columns=self._columns,
            action_shape=self._tree.flat_shape,
            rewards=rewards.tobytes(),
            terminated=terminated,
            success=success,
            cut=cut,
            # Hashed now, from the weights that acted. An echo of the trainer's digest would prove nothing.
            claim=replace(claim, digest=policy.digest) if claim and policy else None,
            info=json.dumps(info),
            has_base=bool(self._latest and self._latest.base_action is not None),
        )
        self._spool.append(episode_file.encode_end(trailer, self._spool.checksum))
        self.over, self._latest = True, None
        try:
            self._spool.save()
        finally:  # also if Ctrl-C comes while the disk is busy
            self._hand_in(self.assignment, self._spool)

    def _choose_action(self, arrays: list[np.ndarray], given_base: Any) -> tuple[np.ndarray, Any]:
        """Return the policy's flat action, and the base's. Without a finite action, return the resting one."""
        if (actor := self._actor) is None:
            return self._tree.resting_action, given_base
        if self._latest and (self._latest.is_corrected or self._has_rested):
            actor.correct(0, [self._latest.action])
        actor.given_base = [given_base]
        batch_of_one = {name: array[None] for name, array in zip(self._names, arrays, strict=True)}
        action = actor.act(batch_of_one.get("", batch_of_one))[0]
        if self._base_setting and given_base is None:
            given_base = actor.formats[0].to_actions(actor.features[:, actor.policy.spec.layout.base])[0]
        self._has_rested = math.isnan(np.vdot(actor.decisions, actor.decisions))
        return self._tree.resting_action if self._has_rested else action, given_base

    def _checked(self, observation: Any) -> list[np.ndarray]:
        """Return a copy of each of the observation's arrays, in its declared dtype."""
        given = {"": observation} if "" in self._names else observation
        if not isinstance(given, Mapping):
            given = {}
        arrays = []
        for name, dtype, shape in self._columns:
            if name not in given:
                raise ValueError(f"{_describe(name)} is missing. Task '{self.task}' has {', '.join(self._names)}")
            array = _converted(name, given[name], dtype)
            if array.shape != shape:
                raise ValueError(f"{_describe(name)} has shape {array.shape}, and task '{self.task}' declares {shape}")
            arrays.append(array)
        return arrays


def _describe(key: str) -> str:
    return f"the observation's key '{key}'" if key else "the observation"


def _converted(key: str, value: Any, dtype: str) -> np.ndarray:
    """Return a copy of the value in this dtype. Raise a ValueError if that would change it by more than rounding."""
    try:
        array = np.asarray(value)
        # The usual case takes one product: if the sum of squares is small, so is each number.
        if (
            dtype in ("float32", "float64")
            and array.dtype.kind == "f"
            and float(np.vdot(array, array)) < LARGEST_NUMBER
        ):
            return array.astype(dtype)
        with np.errstate(all="ignore"):
            stored = array.astype(dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{_describe(key)} is no array of numbers: {error}") from None
    is_exact = stored.dtype.kind == "f" or array.dtype == stored.dtype or np.array_equal(stored, array)
    if not (is_exact and is_finite(stored)):
        raise ValueError(f"{_describe(key)} has a value that is not finite, is past ±1e30, or that {dtype} cannot hold")
    return stored


def _checked_flag(name: str, value: Any) -> bool | None:
    """Refuse what only looks like a boolean, such as the "n" of `input()` or a classifier's probability."""
    if value is None:
        return None
    is_number = isinstance(value, int | float | np.generic | np.ndarray) and np.ndim(value) == 0
    if not (is_number and np.asarray(value).dtype.kind in "biuf" and value in (0, 1)):
        raise ValueError(f"`{name}` must be True, False, 0, 1 or None, not {value!r}")
    return bool(value)
