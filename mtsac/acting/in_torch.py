"""Computes features from torch tensors, for an ONNX export and for a loss that has raw observations.

The derivations and image formats are those of `spaces/reader.py`, which does the same job on numpy arrays.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtsac.records.spec import PolicySpec
from mtsac.spaces.features import standardise
from mtsac.spaces.images import as_bytes
from mtsac.spaces.layout import Field
from mtsac.spaces.task_spaces import WHOLE

Observed = Tensor | Mapping[str, Tensor]  # flat, or by key if the policy has images or hidden keys


def standardised(features: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """Standardise as many features as there are statistics. The pixels after them stay as they are."""
    count = mean.shape[1]
    numbers: Tensor = standardise(features[:, :count], mean, scale)
    return numbers if count == features.shape[1] else torch.cat([numbers, features[:, count:]], 1)


def features_of(spec: PolicySpec, fields: Sequence[Field]) -> Callable[[Observed, Observed, Tensor], Tensor]:
    """Return a function from observations, those at the decision before, and tasks, to features.

    Only the observation keys of `fields` need be given. All other features are zero, including a controller's.
    """
    layout = spec.layout
    if not layout.by_keys:
        fields = [Field(WHOLE, spec.spaces.observation_shape, layout.base.start)]
    readers = {field: _field_reader(spec, field) for field in fields}

    def features(observation: Any, previous: Any, task: Tensor) -> Tensor:
        if not layout.by_keys:
            observation, previous = {WHOLE: observation}, {WHOLE: previous}
        zero, pieces, end = task.new_zeros(task.shape[0], 1, dtype=torch.float32), [], 0
        for field, reader in readers.items():
            pieces += [zero.expand(-1, field.start - end)] * (field.start > end)
            pieces.append(reader(observation[field.name], previous.get(field.name), task))
            end = field.columns.stop
        pieces += [zero.expand(-1, layout.size - end)] * (layout.size > end)
        return torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]

    return features


def _field_reader(spec: PolicySpec, field: Field) -> Callable[[Tensor, Any, Tensor], Tensor]:
    tasks = [spec.spaces.of(task) for task in range(len(spec.task_names))]
    if image_format := field.image_format:
        if not any(field.name in spaces.image_ranges for spaces in tasks):
            return lambda images, previous, task: image_format.seen(images.float()) / 255
        ranges = [list(spaces.image_ranges.get(field.name, (0.0, 255.0))) for spaces in tasks]

        def read_scaled(images: Tensor, previous: Any, task: Tensor) -> Tensor:
            black, white = _constant(ranges, task)[task].split(1, dim=1)  # type: ignore[no-untyped-call]
            pixels: Tensor = image_format.seen(as_bytes(images.flatten(1).float(), black, white))
            return pixels / 255

        return read_scaled
    derivation = spec.layout.derivation(field.raw)
    if not derivation.uses_previous:
        in_bytes = [spaces.observation_bytes and not spaces.images and field.name == WHOLE for spaces in tasks]
        divisor = [[255.0 if is_in_bytes else 1.0] for is_in_bytes in in_bytes]
        return lambda observation, previous, task: observation.flatten(1) / _constant(divisor, task)[task]
    # The features are linear in both observations, so those of the unit vectors are their matrix.
    matrix = derivation.derive(*np.split(np.eye(2 * derivation.width), 2, axis=1)).tolist()
    return lambda observation, previous, task: torch.cat([observation, previous], 1) @ _constant(matrix, task)


def _constant(rows: list[list[float]], beside: Tensor) -> Tensor:
    """Make a constant on this device. From an array, it would be copied over in each round, and a CUDA graph cannot."""
    return torch.tensor(rows, dtype=torch.float32, device=beside.device)
