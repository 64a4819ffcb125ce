"""Converts between a policy's decisions and a task's own actions.

A decision has a number from -1 to 1 for each dimension of a Box, or is the one-hot encoding of a Discrete action.
Decisions are as wide as the run's widest task needs, and a narrower task ignores the rest.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtsac.spaces.features import Floats
from mtsac.spaces.task_spaces import Spaces


class ActionFormat:
    """Converts the actions of one task, a row at a time."""

    def __init__(self, spaces: Spaces, task: int) -> None:
        own = spaces.of(task)
        (bounds,) = own.tasks
        self._choices, self._decision_size = own.choices, max(spaces.action_sizes)
        self._shape, self._dtype = own.action_shape, np.dtype(bounds.dtype)
        self._size = len(bounds.low)
        # As rows, since numpy is quickest on a single decision if nothing has to be broadcast.
        self._low, self._high = np.array([bounds.low]), np.array([bounds.high or bounds.low])
        self._centre, self._radius = (self._high + self._low) / 2, (self._high - self._low) / 2

    def to_actions(self, decisions: NDArray[Any]) -> NDArray[Any]:
        """Return the task's action for each decision. In a Box, a decision of NaN gives NaN."""
        if self._choices:
            return np.asarray(int(self._low[0, 0]) + decisions.argmax(1))
        actions: NDArray[Any] = self._radius * decisions[:, : self._size]
        actions += self._centre
        np.minimum(np.maximum(actions, self._low, out=actions), self._high, out=actions)
        return actions.astype(self._dtype).reshape(len(decisions), *self._shape)

    def to_decisions(self, actions: NDArray[Any]) -> Floats:
        """Return the decision that gives each action. An action past the bounds is clipped."""
        rows = np.reshape(actions, (len(actions), -1))
        if self._choices:
            return np.asarray(rows - self._low[0, 0] == np.arange(self._choices), np.float32)
        width = np.where(self._high > self._low, self._high - self._low, np.inf)
        decisions = np.zeros((len(rows), self._decision_size), np.float32)
        decisions[:, : self._size] = ((2 * rows - self._high - self._low) / width).clip(-1, 1)
        return decisions
