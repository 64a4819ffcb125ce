"""Features for tensors, read off the code that acts, for exports and for a loss that has raw observations."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtsac.records.spec import PolicySpec
from mtsac.spaces.features import standardise
from mtsac.spaces.layout import Field
from mtsac.spaces.task_spaces import WHOLE

Observed = Tensor | Mapping[str, Tensor]  # flat, or by part where the policy has images or hidden parts


def standardised(features: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """The statistics are those of the first so many features, and the others stay as they are."""
    count = mean.shape[1]
    numbers: Tensor = standardise(features[:, :count], mean, scale)
    return numbers if count == features.shape[1] else torch.cat([numbers, features[:, count:]], 1)


def features_of(spec: PolicySpec, slots: Sequence[Field]) -> Callable[[Observed, Observed, Tensor], Tensor]:
    """From observations, those at the decision before, and tasks. Only `slots` need be given, and are filled."""
    if not spec.layout.by_parts:
        whole: Any = _reader(spec, Field(WHOLE, spec.spaces.observation_shape, spec.feature_size))
        return whole  # type: ignore[no-any-return]
    readers = {slot.name: _reader(spec, slot) for slot in slots}

    def features(observation: Any, previous: Any, task: Tensor) -> Tensor:
        read = {name: one(observation[name], previous.get(name), task) for name, one in readers.items()}
        unseen = task.new_zeros(task.shape[0], 1, dtype=torch.float32)
        return torch.cat([read.get(slot.name, unseen.expand(-1, slot.size)) for slot in spec.layout.slots], 1)

    return features


def _reader(spec: PolicySpec, slot: Field) -> Callable[[Tensor, Any, Tensor], Tensor]:
    if image := slot.image_format:
        return lambda given, previous, task: image.seen(given.float()) / 255
    if not spec.layout.derivation(slot).uses_previous:
        own = map(spec.spaces.of, range(len(spec.task_names)))
        in_bytes = [one.observation_bytes and not one.images and slot.name == WHOLE for one in own]
        divisor = [[255.0 if one else 1.0] for one in in_bytes]
        return lambda observation, previous, task: observation.flatten(1) / _constant(divisor, task)[task]
    rows = []  # they are linear in the two
    for unit in np.eye(2 * math.prod(slot.raw)):
        current, before = (part.reshape(slot.raw) for part in np.split(unit, 2))
        features = spec.layout.derivation(slot)
        features(before)
        rows.append(features(current).tolist())
    return lambda observation, previous, task: torch.cat([observation, previous], 1) @ _constant(rows, task)


def _constant(rows: list[list[float]], beside: Tensor) -> Tensor:
    """From an array or a tensor it would be copied to the device in each round, which a CUDA graph cannot do."""
    return torch.tensor(rows, dtype=torch.float32, device=beside.device)
