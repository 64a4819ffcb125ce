"""The tasks' observation and action spaces as plain values, which a policy carries with it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from mtsac.spaces.action_tree import ActionTree, Path, single_part

WHOLE, WHOLE_IMAGE = "observation", "image"  # what an observation without keys is called
Shape = tuple[int, ...]


class ObservationKey(NamedTuple):
    """One array of an observation."""

    path: Path  # the dict keys and tuple indices that lead to the array
    shape: Shape  # a Discrete or a MultiDiscrete has the shape of its one-hot encoding
    start: int  # where the array begins in the flattened observation
    choices: dict[str, Any] | None  # the structure of a Discrete or a MultiDiscrete

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class TaskActions(Struct, frozen=True):
    """A task's name, with the bounds of its flat actions. For a Discrete, `low` is the first and `high` is empty."""

    name: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    dtype: str


class Spaces(Struct, frozen=True):
    """The spaces of one task, or of all of a run's tasks."""

    observation_shape: Shape
    observation_bytes: bool  # the observation is one uint8 array, which is scaled to run from 0 to 1
    action_shape: Shape  # of a flat action
    choices: int  # the size of a Discrete action space, or 0 for any other
    tasks: tuple[TaskActions, ...]
    structure: dict[str, Any] | None = None  # of an observation that is no Box. `observation_shape` is then flat.
    # Where the tasks' spaces differ, these are each task's. The shapes above are then flat, and fit the widest task.
    own: tuple["Spaces", ...] = ()
    images: tuple[str, ...] = ()  # the observation keys that go through the encoder
    # For each of those that is not 8-bit: the values that become black and white.
    image_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    action_structure: dict[str, Any] | None = None  # of mixed actions, which all of a run's tasks must share

    def of(self, task: int) -> "Spaces":
        """Return the spaces of one task."""
        return self.own[task] if self.own else replace(self, tasks=(self.tasks[task],))

    def fit(self, other: "Spaces") -> bool:
        """Return whether the spaces of two single tasks are the same, but for the task's name."""
        return self == replace(other, tasks=(replace(other.tasks[0], name=self.tasks[0].name),))

    @property
    def action_tree(self) -> ActionTree:
        """The parts and the bounds of the first task's actions."""
        own = self.of(0)
        (bounds,) = own.tasks
        structure = own.action_structure or single_part(own.action_shape, bounds.dtype, bool(own.choices))
        return ActionTree(structure, bounds.low, bounds.high or [bounds.low[0] + own.choices - 1])

    @property
    def option_counts(self) -> tuple[int, ...]:
        """The number of options of each choice in an action. That is the same in all tasks."""
        if self.action_structure:
            return self.action_tree.option_counts
        return (self.choices,) if self.choices else ()

    @property
    def action_sizes(self) -> list[int]:
        """The width of each task's decisions, in which a choice takes one column for each of its options."""
        further_columns = sum(count - 1 for count in self.option_counts)
        return [math.prod(self.of(task).action_shape) + further_columns for task in range(len(self.tasks))]

    @property
    def observation_keys(self) -> dict[str, ObservationKey]:
        """The observation keys of one task, by name. A nested key has a name like "pixels/front"."""
        return keys_of(self.structure, self.observation_shape, is_image=bool(self.images))


def keys_of(structure: dict[str, Any] | None, shape: Shape, is_image: bool) -> dict[str, ObservationKey]:
    """Return the keys of an observation. Without a `structure` it is one array, which may be an image."""
    found, start = {}, 0
    for path, array in _arrays(structure or {"box": shape}):
        ((kind, value),) = array.items()
        if kind == "box":
            key = ObservationKey(path, tuple(value), start, None)
        else:
            key = ObservationKey(path, (int(np.sum(value[0])),), start, array)
        found[key_name(path, is_image)] = key
        start += key.size
    return found


def key_name(path: Path, is_image: bool) -> str:
    return "/".join(map(str, path)) or (WHOLE_IMAGE if is_image else WHOLE)


def _arrays(structure: dict[str, Any], path: Path = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    ((kind, value),) = structure.items()
    if kind not in ("dict", "tuple"):
        yield path, structure
        return
    for key, inner in value if kind == "dict" else enumerate(value):
        yield from _arrays(inner, (*path, key))
