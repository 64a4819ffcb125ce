"""Selects a network's inputs from a row of features, which holds everything that the actor or the critics see."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtsac.networks.building import Blueprint
from mtsac.records.spec import PolicySpec
from mtsac.spaces.layout import Field

_EMBEDDING_SIZE = 96  # for each image


class View(NamedTuple):
    """A network, and how its inputs come from the features.

    The inputs are the `direct` fields as they are, followed by the encoder's embeddings of the images.
    """

    blueprint: Blueprint
    direct: tuple[Field, ...]
    encoder: Blueprint | None  # None if the network sees no image, or takes its images directly

    @classmethod
    def of(cls, spec: PolicySpec, outputs: int, critic: bool = False, actions: int = 0) -> "View":
        """Return the view of the actor or of a critic. The last `actions` of the network's inputs are an action."""
        settings = spec.network
        tasks = len(spec.task_names)
        fields = tuple(spec.inputs.critics if critic else spec.inputs.actor)
        inputs = sum(field.size for field in fields) + actions
        blueprint = Blueprint.of(settings, inputs, outputs, tasks, critic, actions)
        if blueprint.takes_inputs_by_name:
            action = [Field("action", (actions,), actions)] if actions else []
            return cls(blueprint._replace(fields=(*fields, *action)), fields, None)

        images = tuple(field for field in fields if field.image_format)
        numbers = tuple(field for field in fields if not field.image_format)
        if not images:
            return cls(blueprint, numbers, None)
        pixels = sum(image.size for image in images)
        embeddings = _EMBEDDING_SIZE * len(images)
        encoder = Blueprint(
            str(settings.encoder), pixels, embeddings, tasks, settings.encoder_kwargs, images, "encoder"
        )
        return cls(blueprint._replace(inputs=inputs - pixels + embeddings), numbers, encoder)

    def inputs(self, features: Tensor, encode: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the network's inputs, without the action. `encode` runs the encoder on the images' columns."""
        embeddings = [encode(_columns_of(features, self.encoder.fields))] if self.encoder else []
        return _joined([_columns_of(features, self.direct), *embeddings] if self.direct else embeddings)


def _columns_of(features: Tensor, fields: Sequence[Field]) -> Tensor:
    """Return these fields' columns. Neighbouring fields are cut as one slice, which saves copying."""
    ranges: list[list[int]] = []  # [start, stop]
    for field in fields:
        if ranges and ranges[-1][1] == field.start:
            ranges[-1][1] += field.size
        else:
            ranges.append([field.start, field.start + field.size])
    if ranges == [[0, features.shape[1]]]:
        return features
    return _joined([features[:, start:stop] for start, stop in ranges])


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)
