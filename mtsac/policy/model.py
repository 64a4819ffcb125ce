"""The networks and statistics of a snapshot, as one torch module."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from mtsac.core.features import standardise
from mtsac.core.snapshot import Tensors, copy_into
from mtsac.core.spec import PolicySpec
from mtsac.networks.building import Layout, build_all, plain_torch, with_auxiliary_loss
from mtsac.policy.heads import head_of


def features_of(spec: PolicySpec) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """`Features` for tensors: from flat observations, those at the decision before, and tasks."""
    if not spec.features().uses_previous:
        own = map(spec.spaces.of, range(len(spec.task_names)))
        divisor = torch.tensor([[255.0 if spaces.observation_bytes else 1.0] for spaces in own])
        return lambda observation, previous, task: observation / divisor.to(task.device)[task]
    rows = []  # they are linear in the two, so the code that acts can be read off
    for unit in np.eye(2 * math.prod(spec.spaces.observation_shape)):
        current, previous = (part.reshape(spec.spaces.observation_shape) for part in np.split(unit, 2))
        features = spec.features()
        features(previous)
        rows.append(features(current))
    matrix = torch.from_numpy(np.array(rows))
    return lambda observation, previous, task: torch.cat([observation, previous], 1) @ matrix.to(task.device)


def action_mask(spec: PolicySpec) -> Tensor | None:
    """[tasks, actions], with 0 where a task has no such dimension. None if all have all."""
    sizes = torch.tensor(spec.spaces.action_sizes)
    return (torch.arange(spec.action_size) < sizes[:, None]).float() if sizes.min() < spec.action_size else None


def layouts(spec: PolicySpec) -> list[Layout]:
    """Of the actor and, if the snapshot has one, the value network."""
    tasks, features = len(spec.task_names), spec.feature_size
    actor = Layout.of(spec.network, features, head_of(spec).outputs, tasks)
    return [actor, Layout.of(spec.network, features, 1, tasks, critic=True)] if spec.value_head else [actor]


class Model(nn.Module):
    """Its state_dict is a snapshot's tensors."""

    task_mean: Tensor
    task_scale: Tensor

    def __init__(self, spec: PolicySpec, seed: int = 0) -> None:
        super().__init__()
        self.spec = spec
        self.actor, *value = build_all([layout.build for layout in layouts(spec)], seed)
        if value:
            self.value = value[0]
        shape = len(spec.task_names), spec.feature_size
        self.register_buffer("task_mean", torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("task_scale", torch.ones(shape, dtype=torch.float32))

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        return with_auxiliary_loss(self.actor(self.standardised(features, task), task))[0]

    def in_numpy(self, features: np.ndarray, tasks: list[int]) -> np.ndarray:
        with torch.inference_mode(), plain_torch():
            outputs: np.ndarray = self(torch.from_numpy(features), torch.tensor(tasks)).numpy()
        return outputs

    def standardised(self, features: Tensor, task: Tensor) -> Tensor:
        normalize = self.spec.acting.normalize
        return standardise(features, self.task_mean[task], self.task_scale[task]) if normalize else features

    def tensors(self) -> Tensors:
        """Live views, not copies."""
        return {name: tensor.numpy() for name, tensor in self.state_dict().items()}

    def load(self, tensors: Tensors) -> None:
        copy_into(self.tensors(), tensors)
