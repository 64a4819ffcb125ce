"""The actor-critic loss of one segment, and its gradient. Workers compute these."""

import numpy as np
import torch
from torch import Tensor, nn

from mtsac.acting.heads import Categorical, Gaussian, head_of
from mtsac.acting.model import Model
from mtsac.records.experience import Trajectory
from mtsac.settings.schema import A3cSettings


def advantages(
    rewards: np.ndarray, values: np.ndarray, terminated: bool, discount: float, gae_lambda: float
) -> np.ndarray:
    """GAE. The last of the n + 1 values bootstraps a cut or a truncation, and not a terminal step."""
    following = np.append(values[1:-1], 0.0 if terminated else values[-1])
    result: np.ndarray = rewards + discount * following - values[:-1]
    for step in reversed(range(len(result) - 1)):
        result[step] += discount * gae_lambda * result[step + 1]
    return result


def loss(model: Model, segment: Trajectory, settings: A3cSettings) -> Tensor:
    task = torch.full((len(segment.features),), segment.task)
    features = torch.from_numpy(segment.features)
    values, value_auxiliary = model.call("value", features, task)
    outputs, actor_auxiliary = model.call("actor", features[:-1], task[:-1])
    values = values[:, 0]
    rewards = settings.reward_scale * segment.rewards
    estimates = advantages(rewards, values.detach().numpy(), segment.terminated, settings.discount, settings.gae_lambda)
    advantage = torch.from_numpy(estimates).float()
    head, live = head_of(model.spec), model.spec.spaces.action_sizes[segment.task]
    assert isinstance(head, Gaussian | Categorical)
    by_number = head.log_prob_and_entropy(outputs, torch.from_numpy(segment.actions))
    log_prob, entropy = (values[:, :live].sum(1) for values in by_number)
    value_error = advantage + values[:-1].detach() - values[:-1]
    terms: Tensor = (
        -log_prob * advantage - settings.entropy_weight * entropy + settings.value_weight * value_error.square()
    )
    return sum((own.mean() for own in (actor_auxiliary, value_auxiliary) if own is not None), terms.mean())


def trained(model: nn.Module) -> list[nn.Parameter]:
    """In name order, which is the order of a pushed gradient."""
    return [parameter for _, parameter in sorted(model.named_parameters()) if parameter.requires_grad]


def take_gradient(model: nn.Module) -> np.ndarray:
    """Return what `backward` has left in the model as one vector, and clear it."""
    parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in trained(model)]
    model.zero_grad()
    return torch.cat([part.flatten() for part in parts]).numpy()
