"""One episode of a user's own loop."""

import functools
import math
import threading
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from collectors.exploration import Explorer
from collectors.external.link import Assignment
from mtsac.core.experience import Recording
from mtsac.core.settings import Config
from mtsac.wire.messages import TaskProgress, Visit

_LARGEST = 1e30


def _while_open(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(episode: "Episode", *arguments: Any, **options: Any) -> Any:
        with episode._lock:
            if episode.over:
                raise RuntimeError(f"{method.__name__}() after the episode has ended")
            return method(episode, *arguments, **options)

    return guarded


class Episode:
    """`version` is the one that acts in it, and `scored` says that the trainer wants it for a score.

    A call that raises a ValueError has changed nothing.
    """

    def __init__(self, config: Config, assignment: Assignment, hand_in: Callable[[Visit | None], None]) -> None:
        (index, self._policy, self._claim), self._hand_in = assignment, hand_in
        task, policy = config.tasks[index], self._policy
        assert task.external
        self.task, self.max_steps, self.version = task.name, task.external.max_steps, policy.version if policy else None
        self.scored, self.over = self._claim is not None, False
        self._index, self._parts, self._space = index, task.external.parts, task.external.action
        self._lock, self._repeat = threading.Lock(), config.policy.action_repeat
        self._seen, self._actions, self._corrected = list[list[np.ndarray]](), list[Any](), list[bool]()
        self._rewards: dict[int, float] = {}
        self._held = self._within_bounds(np.zeros(self._space.shape))
        if policy:
            unguided = [TaskProgress(0.0, self.max_steps, stuck=False)] * len(config.tasks)
            self._explorer = Explorer(index, unguided, config.train, policy, uuid.uuid4().int)
            self._observe = policy.spec.features(index, only_seen=True)

    @_while_open
    def act(self, observation: Any) -> Any:
        """The action for this observation: finite, and within the bounds. In a demonstration, the one nearest zero."""
        if len(self._actions) == self.max_steps:
            raise ValueError(f"task '{self.task}' has max_steps: {self.max_steps}, so this episode has to end")
        parts, policy = self._checked(observation), self._policy
        if policy and len(self._actions) % self._repeat == 0:
            whole = dict(zip(self._parts, parts, strict=True)) if policy.spec.sight.by_parts else None
            features = self._observe(parts[0] if "" in self._parts else whole or np.concatenate(parts, axis=None))
            outputs, head = policy.outputs(features[None], [self._index])[0], policy.head
            decision = head.greedy(outputs) if self.scored else head.explore(outputs, self._explorer.noise())
            is_sound = np.isfinite(decision).all()
            self._held = policy.to_env(self._index, decision) if is_sound else self._within_bounds(0 * self._held)
        self._seen.append(parts)
        self._actions.append(self._held)
        self._corrected.append(policy is None)
        return self._held if self._space.choices else self._held.copy()

    @_while_open
    def correct(self, action: Any) -> Any:
        """Say what is executed instead of the latest action. Return it, within the bounds."""
        values, choices = np.asarray(action, float), self._space.choices
        if not self._actions:
            raise ValueError("correct() replaces the latest action, so call act() first")
        if (
            values.shape != self._space.shape
            or not np.isfinite(values).all()
            or (choices and values not in range(choices))
        ):
            wanted = f"a whole number below {choices}" if choices else f"finite, and of shape {self._space.shape}"
            raise ValueError(f"a correction must be {wanted}, not {action!r}")
        self._actions[-1], self._corrected[-1] = self._within_bounds(values), True
        return self._within_bounds(values)

    @_while_open
    def reward(self, reward: float, step: int = -1) -> None:
        """Add to the reward of a step, counted from 0, or by default of the latest."""
        if not math.fabs(reward) < _LARGEST / 1e6:
            raise ValueError(f"a reward must be finite, not {reward}")
        if not -len(self._actions) <= step < len(self._actions):
            raise ValueError(f"there is no step {step}: the episode has {len(self._actions)} so far")
        step %= len(self._actions)
        self._rewards[step] = self._rewards.get(step, 0.0) + float(reward)

    @_while_open
    def end(self, observation: Any, terminated: bool = False, success: bool | None = None) -> None:
        """`observation` is what the last action has led to. Once this returns, the episode is on disk."""
        if not self._actions:
            raise ValueError("an episode without a step cannot end: discard() it")
        if success is None and not self._rewards:
            raise ValueError("an episode needs `success` or rewards, or nothing can be learned from it")
        paid = self._rewards or {len(self._actions) - 1: float(bool(success))}
        rewards = [paid.get(step, 0.0) for step in range(len(self._actions))]
        self._close([*self._seen, self._checked(observation)], rewards, terminated, success)

    @_while_open
    def discard(self) -> None:
        """Nothing is learned from it. A scored one counts as a failure."""
        self._close([], [], False, None)

    def _close(
        self, seen: list[list[np.ndarray]], rewards: list[float], terminated: bool, success: bool | None
    ) -> None:
        steps, policy = len(rewards), self._policy
        recording = Recording(
            id=uuid.uuid4().hex,
            task=self.task,
            purpose="score" if self.scored else "training" if policy else "demonstration",
            version=self.version,
            observations={
                name: np.array([row[place] for row in seen], part.dtype).reshape(len(seen), *part.shape)
                for place, (name, part) in enumerate(self._parts.items())
            },
            actions=np.array(self._actions[:steps], float).reshape(steps, *self._space.shape),
            rewards=np.array(rewards, float),
            corrected=np.array(self._corrected[:steps], bool),
            terminated=bool(terminated),
            success=None if success is None else bool(success),
        )
        # Hashed now, from the weights that acted. An echo of the trainer's digest would prove nothing.
        claim = replace(self._claim, digest=policy.digest) if self._claim and policy else None
        self._hand_in(Visit((), recording=recording, claim=claim) if steps or claim else None)
        self.over = True

    def _checked(self, observation: Any) -> list[np.ndarray]:
        given, arrays = {"": observation} if "" in self._parts else observation, []
        for name, part in self._parts.items():
            what = f"the observation's part '{name}'" if name else "the observation"
            if not isinstance(given, Mapping) or name not in given:
                raise ValueError(f"{what} is missing. Task '{self.task}' has {', '.join(self._parts)}")
            try:
                array = np.asarray(given[name])
                with np.errstate(all="ignore"):
                    arrays.append(stored := array.astype(part.dtype))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{what} is no array of numbers: {error}") from None
            if array.shape != part.shape:
                raise ValueError(f"{what} has shape {array.shape}, and task '{self.task}' declares {part.shape}")
            if not (
                float(np.abs(stored).max()) < _LARGEST if stored.dtype.kind == "f" else np.array_equal(stored, array)
            ):
                raise ValueError(f"{what} has a value that is not finite, or that {part.dtype} cannot hold")
        return arrays

    def _within_bounds(self, action: Any) -> Any:
        space = self._space
        if space.choices:
            return int(action)
        return np.clip(np.ravel(action), space.low, space.high).astype(space.dtype).reshape(space.shape)
