"""Lays out a row of features: which columns each observation key fills, and which networks see them.

A row has, in this order: the numbers that the actor sees, the base's decision, all other numbers, the teacher's
decision, the actor's images, and the images that only critics see. The two decisions are there only if the run has such
a controller. Keys of one name share their columns over all tasks, and a task that lacks a key has zeros there.
If nothing is hidden from a network and nothing is an image, the row is simply the flattened observation.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mtsac.errors import InputError, suggest
from mtsac.extensions import plugins
from mtsac.settings.schema import PolicySettings
from mtsac.spaces.features import Features
from mtsac.spaces.images import ImageFormat
from mtsac.spaces.task_spaces import WHOLE, Shape, Spaces

Names = tuple[str, ...] | None  # of observation keys. None stands for all of them.


class Field(NamedTuple):
    """The columns of one observation key in a row of features."""

    name: str
    raw: Shape  # the key's shape, in the task where it is largest
    size: int
    image_format: ImageFormat | None = None
    start: int = 0

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.size)


class ObservationLayout:
    """The fields of a row of features. `actor` and `critics` list the fields that those networks see."""

    def __init__(self, spaces: Spaces, settings: PolicySettings, critics_see: Names, has_teacher: bool) -> None:
        self.spaces, self._settings = spaces, settings
        self._features_class: type[Features] = plugins.resolve("features", settings.features)
        tasks = spaces.own or (spaces,)
        # Whether keys are placed one by one. Otherwise each task's flattened observation starts at column 0.
        self.by_keys = settings.sees is not None or critics_see is not None or any(task.images for task in tasks)
        if self.by_keys or (spaces.structure and settings.features == "raw"):
            fields = self._fields_of(tasks)
        else:
            fields = [self._number_field(WHOLE, spaces.observation_shape)]
        actor = _matching_names(fields, settings.sees, "policy.sees")
        critics = actor if critics_see is None else _matching_names(fields, critics_see, "sac.critics_see")
        fields = [field for field in fields if not field.image_format or field.name in actor | critics]
        fields.sort(key=lambda field: (bool(field.image_format), field.name not in actor))
        decision_size = max(spaces.action_sizes)
        self.fields: list[Field] = []
        self.size = 0
        self._append(field for field in fields if field.name in actor and not field.image_format)
        self.base = self._reserve(decision_size if settings.base else 0)
        self._append(field for field in fields if field.name not in actor and not field.image_format)
        self.teacher = self._reserve(decision_size if has_teacher else 0)
        self.number_size = self.size
        self._append(field for field in fields if field.image_format)
        self.has_controller = bool(settings.base or has_teacher)
        self.actor = [field for field in self.fields if field.name in actor]
        self.critics = [field for field in self.fields if field.name in critics]
        self.has_images = self.size > self.number_size
        for task in tasks:
            if self.by_keys and not actor & task.observation_keys.keys():
                name, keys = task.tasks[0].name, ", ".join(task.observation_keys)
                raise InputError(f"'policy.sees' names no observation key of task '{name}': {keys}.")

    @property
    def byte_size(self) -> int:
        """How many features at the end of a row are bytes, divided by 255."""
        is_all_bytes = self.spaces.observation_bytes and not self.has_controller
        return self.size if is_all_bytes else self.size - self.number_size

    def derivation(self, shape: Shape) -> Features:
        """Return what derives the features of an array of numbers with this shape."""
        return self._features_class(math.prod(shape))

    def places(self, task: int) -> dict[str, range]:
        """Return the columns that each of this task's observation keys fills."""
        keys = self.spaces.of(task).observation_keys
        sizes = {name: self.derivation(key.shape).size for name, key in keys.items()}
        if not self.by_keys:
            return {name: range(key.start, key.start + sizes[name]) for name, key in keys.items()}
        return {
            field.name: range(field.start, field.start + (field.size if field.image_format else sizes[field.name]))
            for field in self.fields
            if field.name in sizes
        }

    def _append(self, fields: Iterable[Field]) -> None:
        for field in fields:
            self.fields.append(field._replace(start=self._reserve(field.size).start))

    def _reserve(self, size: int) -> slice:
        self.size += size
        return slice(self.size - size, self.size)

    def _fields_of(self, tasks: Sequence[Spaces]) -> list[Field]:
        fields: dict[str, Field] = {}
        for task in tasks:
            for name, key in task.observation_keys.items():
                if name in task.images:
                    image_format = ImageFormat.of(key.shape, self._settings.image_size)
                    field = Field(name, key.shape, math.prod(image_format.shape), image_format)
                else:
                    field = self._number_field(name, key.shape)
                other = fields.get(name, field)
                if other.image_format != field.image_format:
                    raise InputError(
                        f"the observation key '{name}' has shape {list(key.shape)} in task '{task.tasks[0].name}', and "
                        f"{list(other.raw)} in another. Images of one name must be alike: resize or rename it."
                    )
                fields[name] = field if field.size > other.size else other
        return list(fields.values())

    def _number_field(self, name: str, shape: Shape) -> Field:
        return Field(name, shape, self.derivation(shape).size)


def _matching_names(fields: list[Field], names: Names, setting: str) -> set[str]:
    """Return the fields that a setting names. The name of a nested Dict stands for all keys inside it."""
    known, found = [field.name for field in fields], set[str]()
    for name in known if names is None else names:
        matching = {key for key in known if f"{key}/".startswith(f"{name}/")}
        if not matching:
            raise InputError(
                f"'{setting}' names '{name}', which is no key of the observation.{suggest(name, known)} "
                f"It has {', '.join(known)}."
            )
        found |= matching
    return found
