"""Where each part of an observation lies in a row of features, and which network sees it.

A row has the numbers that the actor sees, all other numbers, the actor's images, and those that only critics see.
Parts of one name share a slot over the tasks, and a task that lacks one has zeros there. Where nothing is hidden and
nothing is an image, the row is the flattened observation.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mtsac.errors import InputError, suggest
from mtsac.extensions import plugins
from mtsac.settings.schema import PolicySettings
from mtsac.spaces.features import Features, Floats
from mtsac.spaces.images import ImageFormat
from mtsac.spaces.task_spaces import WHOLE, ObservationKey, Shape, Spaces

Names = tuple[str, ...] | None  # None stands for all


class Field(NamedTuple):
    name: str
    raw: Shape  # in the observation of the task where it is largest
    size: int
    image_format: ImageFormat | None = None
    start: int = 0

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.size)


class ObservationLayout:
    """`actor` and `critics` are the slots that those see."""

    def __init__(self, spaces: Spaces, acting: PolicySettings, critics_see: Names) -> None:
        self._spaces, self._acting, self._kind = spaces, acting, plugins.resolve("features", acting.features)
        tasks = spaces.own or (spaces,)
        self.by_parts = acting.sees is not None or critics_see is not None or any(own.images for own in tasks)
        if self.by_parts or (spaces.structure and acting.features == "raw"):
            found = self._slots_of(tasks)
        else:
            found = [self._numbers(WHOLE, spaces.observation_shape)]
        actor = _named(found, acting.sees, "policy.sees")
        critics = actor if critics_see is None else _named(found, critics_see, "sac.critics_see")
        kept = [slot for slot in found if not slot.image_format or slot.name in actor | critics]
        kept.sort(key=lambda slot: (bool(slot.image_format), slot.name not in actor))
        *starts, self.size = itertools.accumulate((slot.size for slot in kept), initial=0)
        self.slots = [slot._replace(start=start) for slot, start in zip(kept, starts, strict=True)]
        self.actor, self.critics = ([slot for slot in self.slots if slot.name in seen] for seen in (actor, critics))
        self.number_size = sum(slot.size for slot in self.slots if not slot.image_format)
        self.actor_number_size = sum(slot.size for slot in self.actor if not slot.image_format)
        self.has_images = self.size > self.number_size
        for own in tasks:
            if self.by_parts and not actor & own.leaves.keys():
                raise InputError(f"'policy.sees' names no part of task '{own.tasks[0].name}': {', '.join(own.leaves)}.")

    @property
    def byte_size(self) -> int:
        """How many of the features, from the last one back, are bytes over 255."""
        return self.size if self._spaces.observation_bytes else self.size - self.number_size

    def features(self, task: int, slots: Sequence[Field] | None = None) -> Callable[[Any], Floats]:
        """For one episode: from each decision's observation to its row. Only `slots` need be in it, and are filled."""
        own = self._spaces.of(task)
        if not self.by_parts:
            width = math.prod(self._spaces.observation_shape)
            whole: Features = self._kind(own.observation_shape, own.observation_bytes, width, own.structure)
            return whole
        leaves, flat_shape = own.leaves, own.observation_shape if own.structure else None
        readers = [
            (slot, leaves[slot.name], self._reader(slot, leaves[slot.name], own))
            for slot in slots or self.slots
            if slot.name in leaves
        ]

        def observe(observation: Any) -> Floats:
            row, is_flat = np.zeros(self.size, np.float32), getattr(observation, "shape", ...) == flat_shape
            for slot, leaf, read in readers:
                try:
                    row[slot.columns] = read(_taken(leaf, observation, is_flat))
                except ValueError as error:
                    raise ValueError(f"the observation's part '{slot.name}': {error}") from None
            return row

        return observe

    def rows(self, task: int) -> Callable[[Any], Floats]:
        """As `features`, for raw ones, from the observations of a whole batch."""
        own, pictures = self._spaces.of(task), {slot.name: slot.image_format for slot in self.slots}
        places = [(own.leaves[name], pictures.get(name), at) for name, at in self.places(task).items()]

        def observe(observations: Any) -> Floats:
            found = [_taken(leaf, observations, is_flat=False) for leaf, _, _ in places]
            rows = np.zeros((len(found[0]), self.size), np.float32)
            for values, (leaf, image, at) in zip(found, places, strict=True):
                values = image.seen(values) if image else values.reshape(len(rows), -1)
                if leaf.choices:
                    ((counts, starts),) = leaf.choices.values()
                    columns = values - np.ravel(starts) + np.cumsum(counts) - np.ravel(counts)
                    np.put_along_axis(rows, at.start + columns, 1, axis=1)
                else:
                    rows[:, at.start : at.stop] = values / 255 if image or own.observation_bytes else values
            return rows

        return observe

    def derivation(self, slot: Field) -> Features:
        """Of a slot of numbers, for one episode."""
        features: Features = self._kind(slot.raw, False, math.prod(slot.raw), None)
        return features

    def deviation_floor(self) -> Floats:
        floors = (self.derivation(slot).deviation_floor() for slot in self.slots if not slot.image_format)
        return np.concatenate([np.zeros(0, np.float32), *floors])

    def places(self, task: int) -> dict[str, range]:
        """The columns that each of this task's parts fills."""
        own = self._spaces.of(task)
        sizes = {name: self._numbers(name, leaf.shape).size for name, leaf in own.leaves.items()}
        if not self.by_parts:
            return {name: range(leaf.start, leaf.start + sizes[name]) for name, leaf in own.leaves.items()}
        return {
            slot.name: range(slot.start, slot.start + (slot.size if slot.image_format else sizes[slot.name]))
            for slot in self.slots
            if slot.name in sizes
        }

    def _slots_of(self, tasks: Sequence[Spaces]) -> list[Field]:
        slots: dict[str, Field] = {}
        for own in tasks:
            for name, leaf in own.leaves.items():
                image = ImageFormat.of(leaf.shape, self._acting.image_size) if name in own.images else None
                slot = Field(name, leaf.shape, math.prod(image.shape), image) if image else None
                slot = slot or self._numbers(name, leaf.shape)
                if (other := slots.get(name, slot)).image_format != image:
                    raise InputError(
                        f"the part '{name}' has shape {list(leaf.shape)} in task '{own.tasks[0].name}', and "
                        f"{list(other.raw)} in another. Images of one name must be alike: resize or rename it."
                    )
                slots[name] = max(other, slot, key=lambda one: one.size)
        return list(slots.values())

    def _numbers(self, name: str, shape: Shape) -> Field:
        return Field(name, shape, self.derivation(Field(name, shape, 0)).size)

    def _reader(self, slot: Field, leaf: ObservationKey, own: Spaces) -> Callable[[Any], Any]:
        if image := slot.image_format:
            return lambda given: image.seen(_pixels(given, leaf.shape))[0] / np.float32(255)
        features: Features = self._kind(leaf.shape, own.observation_bytes, math.prod(slot.raw), leaf.choices)
        is_one_number = leaf.size == 1 and not leaf.choices
        return (lambda value: features(np.reshape(value, leaf.shape))) if is_one_number else features


