"""Steps a Gymnasium `VectorEnv` in numpy arrays, and hides the differences between its autoreset modes."""

import itertools
import operator
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from numpy.typing import NDArray

from mtsac.envs.gym_env import seed_globals
from mtsac.envs.info_keys import ACTION_KEYS, Info, Mask, read_batch_corrections, read_batch_success
from mtsac.settings.schema import Task
from mtsac.spaces import trees
from mtsac.spaces.action_tree import mixed_tree

# Where Gymnasium, EnvPool and Isaac Lab keep it.
_TIME_LIMITS = "max_episode_steps", "spec.max_episode_steps", "spec.config.max_episode_steps", "max_episode_length"


class Steps(NamedTuple):
    """One step of the batch. Each array has an entry for each sub-environment."""

    observations: Any  # to act on next
    rewards: NDArray[np.float64]
    terminated: Mask
    ended: Mask
    real: Mask  # false where the simulator has only reset the sub-environment
    success: NDArray[np.int8]  # 1, 0 or NO_FLAG
    info: Mapping[str, Any]
    last: Any = None  # the last observations of the ended episodes, if `observations` shows the next ones
    blind: bool = False  # the simulator has not shown the last observations of the episodes that ended
    correction: tuple[Mask, Any] | None = None  # where somebody took over, and the actions that were executed there


