"""Everything besides tensors that decides how a policy behaves. It is stored under the digest."""

import functools
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct, field

from mtsac.extensions import plugins
from mtsac.records.migration import FORMAT
from mtsac.settings.schema import NetworkSettings, PolicySettings
from mtsac.spaces.features import Floats
from mtsac.spaces.layout import Names, ObservationLayout
from mtsac.spaces.task_spaces import Spaces

Head = Literal["tanh_gaussian", "deterministic", "gaussian"]


class PolicySpec(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    spaces: Spaces
    acting: PolicySettings
    network: NetworkSettings
    head: Head = "tanh_gaussian"  # of Box actions
    value_head: bool = False  # the snapshot carries a state-value network too
    format: int = FORMAT
    critics_see: Names = None  # which decides what collectors send
    stand_ins: dict[str, str] = field(default_factory=dict)  # for a task that was never trained, whose head acts in it

    @property
    def task_names(self) -> tuple[str, ...]:
        return tuple(task.name for task in self.spaces.tasks)

    def head_index(self, task: str) -> int:
        return self.task_names.index(self.stand_ins.get(task, task))

    @functools.cached_property
    def layout(self) -> ObservationLayout:
        return ObservationLayout(self.spaces, self.acting, self.critics_see)

    @property
    def feature_size(self) -> int:
        return self.layout.size

    @property
    def byte_size(self) -> int:
        return self.layout.byte_size

    @property
    def action_size(self) -> int:
        return max(self.spaces.action_sizes)

    @property
    def imports(self) -> list[str]:
        """The user's modules that building the network would import."""
        families = {self.network.family, (self.value_head and self.network.critic_family) or self.network.family}
        encoders = [self.network.encoder] if self.network.encoder else []
        return plugins.modules_of([*(("network", one) for one in families), *(("encoder", one) for one in encoders)])

    def features(self, task: int = 0, only_seen: bool = False) -> Callable[[Any], Floats]:
        """For one episode. What is `only_seen` by the actor is all that acting takes."""
        return self.layout.features(task, self.layout.actor if only_seen else None)
