"""A policy: the networks and statistics of one snapshot, ready to act."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtsac.core.features import Floats
from mtsac.core.snapshot import Snapshot, Tensors, digest_of
from mtsac.core.spec import PolicySpec
from mtsac.errors import InputError, suggest
from mtsac.networks.building import Layout, build_all, plain_torch, with_auxiliary_loss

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
        if self.spec.acting.normalize:
            features = standardise(features, self.task_mean[task], self.task_scale[task])
        return with_auxiliary_loss(self.actor(features, task))[0]

    def gaussian(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        if self.spec.squashed:
            return gaussian(outputs)
        mean, spread = outputs.chunk(2, dim=-1)
        return mean, spread.clamp(MIN_LOG_STD, MAX_LOG_STD)

    def log_prob_and_entropy(self, outputs: Tensor, decisions: Tensor) -> tuple[Tensor, Tensor]:
        """Of a policy that is not squashed."""
        if self.spec.spaces.choices:
            log_probs = outputs.log_softmax(-1)
            return log_probs.gather(-1, decisions.long()[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)
        mean, log_std = self.gaussian(outputs)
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


class Policy:
    """Public: `episode`, `tasks`, `version` and `digest`."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.spec = snapshot.spec
        self.model = Model(self.spec)
        self._spec_json = snapshot.spec_json
        self._bounds = [(np.array(task.low), np.array(task.high)) for task in self.spec.spaces.tasks]
        self.load(snapshot)

    @property
    def tasks(self) -> tuple[str, ...]:
        return self.spec.task_names

    @property
    def digest(self) -> str:
        """Of the weights that are loaded now, not of those that were sent."""
        return digest_of(self._spec_json, self.model.tensors())

    def load(self, snapshot: Snapshot) -> None:
        """Move to another version from the same run."""
        self.model.load(snapshot.tensors)
        self.version = snapshot.version

    def episode(self, task: str) -> Callable[[Any], Any]:
        """Return `act(observation)` for one episode: call it at every step, with the raw observation."""
        index, observe, repeat = self.task_index(task), self.spec.features(), self.spec.acting.action_repeat
        steps, held = 0, None

        def act(observation: Any) -> Any:
            nonlocal steps, held
            if steps % repeat == 0:
                # Always a batch of one: other shapes round differently.
                held = self.decide(observe(observation)[None], [index])[0]
            steps += 1
            return self.to_env(index, held)

        return act

    def task_index(self, task: str) -> int:
        if task not in self.tasks:
            known = ", ".join(self.tasks)
            raise InputError(f"this policy has no task '{task}'.{suggest(task, self.tasks)} It has: {known}.")
        return self.tasks.index(task)

    def decide(self, features: Floats, tasks: list[int], rng: np.random.Generator | None = None) -> Any:
        """Decisions for a batch: sampled with `rng`, and deterministic without."""
        with torch.inference_mode(), plain_torch():
            outputs = self.model(torch.from_numpy(features), torch.tensor(tasks))
            if self.spec.spaces.choices:
                logits = outputs.numpy() + (rng.gumbel(size=outputs.shape) if rng else 0)
                return np.where(np.isfinite(logits).all(1), logits.argmax(1), np.nan)
            if rng is None:
                raw = outputs[:, : self.spec.action_size]
            else:
                mean, log_std = self.model.gaussian(outputs)
                raw = mean + log_std.exp() * torch.from_numpy(rng.standard_normal(mean.shape, dtype=np.float32))
            return (raw.tanh() if self.spec.squashed else raw).numpy()

    def to_env(self, task: int, decision: Any) -> Any:
        """A decision as the task's own action."""
        low, high = self._bounds[task]
        if self.spec.spaces.choices:
            return int(low[0] + decision) if np.isfinite(decision) else np.nan
        action = np.minimum(np.maximum((high + low) / 2 + (high - low) / 2 * decision, low), high)
        return action.astype(self.spec.spaces.tasks[task].dtype).reshape(self.spec.spaces.action_shape)
