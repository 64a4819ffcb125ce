"""What an actor remembers of each slot's episode: the executed decisions, and the features for `policy.history`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtsac.records.spec import PolicySpec
from mtsac.spaces.features import Floats


class Memory:
    """Builds the networks' inputs from one observation after another. Replay builds the same from its rows."""

    def __init__(self, spec: PolicySpec, slots: int) -> None:
        self._inputs, history = spec.inputs, spec.acting.history
        self._features = np.zeros((slots, history, spec.feature_size), np.float32)  # the latest first
        self._decisions = np.zeros((slots, history - 1, spec.action_size), np.float32)
        self._corrections: dict[int, list[Floats]] = {}  # by slot: a decision for each corrected step of a held action

    def correct(self, slot: int, decisions: Floats) -> None:
        """Note what was executed at some steps of the slot's held action."""
        self._corrections.setdefault(slot, []).extend(decisions)

    def take_executed(self, decisions: Floats, slots: NDArray[np.intp], repeat: int) -> Floats:
        """Return the mean of what these slots have executed, while they were to hold their `decisions`."""
        if not self._corrections:
            return decisions
        executed = decisions.copy()
        for row, slot in enumerate(slots.tolist()):
            if corrections := self._corrections.pop(slot, None):
                executed[row] = np.mean([*corrections, *[decisions[row]] * (repeat - len(corrections))], axis=0)
        return executed

    def add(self, slots: Any, features: Floats, executed: Floats, is_first: NDArray[np.bool_]) -> None:
        """Remember new observations of these slots, and the decisions that have led to them."""
        all_features = np.concatenate([features[:, None], self._features[slots, :-1]], axis=1)
        all_decisions = np.concatenate([executed[:, None], self._decisions[slots]], axis=1)[:, :-1]
        if np.count_nonzero(is_first):
            all_features[is_first] = features[is_first, None]
            all_decisions[is_first] = 0
        self._features[slots], self._decisions[slots] = all_features, all_decisions

    def inputs(self, slots: Any) -> Floats:
        inputs: Floats = self._inputs.join(self._features[slots], self._decisions[slots])
        return inputs