def _named(slots: list[Field], names: Names, key: str) -> set[str]:
    """The name of a Dict stands for all that is in it."""
    known, found = [slot.name for slot in slots], set[str]()
    for name in known if names is None else names:
        if not (matching := {one for one in known if f"{one}/".startswith(f"{name}/")}):
            raise InputError(
                f"'{key}' names '{name}', which is no part of the observation.{suggest(name, known)} "
                f"It has {', '.join(known)}."
            )
        found |= matching
    return found


def _taken(leaf: ObservationKey, observation: Any, is_flat: bool) -> Any:
    if is_flat:
        return observation[leaf.start : leaf.start + leaf.size].reshape(leaf.shape)
    try:
        for key in leaf.path:
            observation = observation[key]
    except (LookupError, TypeError):
        raise ValueError("it is missing") from None
    return observation


def _pixels(image: Any, shape: Shape) -> np.ndarray:
    with np.errstate(all="ignore"):
        pixels = (given := np.asarray(image)).astype(np.uint8, copy=False)
    if given.shape != shape:
        raise ValueError(f"expected an image of shape {shape}, not {given.shape}")
    if pixels is not given and not np.array_equal(pixels, given):
        raise ValueError("an image is whole numbers from 0 to 255, as the camera gives them")
    return pixels
