"""Everything besides tensors that decides how a policy behaves. It is stored under the digest."""

import math
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from mtsac.core import parts
from mtsac.core.features import Features
from mtsac.core.migration import FORMAT
from mtsac.core.settings import Acting, Network

Head = Literal["tanh_gaussian", "deterministic", "gaussian"]


class TaskActions(Struct, frozen=True):
    name: str
    low: tuple[float, ...]  # for Discrete actions, the first one
    high: tuple[float, ...]
    dtype: str


class Spaces(Struct, frozen=True):
    observation_shape: tuple[int, ...]
    observation_bytes: bool  # uint8 observations are scaled to 0..1
    action_shape: tuple[int, ...]
    choices: int  # of a Discrete space; 0 for a Box
    tasks: tuple[TaskActions, ...]
    structure: dict[str, Any] | None = (
        None  # of observations that are no Box. `observation_shape` is then the flat one.
    )
    # Where the tasks differ, each one's own spaces. The shapes above are then flat, and those of the widest.
    own: tuple["Spaces", ...] = ()

    def of(self, task: int) -> "Spaces":
        return self.own[task] if self.own else replace(self, tasks=(self.tasks[task],))

    @property
    def action_sizes(self) -> list[int]:
        return [self.choices or math.prod(self.of(task).action_shape) for task in range(len(self.tasks))]


class PolicySpec(Struct, frozen=True, forbid_unknown_fields=True):
    spaces: Spaces
    acting: Acting
    network: Network
    head: Head = "tanh_gaussian"  # of Box actions
    value_head: bool = False  # the snapshot carries a state-value network too
    format: int = FORMAT

    @property
    def task_names(self) -> tuple[str, ...]:
        return tuple(task.name for task in self.spaces.tasks)

    @property
    def feature_size(self) -> int:
        return self.features().size

    @property
    def byte_size(self) -> int:
        """How many of the features, from the last one back, are bytes over 255."""
        return self.feature_size * self.spaces.observation_bytes

    @property
    def action_size(self) -> int:
        return max(self.spaces.action_sizes)

    @property
    def imports(self) -> list[str]:
        """The user's modules that building the network would import."""
        families = {self.network.family, (self.value_head and self.network.critic_family) or self.network.family}
        return parts.modules_of(("network", family) for family in families)

    def features(self, task: int = 0) -> Features:
        """For one episode."""
        kind: type[Features] = parts.resolve("features", self.acting.features)
        own = self.spaces.of(task)
        return kind(
            own.observation_shape, own.observation_bytes, math.prod(self.spaces.observation_shape), own.structure
        )
