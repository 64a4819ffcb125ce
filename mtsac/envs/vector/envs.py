"""A batched simulator behind the interface that rollouts step."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtsac.envs.env import send_heartbeat
from mtsac.envs.interface import Mask, Transition
from mtsac.envs.vector.simulator import Steps, VectorSimulator, as_array
from mtsac.spaces import trees
from mtsac.spaces.action_tree import ActionTree


class VectorEnvs:
    """Each sub-environment is a slot. One whose episode has ended shows its last observation until `restart`."""

    def __init__(self, simulator: VectorSimulator, info_keys: Sequence[str] = ()) -> None:
        self.simulator, self._info_keys = simulator, info_keys
        self.observations: Any = None
        self.have_ended = np.zeros(simulator.num_envs, bool)  # in the latest step
        self._next_observations: Any = None  # as the simulator gave them, so after any reset of its own

    def reset(self, seed: int | None) -> None:
        """Reset the whole batch."""
        self.observations = self._next_observations = self.simulator.reset(seed)

    def restart(self, cut: Mask) -> None:
        """Move on to the next episodes of the slots that have ended, and reset the slots that are `cut` short."""
        self.observations = self._next_observations
        if cut.any():
            self.observations = _with_rows(self.observations, cut, self.simulator.reset_some(cut))

    def step(self, actions: Any, repeats: NDArray[np.int_], most_steps: int) -> Transition:
        has_idle_slots = np.count_nonzero(repeats) < len(repeats)  # a slot that is void may have no finite action
        if has_idle_slots and not (is_finite := np.isfinite(actions)).all():
            resting = ActionTree.of(self.simulator.env.single_action_space).resting_action
            actions = np.where(is_finite, actions, resting.reshape(actions.shape[1:])).astype(actions.dtype)
        steps = self.simulator.step(actions)
        send_heartbeat()
        self.observations = self._next_observations = steps.observations
        self.have_ended = steps.ended
        if steps.last is not None:
            self.observations = _with_rows(steps.observations, steps.ended, steps.last)
        corrections = {}
        if steps.correction:
            helped, executed = steps.correction
            corrections = dict(zip(np.flatnonzero(helped).tolist(), executed[:, None], strict=True))
        return Transition(
            steps.real.astype(int),
            [steps.rewards],
            steps.terminated,
            steps.ended,
            steps.success,
            {key: _info_values(steps, key) for key in self._info_keys},
            corrections,
            blind=steps.ended if steps.blind else None,
            only_reset=None if np.count_nonzero(steps.real) == len(steps.real) else ~steps.real,
        )


def _with_rows(observations: Any, which: Mask, rows: Any) -> Any:
    def replaced(array: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
        array = array.copy()
        array[which] = new
        return array

    return trees.map_arrays(replaced, observations, rows)


def _info_values(steps: Steps, key: str) -> NDArray[np.float64]:
    slots = len(steps.real)
    with suppress(KeyError, TypeError, ValueError):  # not in this step, or not a number
        values = as_array(steps.info[key]).astype(float).reshape(slots, -1).mean(1)
        return np.where(steps.info.get(f"_{key}", True), values, math.nan)
    return np.full(slots, math.nan)
