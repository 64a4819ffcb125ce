"""The networks and statistics of a snapshot, as one torch module."""

import numpy as np
import torch
from torch import Tensor, nn

from mtsac.acting.heads import head_of, with_base
from mtsac.acting.in_torch import standardised
from mtsac.networks.building import Blueprint, build_all, plain_torch, with_auxiliary_loss
from mtsac.networks.views import View
from mtsac.records.snapshot import Tensors, copy_into
from mtsac.records.spec import RESIDUAL_SHARE, PolicySpec


def action_mask(spec: PolicySpec) -> Tensor | None:
    """Return a [tasks, actions] mask with 0 where a task lacks a dimension, or None if no task lacks any."""
    sizes = torch.tensor(spec.spaces.action_sizes)
    return (torch.arange(spec.action_size) < sizes[:, None]).float() if sizes.min() < spec.action_size else None


def views(spec: PolicySpec) -> list[View]:
    """Return what the actor network sees, and what the value network sees if the snapshot has one."""
    return [View.of(spec, head_of(spec).outputs), *([View.of(spec, 1, critic=True)] if spec.value_head else [])]


def blueprints(spec: PolicySpec) -> dict[str, Blueprint]:
    """Return the blueprint of each of a snapshot's networks, by name."""
    actor, *value = views(spec)
    encoder = next((view.encoder for view in (actor, *value) if view.encoder), None)
    found = {"actor": actor.blueprint, "encoder": encoder, "value": value[0].blueprint if value else None}
    return {name: layout for name, layout in found.items() if layout}


class Model(nn.Module):
    """A module whose state_dict is a snapshot's tensors."""

    task_mean: Tensor
    task_scale: Tensor

    def __init__(self, spec: PolicySpec, seed: int = 0) -> None:
        super().__init__()
        self.spec, self._views, planned = (
            spec,
            dict(zip(("actor", "value"), views(spec), strict=False)),
            blueprints(spec),
        )
        for name, network in zip(
            planned, build_all([blueprint.build for blueprint in planned.values()], seed), strict=True
        ):
            self.add_module(name, network)
        shape = len(spec.task_names), spec.inputs.actor_number_size
        self.register_buffer("task_mean", torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("task_scale", torch.ones(shape, dtype=torch.float32))
        if spec.base:
            self.register_buffer(RESIDUAL_SHARE, torch.zeros(1, dtype=torch.float32))

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        """Return what the action head takes."""
        outputs = self.call("actor", features, task)[0]
        if self.spec.base:
            outputs = with_base(outputs, features, self.get_buffer(RESIDUAL_SHARE), self.spec)
        return outputs

    def call(self, name: str, features: Tensor, task: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return a network's outputs and its auxiliary loss, from features that are not yet standardised."""
        if self.spec.acting.normalize:
            features = standardised(features, self.task_mean[task], self.task_scale[task])
        encode = lambda pixels: with_auxiliary_loss(self.get_submodule("encoder")(pixels, task))[0]  # noqa: E731
        return with_auxiliary_loss(self.get_submodule(name)(self._views[name].inputs(features, encode), task))

    def in_numpy(self, features: np.ndarray, tasks: list[int]) -> np.ndarray:
        with torch.inference_mode(), plain_torch():
            outputs: np.ndarray = self(torch.from_numpy(features), torch.tensor(tasks)).numpy()
        return outputs

    def tensors(self) -> Tensors:
        """Return the weights and statistics as numpy arrays. They are views, and not copies."""
        return {name: tensor.numpy() for name, tensor in self.state_dict().items()}

    def load(self, tensors: Tensors) -> None:
        copy_into(self.tensors(), tensors)
