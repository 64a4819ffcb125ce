"""The networks and statistics of a snapshot, as one torch module."""

import math

import torch
from torch import Tensor, nn

from mtsac.core.snapshot import Tensors
from mtsac.core.spec import PolicySpec
from mtsac.networks.building import Layout, build_all, with_auxiliary_loss

MIN_LOG_STD, MAX_LOG_STD = -5.0, 2.0
CLIP = 8.0  # of standardised features


def standardise(features: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    return ((features - mean) * scale).clamp(-CLIP, CLIP)


def gaussian(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and log-deviation in an actor's outputs."""
    mean, spread = outputs.chunk(2, dim=-1)
    return mean, MIN_LOG_STD + (MAX_LOG_STD - MIN_LOG_STD) * (spread.tanh() + 1) / 2


def _layout(tensors: Tensors) -> set[tuple[str, tuple[int, ...], str]]:
    return {(name, array.shape, array.dtype.str) for name, array in tensors.items()}


def action_mask(spec: PolicySpec) -> Tensor | None:
    """[tasks, actions], with 0 where a task has no such dimension. None if all have all."""
    sizes = torch.tensor(spec.spaces.action_sizes)
    return (torch.arange(spec.action_size) < sizes[:, None]).float() if sizes.min() < spec.action_size else None


def layouts(spec: PolicySpec) -> list[Layout]:
    """Of the actor and, if the snapshot has one, the value network."""
    tasks, features = len(spec.task_names), spec.feature_size
    actor = Layout.of(spec.network, features, spec.actor_outputs, tasks)
    return [actor, Layout.of(spec.network, features, 1, tasks, critic=True)] if spec.value_head else [actor]


class Model(nn.Module):
    """Its state_dict is a snapshot's tensors."""

    task_mean: Tensor
    task_scale: Tensor

    def __init__(self, spec: PolicySpec, seed: int = 0) -> None:
        super().__init__()
        self.spec = spec
        self.actor, *value = build_all(layouts(spec), seed)
        if value:
            self.value = value[0]
        shape = len(spec.task_names), spec.feature_size
        self.register_buffer("task_mean", torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("task_scale", torch.ones(shape, dtype=torch.float32))

    def forward(self, features: Tensor, task: Tensor) -> Tensor:
        return with_auxiliary_loss(self.actor(self.standardised(features, task), task))[0]

    def standardised(self, features: Tensor, task: Tensor) -> Tensor:
        normalize = self.spec.acting.normalize
        return standardise(features, self.task_mean[task], self.task_scale[task]) if normalize else features

    def log_prob_and_entropy(self, outputs: Tensor, decisions: Tensor, task: int) -> tuple[Tensor, Tensor]:
        """Of a policy that is not squashed."""
        if self.spec.spaces.choices:
            log_probs = outputs.log_softmax(-1)
            return log_probs.gather(-1, decisions.long()[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)
        live = self.spec.spaces.action_sizes[task]
        mean, spread, decisions = (part[:, :live] for part in (*outputs.chunk(2, dim=-1), decisions))
        log_std = spread.clamp(MIN_LOG_STD, MAX_LOG_STD)
        log_width = log_std + math.log(2 * math.pi) / 2
        return (-((decisions - mean) / log_std.exp()).square() / 2 - log_width).sum(-1), (log_width + 0.5).sum(-1)

    def tensors(self) -> Tensors:
        """Live views, not copies."""
        return {name: tensor.numpy() for name, tensor in self.state_dict().items()}

    def load(self, tensors: Tensors) -> None:
        own = self.tensors()
        if misfits := sorted(_layout(own) ^ _layout(tensors)):  # before anything is copied
            raise ValueError(f"tensor '{misfits[0][0]}' is missing on one side, or has another shape or type")
        for name, array in own.items():
            array[...] = tensors[name]
