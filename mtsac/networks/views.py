"""What a network takes from a row of features: the numbers that it sees, and its images or their codes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtsac.networks.building import Layout
from mtsac.records.spec import PolicySpec
from mtsac.spaces.layout import Field

_CODES_AN_IMAGE = 96


class View(NamedTuple):
    layout: Layout
    direct: tuple[Field, ...]
    encoder: Layout | None

    @classmethod
    def of(cls, spec: PolicySpec, outputs: int, critic: bool = False, actions: int = 0) -> "View":
        """The last `actions` of the network's inputs are an action."""
        settings, tasks, slots = (
            spec.network,
            len(spec.task_names),
            spec.layout.critics if critic else spec.layout.actor,
        )
        layout = Layout.of(settings, sum(slot.size for slot in slots) + actions, outputs, tasks, critic, actions)
        if layout.takes_parts:
            action = [Field("action", (actions,), actions)] if actions else []
            return cls(layout._replace(slots=(*slots, *action)), tuple(slots), None)
        if not (images := tuple(slot for slot in slots if slot.image_format)):
            return cls(layout, tuple(slots), None)
        pixels, codes = sum(slot.size for slot in images), _CODES_AN_IMAGE * len(images)
        encoder = Layout(str(settings.encoder), pixels, codes, tasks, settings.encoder_kwargs, images, "encoder")
        numbers = tuple(slot for slot in slots if not slot.image_format)
        return cls(layout._replace(inputs=layout.inputs - pixels + codes), numbers, encoder)

    def inputs(self, features: Tensor, encode: Callable[[Tensor], Tensor]) -> Tensor:
        codes = [encode(columns_of(features, self.encoder.slots))] if self.encoder else []
        return _joined([columns_of(features, self.direct), *codes] if self.direct else codes)


def columns_of(features: Tensor, slots: Sequence[Field]) -> Tensor:
    step_counts: list[list[int]] = []
    for slot in slots:
        if step_counts and step_counts[-1][1] == slot.start:
            step_counts[-1][1] += slot.size
        else:
            step_counts.append([slot.start, slot.start + slot.size])
    return features if step_counts == [[0, features.shape[1]]] else _joined([features[:, a:b] for a, b in step_counts])


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
