"""A policy's spec: everything besides its tensors that decides how it behaves. The digest covers it."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from mtsac.extensions import plugins
from mtsac.records.controller_id import ControllerId
from mtsac.records.migration import FORMAT
from mtsac.settings.schema import NetworkSettings, PolicySettings
from mtsac.spaces.actions import ActionFormat
from mtsac.spaces.features import Floats
from mtsac.spaces.history import InputLayout
from mtsac.spaces.layout import Names, ObservationLayout
from mtsac.spaces.reader import FeatureReader
from mtsac.spaces.task_spaces import Spaces

T = TypeVar("T")
RESIDUAL_SHARE = "residual_share"  # a snapshot's tensor: the share of `policy.residual` that its version may use
Head = Literal["tanh_gaussian", "deterministic", "gaussian"]


class PolicySpec(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    spaces: Spaces
    acting: PolicySettings
    network: NetworkSettings
    head: Head = "tanh_gaussian"  # the action head, for Box actions
    value_head: bool = False  # the snapshot carries a state-value network too
    format: int = FORMAT
    critics_see: Names = None  # collectors have to send these keys too
    stand_ins: dict[str, str] = field(default_factory=dict)  # for each untrained task: whose head acts in it
    base: ControllerId | None = None
    teacher: ControllerId | None = None  # only a teacher that needs raw observations, which collectors then ask

    @property
    def task_names(self) -> tuple[str, ...]:
        return tuple(task.name for task in self.spaces.tasks)

    def head_index(self, task: str) -> int:
        return self.task_names.index(self.stand_ins.get(task, task))

    @functools.cached_property
    def layout(self) -> ObservationLayout:
        return ObservationLayout(self.spaces, self.acting, self.critics_see, has_teacher=self.teacher is not None)

    @functools.cached_property
    def inputs(self) -> InputLayout:
        return InputLayout(self.layout, self.acting.history, self.action_size)

    @property
    def feature_size(self) -> int:
        return self.layout.size

    @property
    def byte_size(self) -> int:
        return self.layout.byte_size

    @functools.cached_property
    def action_size(self) -> int:
        return max(self.spaces.action_sizes)

    @property
    def imports(self) -> list[str]:
        """The user's own modules that building the network, or loading its base, would import."""
        families = {self.network.family, (self.value_head and self.network.critic_family) or self.network.family}
        encoders = [self.network.encoder] if self.network.encoder else []
        modules = plugins.modules_of(
            [*(("network", name) for name in families), *(("encoder", name) for name in encoders)]
        )
        return sorted({*modules, *(self.base.imports if self.base else ())})

    def reader(self, task: int, only_actor: bool = False) -> FeatureReader:
        """Return what reads a task's observations. Tasks with the same observations share one reader."""
        return self._readers[only_actor][task]

    def action_format(self, task: int) -> ActionFormat:
        """Return what converts a task's actions. Tasks with the same actions share one."""
        return self._action_formats[task]

    def features(self, task: int = 0) -> Callable[[Any], Floats]:
        """Return a function from observations to features for one episode. Call it once for each decision."""
        reader, previous = self.reader(task), None

        def observe(observation: Any) -> Floats:
            nonlocal previous
            parsed = reader.parse([observation])
            features: Floats = reader.features(parsed, previous)[0]
            previous = parsed.numbers
            return features

        return observe

    @functools.cached_property
    def _readers(self) -> list[list[FeatureReader]]:
        tasks = [msgspec.structs.replace(self.spaces.of(task), tasks=()) for task in range(len(self.task_names))]
        return [
            _share_where_equal(tasks, functools.partial(FeatureReader, self.layout, only_actor=only_actor))
            for only_actor in (False, True)
        ]

    @functools.cached_property
    def _action_formats(self) -> list[ActionFormat]:
        actions = [
            (self.spaces.of(task).action_shape, bounds.low, bounds.high, bounds.dtype)
            for task, bounds in enumerate(self.spaces.tasks)
        ]
        return _share_where_equal(actions, functools.partial(ActionFormat, self.spaces))


def _share_where_equal(descriptions: list[Any], make: Callable[[int], T]) -> list[T]:
    """Make an object for each task. A task with an earlier task's description gets that task's object."""
    make_once = functools.cache(make)
    return [make_once(descriptions.index(description)) for description in descriptions]
