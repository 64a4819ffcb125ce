"""Converts between a policy's decisions and a task's flat actions.

A decision has the one-hot encoding of each choice, and then a number from -1 to 1 for each continuous dimension.
Decisions are as wide as the run's widest task needs, and a narrower task ignores the rest.
"""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mtsac.spaces.features import Floats
from mtsac.spaces.task_spaces import Spaces


class ActionFormat:
    """Converts the actions of one task, a row at a time."""

    def __init__(self, spaces: Spaces, task: int) -> None:
        own = spaces.of(task)
        tree = self.tree = own.action_tree
        self._decision_size, self._dtype = max(spaces.action_sizes), np.dtype(own.tasks[0].dtype)
        edges = list(itertools.accumulate(tree.option_counts, initial=0))
        # For each choice: its column in a flat action, and its columns in a decision.
        self._choices = list(zip(np.flatnonzero(tree.is_choice), map(slice, edges, edges[1:]), strict=True))
        self._continuous = np.flatnonzero(~tree.is_choice)
        self._continuous_decisions = slice(edges[-1], edges[-1] + len(self._continuous))
        # As rows, since numpy is quickest on a single decision if nothing has to be broadcast.
        self._low, self._high = tree.low[None, self._continuous], tree.high[None, self._continuous]
        self._centre, self._radius = (self._high + self._low) / 2, (self._high - self._low) / 2

    def to_actions(self, decisions: NDArray[Any]) -> NDArray[Any]:
        """Return the flat action for each decision. In a continuous dimension, a decision of NaN gives NaN."""
        actions: NDArray[Any] = self._radius * decisions[:, self._continuous_decisions]
        actions += self._centre
        np.minimum(np.maximum(actions, self._low, out=actions), self._high, out=actions)
        if self._choices:
            continuous, actions = actions, np.empty((len(decisions), len(self.tree.low)))
            actions[:, self._continuous] = continuous
            for column, options in self._choices:
                actions[:, column] = self.tree.low[column] + decisions[:, options].argmax(1)
        return actions.astype(self._dtype).reshape(len(decisions), *self.tree.flat_shape)

    def to_decisions(self, actions: NDArray[Any]) -> Floats:
        """Return the decision that gives each flat action. An action past the bounds is clipped."""
        rows = np.reshape(actions, (len(actions), -1))
        decisions = np.zeros((len(rows), self._decision_size), np.float32)
        width = np.where(self._high > self._low, self._high - self._low, np.inf)
        scaled = (2 * rows[:, self._continuous] - self._high - self._low) / width
        decisions[:, self._continuous_decisions] = scaled.clip(-1, 1)
        for column, options in self._choices:
            option = rows[:, column, None] - self.tree.low[column]
            decisions[:, options] = option == np.arange(options.stop - options.start)
        return decisions
