"""Lays out the networks' *inputs*: the features of the latest observations, and the decisions between them.

With `policy.history: 1`, the inputs are the features of the latest observation. A longer history adds how each number
has changed from one decision to the next, and the decisions that were executed. Changes are easier to learn from than
the earlier values, which differ little from the latest. An image gains the earlier images as further channels.

A row of inputs has, in this order:

    the numbers that the actor sees, and then the base's decision, if there is a base
    their changes, the latest first
    the executed decisions, the latest first
    all other numbers, and their changes
    the images

Before an episode's start, its first observation stands in for the earlier ones, and the decisions are zeros.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from mtsac.spaces.features import Floats
from mtsac.spaces.layout import Field, ObservationLayout

Array = Any  # of numpy or of torch

_DECISION_FLOOR = 0.03  # the smallest standard deviation of a decision, as an input
# The standard deviation of the history's inputs, where the latest observation's is 1. A network then first learns what
# it can from the latest observation. With 1, it fits a few episodes by their history, and needs many more.
_HISTORY_WEIGHT = 0.2


def library_of(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


class InputLayout:
    """The fields of a row of inputs. `actor` and `critics` list the fields that those networks see."""

    def __init__(self, layout: ObservationLayout, history: int, decision_size: int) -> None:
        self.history, self._layout = history, layout
        self._images = [field for field in layout.fields if field.image_format]
        self._seen = slice(0, layout.base.start)
        self._hidden = slice(layout.base.stop, layout.teacher.start)
        self.base = layout.base  # the columns of the base's decision, which are the same as in a row of features
        self.has_images = layout.has_images
        self.is_just_features = history == 1 and layout.teacher.start == layout.teacher.stop

        self.actor: list[Field] = []
        self.critics: list[Field] = []
        self.size = 0
        self._floors: list[Floats] = []
        self._weights: list[float] = []
        numbers = [field for field in layout.fields if not field.image_format]
        seen = [field for field in numbers if field in layout.actor]
        self._add_numbers(seen, lags=[0])
        if self.base.start < self.base.stop:
            self._add_decision("base action", decision_size, weight=0.0)
        self._add_numbers(seen, lags=range(1, history))
        for lag in range(1, history):
            self._add_decision(f"action {lag} ago", decision_size, _HISTORY_WEIGHT)
        self.actor_number_size = self.size
        self._add_numbers([field for field in numbers if field not in seen], lags=range(history))
        self.number_size = self.size
        for field in self._images:
            assert field.image_format
            stacked = field.image_format._replace(frames=history * field.image_format.frames)
            self._add(field._replace(size=history * field.size, image_format=stacked), like=field)

    def deviation_floor(self) -> Floats:
        """Return the smallest standard deviation of each input that is no pixel."""
        return np.concatenate([np.zeros(0, np.float32), *self._floors])

    def weights(self) -> Floats:
        """Return the standard deviation that each of those inputs is given. With 0, an input is left as it is.

        That is so for the base's decision, which the action head reads from the inputs.
        """
        return np.array(self._weights, np.float32)

    def join(self, features: Array, decisions: Array) -> Array:
        """Make inputs from features, [rows, history, features], and decisions, [rows, history - 1, decision].

        Along the second axis, the latest comes first.
        """
        numbers = self.join_numbers(features, decisions)
        if not self.has_images:
            return numbers
        pixels = self.join_pixels(features[:, :, self._layout.number_size :])
        return library_of(features).concatenate([numbers, pixels], axis=1)

    def join_numbers(self, features: Array, decisions: Array) -> Array:
        """Make the inputs that are no pixels. The arguments are those of `join`, and need not have the pixels."""
        rows = features.shape[0]
        pieces = [features[:, 0, : self.base.stop]]
        if self.history > 1:
            pieces += [self._changes(features, self._seen), decisions.clip(-1, 1).reshape(rows, -1)]
        if self._hidden.start < self._hidden.stop:
            pieces += [features[:, 0, self._hidden], self._changes(features, self._hidden)]
        return library_of(features).concatenate(pieces, axis=1)

    def join_pixels(self, pixels: Array) -> Array:
        """Stack the images of pixels, [rows, history, pixels], along their channels."""
        rows, pieces = pixels.shape[0], []
        for field in self._images:
            assert field.image_format
            height, width, channels = field.image_format.shape
            start = field.start - self._layout.number_size
            frames = pixels[:, :, start : start + field.size].reshape(rows, self.history, height * width, channels)
            pieces.append(frames.swapaxes(1, 2).reshape(rows, self.history * field.size))
        return pieces[0] if len(pieces) == 1 else library_of(pixels).concatenate(pieces, axis=1)

    def _changes(self, features: Array, columns: slice) -> Array:
        changes = features[:, :-1, columns] - features[:, 1:, columns]
        return changes.reshape(features.shape[0], (self.history - 1) * (columns.stop - columns.start))

    def _add_numbers(self, fields: Sequence[Field], lags: Sequence[int]) -> None:
        for lag in lags:
            for field in fields:
                self._add(field._replace(name=f"{field.name} change {lag} ago") if lag else field, like=field)
                self._floors.append(self._layout.derivation(field.raw).deviation_floor())
                self._weights += [_HISTORY_WEIGHT if lag else 1.0] * field.size

    def _add_decision(self, name: str, size: int, weight: float) -> None:
        self._weights += [weight] * size
        self._add(Field(name, (size,), size), like=None)
        self._floors.append(np.full(size, _DECISION_FLOOR, np.float32))

    def _add(self, field: Field, like: Field | None) -> None:
        """Append a field, for the networks that see the observation key `like`. With None, all networks see it."""
        for own, observed in ((self.actor, self._layout.actor), (self.critics, self._layout.critics)):
            if like is None or like in observed:
                own.append(field._replace(start=self.size))
        self.size += field.size
