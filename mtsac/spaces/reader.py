"""Turns raw observations into rows of features. Every source of observations goes through here.

Observations always come several at a time, in one of two forms:

- a *list* of observations, each as its task gives it;
- a *batch*, as a vector environment gives it: one observation whose arrays have a row for each.

In either form, a Dict or a Tuple may also have been flattened by `gymnasium.spaces.flatten`.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mtsac.spaces import trees
from mtsac.spaces.features import Features, Floats
from mtsac.spaces.images import as_bytes
from mtsac.spaces.layout import Field, ObservationLayout
from mtsac.spaces.task_spaces import ObservationKey

Numbers = NDArray[np.float64]


class Parsed(NamedTuple):
    """Observations that have been checked against their task's space."""

    numbers: Numbers  # all keys that are no images, flattened and joined
    images: list[NDArray[Any]]  # each is scaled down, and has values from 0 to 255


class _Segment(NamedTuple):
    """Some columns of `Parsed.numbers`, and where their features go."""

    source: slice
    derivation: Features
    start: int


class FeatureReader:
    """Reads one task's observations. With `only_actor`, keys that the actor does not see may be missing."""

    def __init__(self, layout: ObservationLayout, task: int, only_actor: bool = False) -> None:
        spaces = self._spaces = layout.spaces.of(task)
        keys = self._keys = spaces.observation_keys
        self._size, self._by_keys = layout.size, layout.by_keys
        self._number_keys: dict[str, ObservationKey] = {}
        self._image_keys: list[tuple[Field, ObservationKey]] = []
        self._segments: list[_Segment] = []
        self.width = 0  # of `Parsed.numbers`
        if layout.by_keys:
            for field in layout.actor if only_actor else layout.fields:
                if field.name in keys and field.image_format:
                    self._image_keys.append((field, keys[field.name]))
                elif field.name in keys:
                    self._add_segment({field.name: keys[field.name]}, layout.derivation(field.raw), field.start)
        else:
            self._add_segment(keys, layout.derivation(layout.spaces.observation_shape), 0)
        is_one_segment = not (layout.by_keys or layout.has_controller)
        self._fills_the_row = is_one_segment and self.width == self._segments[0].derivation.width
        self.uses_previous = any(segment.derivation.uses_previous for segment in self._segments)

    def parse(self, observations: Any) -> Parsed:
        """Check observations, and take their arrays. A ValueError says which key is wrong."""
        flat = self._as_flat_rows(observations)
        if flat is not None and not self._by_keys:
            columns = [flat]
        else:
            columns = [self._read_numbers(name, key, observations, flat) for name, key in self._number_keys.items()]
        images = [self._read_image(field, key, observations, flat) for field, key in self._image_keys]
        if len(columns) == 1:
            numbers = columns[0].astype(np.float64)
        else:
            numbers = np.concatenate(columns or [np.zeros((len(images[0]), 0))], 1, dtype=np.float64)
        return Parsed(numbers / 255 if self._spaces.observation_bytes else numbers, images)

    def features(self, parsed: Parsed, previous: Numbers | None = None) -> Floats:
        """Return a row of features for each observation.

        `previous` has the numbers at each episode's decision before. None says that the episodes start here.
        """
        numbers = parsed.numbers
        previous = numbers if previous is None else previous
        if self._fills_the_row:
            return self._segments[0].derivation.derive(numbers, previous).astype(np.float32)
        rows = np.zeros((len(numbers), self._size), np.float32)
        for source, derivation, start in self._segments:
            derived = derivation.derive(numbers[:, source], previous[:, source])
            rows[:, start : start + derived.shape[1]] = derived
        for (field, _), pixels in zip(self._image_keys, parsed.images, strict=True):
            rows[:, field.columns] = pixels / np.float32(255)
        return rows

    def read_starts(self, observations: Any) -> Floats:
        """Return the features of observations that are each the first of an episode."""
        return self.features(self.parse(observations))

    def read_sequence(self, observations: Any) -> Floats:
        """Return the features of the observations at one episode's decisions, which come in order."""
        parsed = self.parse(observations)
        return self.features(parsed, np.concatenate([parsed.numbers[:1], parsed.numbers[:-1]]))

    def values_of(self, name: str, observations: Any) -> NDArray[Any]:
        """Return one key's raw values, with a row for each observation. A Discrete key is one-hot encoded."""
        key, flat = self._keys[name], self._as_flat_rows(observations)
        values = _take(name, key, observations, flat)
        return _one_hot(name, key, values) if key.choices and flat is None else values

    def as_the_task_gave(self, observations: Any, count: int) -> list[Any]:
        """Return a copy of each of `count` observations in the task's own structure, also if it was flattened."""
        if not isinstance(observations, list):
            observations = [trees.take_rows(observations, row) for row in range(count)]
        if not self._spaces.structure or self._as_flat_rows(observations) is None:
            return list(copy.deepcopy(observations))
        from mtsac.spaces.structure import unflatten  # which imports Gymnasium

        in_bytes = set(self._spaces.images) - self._spaces.image_ranges.keys()
        return unflatten(self._spaces.structure, in_bytes, observations)

    def as_list_or_batch(self, observations: Any) -> tuple[Any, int]:
        """Return a user's observations in one of the two forms, and how many there are.

        A tuple is a batch if the task's observation is a Tuple and the arrays fit that. Otherwise it is a list.
        """
        if isinstance(observations, list):
            return observations, len(observations)
        if not isinstance(observations, Mapping | tuple):
            is_of_objects = getattr(observations, "dtype", None) == np.dtype(object)
            return list(observations) if is_of_objects else np.asarray(observations), len(observations)
        keys = [*self._number_keys.items(), *((field.name, key) for field, key in self._image_keys)]
        if isinstance(observations, Mapping) or all(_is_batched(key, observations) for _, key in keys):
            return observations, len(_take(*keys[0], observations, None))
        return list(observations), len(observations)

    def _add_segment(self, keys: dict[str, ObservationKey], derivation: Features, start: int) -> None:
        width = sum(key.size for key in keys.values())
        self._segments.append(_Segment(slice(self.width, self.width + width), derivation, start))
        self._number_keys |= keys
        self.width += width

    def _as_flat_rows(self, observations: Any) -> NDArray[Any] | None:
        """Return the observations as one flat row each, or None if they have to be read key by key."""
        shape = self._spaces.observation_shape
        if not self._spaces.structure:
            if self._by_keys:
                return None
            rows = np.asarray(observations)
            if rows.shape[1:] != shape:
                raise ValueError(f"expected an observation of shape {shape}, not {rows.shape[1:]}")
            return rows.reshape(len(rows), -1)
        first = observations[0] if isinstance(observations, list | np.ndarray) else None
        return np.asarray(observations) if getattr(first, "shape", None) == shape else None

    def _read_numbers(self, name: str, key: ObservationKey, observations: Any, flat: Any) -> NDArray[Any]:
        values = _take(name, key, observations, flat)
        if key.choices and flat is None:
            return _one_hot(name, key, values)
        rows = values.reshape(len(values), -1)
        # Where there is nothing but numbers, any shape of the right size flattens alike.
        if rows.shape[1] != key.size or (self._by_keys and key.size > 1 and values.shape[1:] != key.shape):
            raise _wrong_key(name, f"expected shape {key.shape}, not {values.shape[1:]}")
        return rows

    def _read_image(self, field: Field, key: ObservationKey, observations: Any, flat: Any) -> NDArray[Any]:
        assert field.image_format
        images = _take(field.name, key, observations, flat)
        if images.shape[1:] != key.shape:
            raise _wrong_key(field.name, f"expected an image of shape {key.shape}, not {images.shape[1:]}")
        if value_range := self._spaces.image_ranges.get(field.name):
            images = as_bytes(images.astype(np.float32), *value_range)
        elif images.dtype != np.uint8:
            given = images
            with np.errstate(all="ignore"):
                images = given.astype(np.uint8)
            if not np.array_equal(images, given):
                raise _wrong_key(field.name, "an image is whole numbers from 0 to 255, as the camera gives them")
        pixels: NDArray[Any] = field.image_format.seen(images)
        return pixels


