"""The tasks' observations and actions as plain values, which a policy carries with it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

WHOLE, WHOLE_IMAGE = "observation", "image"  # the names of an observation that has no parts
Shape = tuple[int, ...]
Path = tuple[str | int, ...]


class ObservationKey(NamedTuple):
    """One array of an observation."""

    path: Path
    shape: Shape  # a choice counts as its one-hot
    start: int  # in the flattened observation
    choices: dict[str, Any] | None  # the structure of a Discrete or a MultiDiscrete

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class TaskActions(Struct, frozen=True):
    name: str
    low: tuple[float, ...]  # for Discrete actions, the first one
    high: tuple[float, ...]
    dtype: str


class Spaces(Struct, frozen=True):
    observation_shape: Shape
    observation_bytes: bool  # uint8 observations are scaled to 0..1
    action_shape: Shape
    choices: int  # of a Discrete space; 0 for a Box
    tasks: tuple[TaskActions, ...]
    structure: dict[str, Any] | None = None  # of observations that are no Box, whose shape is then the flat one
    # Where the tasks differ, each one's own spaces. The shapes above are then flat, and those of the widest.
    own: tuple["Spaces", ...] = ()
    images: tuple[str, ...] = ()  # the parts that are

    def of(self, task: int) -> "Spaces":
        return self.own[task] if self.own else replace(self, tasks=(self.tasks[task],))

    def fit(self, other: "Spaces") -> bool:
        """Of one task each: whether they are the same but for its name."""
        return self == replace(other, tasks=(replace(other.tasks[0], name=self.tasks[0].name),))

    @property
    def action_sizes(self) -> list[int]:
        return [self.choices or math.prod(self.of(task).action_shape) for task in range(len(self.tasks))]

    @property
    def leaves(self) -> dict[str, ObservationKey]:
        """Of one task, by name. That of a nested one is like "pixels/front"."""
        found, start = {}, 0
        for path, part in _arrays(self.structure or {"box": self.observation_shape}):
            ((kind, value),) = part.items()
            shape, choices = (tuple(value), None) if kind == "box" else ((int(np.sum(value[0])),), part)
            found[part_name(path, bool(self.images))] = ObservationKey(path, shape, start, choices)
            start += math.prod(shape)
        return found


def part_name(path: Path, is_image: bool) -> str:
    return "/".join(map(str, path)) or (WHOLE_IMAGE if is_image else WHOLE)


def _arrays(structure: dict[str, Any], path: Path = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    ((kind, value),) = structure.items()
    if kind not in ("dict", "tuple"):
        yield path, structure
        return
    for key, part in value if kind == "dict" else enumerate(value):
        yield from _arrays(part, (*path, key))
