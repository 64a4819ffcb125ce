"""The one record of a whole episode, whatever its source: a file, a user's own loop, a script or a policy."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from mtsac.spaces import trees


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Episode:
    """An episode of n steps. `len(episode)` is n.

    Step i starts at observation i, executes action i, earns reward i, and leads to observation i + 1.
    """

    task: str
    observations: Any  # n + 1 rows: an array, or a dict of arrays where the task's observation has keys
    actions: Any  # n rows: the actions that were executed, in the task's own units. A dict of arrays if it has parts.
    rewards: np.ndarray
    terminated: bool  # the task itself ended the episode, and not a time limit
    success: bool | None  # None if the task has no notion of success
    expert: np.ndarray  # for each step: a person or a script chose this action, and not the policy
    info: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    base_actions: Any = None  # like `actions`: what a base policy chose at each step, if the episode says so

    def __len__(self) -> int:
        return len(self.actions if isinstance(self.actions, np.ndarray) else trees.list_arrays(self.actions)[0])

    def replace(self, **changes: Any) -> "Episode":
        """Return a copy of the episode with these fields changed."""
        return dataclasses.replace(self, **changes)

    def each_observation(self) -> list[Any]:
        """List the n + 1 observations one by one, each as the task would give it."""
        return [trees.take_rows(self.observations, index) for index in range(len(self) + 1)]

    def between(self, start: int, stop: int) -> "Episode":
        """Return the steps from `start` up to `stop` as an episode. It is terminated only if it has the last step."""
        return self.replace(
            observations=trees.take_rows(self.observations, slice(start, stop + 1)),
            actions=trees.take_rows(self.actions, slice(start, stop)),
            base_actions=None if self.base_actions is None else trees.take_rows(self.base_actions, slice(start, stop)),
            rewards=self.rewards[start:stop],
            terminated=self.terminated and stop >= len(self),
            expert=self.expert[start:stop],
        )