def _take(name: str, key: ObservationKey, observations: Any, flat: NDArray[Any] | None) -> NDArray[Any]:
    """Return one key's values, with a row for each observation."""
    if flat is not None:
        return flat[:, key.start : key.start + key.size].reshape(len(flat), *key.shape)
    values = observations
    try:
        for step in key.path:
            values = [value[step] for value in values] if isinstance(observations, list) else values[step]
    except (LookupError, TypeError):
        raise _wrong_key(name, "it is missing") from None
    return np.asarray(values)


def _is_batched(key: ObservationKey, observations: Any) -> bool:
    """Return whether the key's place holds one array, with one more axis than the task gives it."""
    value = observations
    for step in key.path:
        if not isinstance(value, tuple | Mapping) or (isinstance(value, tuple) and step not in range(len(value))):
            return False
        value = value[step]  # type: ignore[index]
    axes = np.ndim(next(iter(key.choices.values()))[0]) if key.choices else len(key.shape)
    return hasattr(value, "shape") and len(value.shape) == axes + 1


def _one_hot(name: str, key: ObservationKey, values: NDArray[Any]) -> NDArray[Any]:
    assert key.choices
    ((counts, firsts),) = key.choices.values()
    counts = np.ravel(counts)
    indices = values.reshape(len(values), -1).astype(int) - np.ravel(firsts)
    if ((indices < 0) | (indices >= counts)).any():
        raise _wrong_key(name, f"its space does not have all of {values.tolist()}")
    rows = np.zeros((len(values), key.size))
    np.put_along_axis(rows, indices + np.cumsum(counts) - counts, 1, axis=1)
    return rows


def _wrong_key(name: str, problem: str) -> ValueError:
    return ValueError(f"the observation's key '{name}': {problem}")