class VectorSimulator:
    """A batched simulator. If its task `keeps_state`, it is made anew from the seed at each seeded reset."""

    def __init__(self, make: Callable[[int], Any], task: Task) -> None:
        self._make, self.task = make, task
        self._adopt(make(0))

    def reset(self, seed: int | None) -> Any:
        if seed is not None:
            seed_globals(seed)
            if self.task.keeps_state:
                self.env.close()
                self._adopt(self._make(seed))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*seed")  # EnvPool warns that it takes a seed only when it is made
            given = self.env.reset(seed=seed)[0]
        self._device = next((leaf.device for leaf in trees.list_arrays(given) if hasattr(leaf, "detach")), None)
        self._have_ended, observations = np.zeros(self.num_envs, bool), trees.map_arrays(as_array, given)
        if (rows := len(trees.list_arrays(observations)[0])) != self.num_envs:
            raise ValueError(
                f"it has {self.num_envs} sub-environments, and gives {rows} observations. All must step together."
            )
        return observations

    def step(self, actions: NDArray[Any]) -> Steps:
        """Execute a flat action in each sub-environment."""
        own_actions = self.tree.unflatten(actions) if self.tree else actions
        observations, rewards, terminated, truncated, info = self.env.step(trees.map_arrays(self._native, own_actions))
        rewards, terminated = self._column(rewards, np.float64), self._column(terminated, bool)
        ended = terminated | self._column(truncated, bool)
        real, observations = self._real(rewards, ended), trees.map_arrays(as_array, observations)
        terminated, ended = terminated & real, ended & real
        success, final = read_batch_success(info, self.num_envs, self._read), _final_info(info)
        if isinstance(final, Mapping):
            success = np.where(ended, read_batch_success(final, self.num_envs, self._read), success)
        if self.task.success_at == "last":
            success = np.where(ended, success, np.minimum(success, 0))
        correction = self._correction(info, final, ended, actions)
        steps = Steps(observations, rewards, terminated, ended, real, success, info, correction=correction)
        self._have_ended = ended
        return self._with_last(steps) if self.mode is not AutoresetMode.NEXT_STEP and ended.any() else steps

    @property
    def time_limit(self) -> int | None:
        for place in _TIME_LIMITS:
            with suppress(AttributeError, TypeError):
                if 0 < (limit := int(operator.attrgetter(place)(self.env.unwrapped))) < 2**31 - 1:
                    return limit
        return None

    @property
    def can_reset_some(self) -> bool:
        """Whether it is known to take Gymnasium's `reset_mask`. Any other might reset the whole batch instead."""
        is_envpool = any(kind.__module__.startswith("envpool.") for kind in type(self.env).__mro__)
        is_gymnasiums = isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        return is_envpool or is_gymnasiums or self.mode is AutoresetMode.DISABLED

    def reset_some(self, which: Mask) -> Any:
        """Start new episodes in these sub-environments, and return their first observations."""
        self._have_ended = self._have_ended & ~which
        observations = trees.map_arrays(as_array, self.env.reset(options={"reset_mask": which.copy()})[0])
        # EnvPool returns only the rows that were asked for, and Gymnasium returns all.
        return trees.map_arrays(lambda array: array[which] if len(array) == self.num_envs else array, observations)

    def close(self) -> None:
        self.env.close()

    def _adopt(self, env: Any) -> None:
        self.env, self.num_envs = env, int(env.num_envs)
        self.tree = mixed_tree(env.single_action_space)
        mode = env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode) if mode else None

    def _real(self, rewards: NDArray[Any], ended: Mask) -> Mask:
        """Return who has really stepped. Without a stated mode, a step that may have been a reset counts as one."""
        if self.mode is None and (self._have_ended & (ended | (rewards != 0))).any():
            self.mode = AutoresetMode.SAME_STEP
        return ~self._have_ended if self.mode in (None, AutoresetMode.NEXT_STEP) else np.ones(self.num_envs, bool)

    def _with_last(self, steps: Steps) -> Steps:
        """Add the last observations of the episodes that have ended, from wherever this mode keeps them."""
        ended = steps.ended
        if self.mode is AutoresetMode.DISABLED:
            last = trees.map_arrays(lambda array: array[ended], steps.observations)
            fresh = self.env.reset(options={"reset_mask": ended.copy()})[0]
            return steps._replace(observations=trees.map_arrays(as_array, fresh), last=last)
        if (final := steps.info.get("final_obs", steps.info.get("final_observation"))) is None:
            return steps._replace(blind=True)
        self.mode = AutoresetMode.SAME_STEP
        if _is_list(final):
            return steps._replace(
                last=trees.map_arrays(
                    lambda *arrays: np.stack(list(map(as_array, arrays))), *itertools.compress(final, ended)
                )
            )
        return steps._replace(last=trees.map_arrays(lambda array: as_array(array)[ended], final))

    def _correction(self, info: Info, final: Any, ended: Mask, actions: Any) -> tuple[Mask, Any] | None:
        """Return who was corrected, and what was executed there. For an ended episode, `final` says so."""
        found = read_batch_corrections(info, actions, self._read)
        if isinstance(final, Mapping):
            nobody = np.zeros(self.num_envs, bool), actions
            pairs = zip(read_batch_corrections(final, actions, self._read) or nobody, found or nobody, strict=True)
            helped, executed = (np.where(ended, last.T, running.T).T for last, running in pairs)
            found = helped, executed
        return (found[0], found[1][found[0]]) if found and found[0].any() else None

    def _read(self, info: Info, key: str) -> tuple[Mask, NDArray[Any]]:
        """Return who has given a key of `info`, and their values. Gymnasium fills in zeros or None for the others."""
        given = self._column(info.get(f"_{key}", np.ones(self.num_envs)), bool)
        tree = self.tree if key in ACTION_KEYS else None
        if tree and not _is_list(info[key]):
            return given, tree.flatten(info[key], self.num_envs)[given]
        if (values := as_array(info[key])).dtype != object:
            return given, values[given]
        given &= np.array([value is not None for value in values])
        return given, np.array(list(map(tree.flatten if tree else as_array, values[given])))

    def _column(self, values: Any, kind: type) -> NDArray[Any]:
        return (
            as_array(values).astype(kind).reshape(self.num_envs)
        )  # a copy, since a simulator may use its buffer again

    def _native(self, array: NDArray[Any]) -> Any:
        """Copy an array into the type that the simulator itself uses: numpy, or torch on its device."""
        if self._device is None:
            return array.copy()
        import torch

        return torch.tensor(array, device=self._device)


def _is_list(values: Any) -> bool:
    """Return whether this has a separate object, or None, for each sub-environment, and so is no batch."""
    return isinstance(values, list) or (isinstance(values, np.ndarray) and values.dtype == object)


def _final_info(info: Info) -> Info | None:
    """Return the `info` of the episodes that have ended, with a column for each key. It may come as a list of dicts."""
    final = info.get("final_info")
    if final is None or not _is_list(final):
        return final
    columns: dict[str, NDArray[Any]] = {}
    for index, own in enumerate(final):
        for key, value in (own or {}).items():
            columns.setdefault(key, np.full(len(final), None))[index] = value
    return columns


def first_of(observations: Any) -> Any:
    return trees.map_arrays(lambda array: array[0].copy(), observations)


def as_array(values: Any) -> NDArray[Any]:
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
