"""The networks and statistics of a snapshot, as one torch module."""

import numpy as np
import torch
from torch import Tensor, nn

from mtsac.acting.heads import head_of
from mtsac.acting.in_torch import standardised
from mtsac.networks.building import Layout, build_all, plain_torch, with_auxiliary_loss
from mtsac.networks.views import View
from mtsac.records.snapshot import Tensors, copy_into
from mtsac.records.spec import PolicySpec


def action_mask(spec: PolicySpec) -> Tensor | None:
    """[tasks, actions], with 0 where a task has no such dimension. None if all have all."""
    sizes = torch.tensor(spec.spaces.action_sizes)
    return (torch.arange(spec.action_size) < sizes[:, None]).float() if sizes.min() < spec.action_size else None


def views(spec: PolicySpec) -> list[View]:
    """Of the actor and, if the snapshot has one, the value network."""
    return [View.of(spec, head_of(spec).outputs), *([View.of(spec, 1, critic=True)] if spec.value_head else [])]


def layouts(spec: PolicySpec) -> dict[str, Layout]:
    """A snapshot's networks, by name."""
    actor, *value = views(spec)
    encoder = next((view.encoder for view in (actor, *value) if view.encoder), None)
    found = {"actor": actor.layout, "encoder": encoder, "value": value[0].layout if value else None}
    return {name: layout for name, layout in found.items() if layout}


class Model(nn.Module):
    """Its state_dict is a snapshot's tensors."""

    task_mean: Tensor
    task_scale: Tensor

    def __init__(self, spec: PolicySpec, seed: int = 0) -> None:
        super().__init__()
        self.spec, self._views, planned = spec, dict(zip(("actor", "value"), views(spec), strict=False)), layouts(spec)
        for name, network in zip(planned, build_all([one.build for one in planned.values()], seed), strict=True):
            self.add_module(name, network)
        shape = len(spec.task_names), spec.layout.actor_number_size
        self.register_buffer("task_mean", torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("task_scale", torch.ones(shape, dtype=torch.float32))

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        return self.call("actor", features, task)[0]

    def call(self, name: str, features: Tensor, task: Tensor) -> tuple[Tensor, Tensor | None]:
        """A network's outputs and its auxiliary loss, from features that are not yet standardised."""
        if self.spec.acting.normalize:
            features = standardised(features, self.task_mean[task], self.task_scale[task])
        encode = lambda pixels: with_auxiliary_loss(self.get_submodule("encoder")(pixels, task))[0]  # noqa: E731
        return with_auxiliary_loss(self.get_submodule(name)(self._views[name].inputs(features, encode), task))

    def in_numpy(self, features: np.ndarray, tasks: list[int]) -> np.ndarray:
        with torch.inference_mode(), plain_torch():
            outputs: np.ndarray = self(torch.from_numpy(features), torch.tensor(tasks)).numpy()
        return outputs

    def tensors(self) -> Tensors:
        """Live views, not copies."""
        return {name: tensor.numpy() for name, tensor in self.state_dict().items()}

    def load(self, tensors: Tensors) -> None:
        copy_into(self.tensors(), tensors)
