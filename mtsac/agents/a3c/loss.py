"""A3C's loss on one segment of an episode, and the gradient that a worker sends to the learner."""

import numpy as np
import torch
from torch import Tensor, nn

from mtsac.acting.heads import Categorical, Gaussian, Mixed, head_of
from mtsac.acting.model import Model
from mtsac.records.experience import Trajectory
from mtsac.settings.schema import A3cSettings


def advantages(
    rewards: np.ndarray, values: np.ndarray, terminated: bool, discount: float, gae_lambda: float
) -> np.ndarray:
    """Return the generalised advantage estimate (GAE) of each of n steps.

    `values` has n + 1 entries. The last value bootstraps the return, unless the segment ends in a terminal step.
    """
    next_values = np.append(values[1:-1], 0.0 if terminated else values[-1])
    result: np.ndarray = rewards + discount * next_values - values[:-1]
    for step in reversed(range(len(result) - 1)):
        result[step] += discount * gae_lambda * result[step + 1]
    return result


def loss(model: Model, segment: Trajectory, settings: A3cSettings) -> Tensor:
    """Return the mean of the policy-gradient, entropy and value terms, plus the networks' auxiliary losses."""
    task = torch.full((len(segment.features),), segment.task)
    features = torch.from_numpy(segment.features)
    values, value_auxiliary = model.call("value", features, task)
    outputs, actor_auxiliary = model.call("actor", features[:-1], task[:-1])
    values = values[:, 0]

    rewards = settings.reward_scale * segment.rewards
    estimates = advantages(rewards, values.detach().numpy(), segment.terminated, settings.discount, settings.gae_lambda)
    advantage = torch.from_numpy(estimates).float()

    head = head_of(model.spec)
    assert isinstance(head, Gaussian | Categorical | Mixed)
    log_probs, entropies = head.log_prob_and_entropy(outputs, torch.from_numpy(segment.actions))
    action_size = model.spec.spaces.action_sizes[segment.task]  # any further dimensions are padding
    log_prob = log_probs[:, :action_size].sum(1)
    entropy = entropies[:, :action_size].sum(1)

    value_error = advantage + values[:-1].detach() - values[:-1]  # the value's target is held constant
    step_losses: Tensor = (
        -log_prob * advantage - settings.entropy_weight * entropy + settings.value_weight * value_error.square()
    )
    total = step_losses.mean()
    for auxiliary in (actor_auxiliary, value_auxiliary):
        if auxiliary is not None:
            total = total + auxiliary.mean()
    return total


def trained(model: nn.Module) -> list[nn.Parameter]:
    """Return the trainable parameters sorted by name, which is their order in a gradient vector."""
    return [parameter for _, parameter in sorted(model.named_parameters()) if parameter.requires_grad]


def take_gradient(model: nn.Module) -> np.ndarray:
    """Return what `backward` has left in the model as one vector, and clear it."""
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in trained(model)]
    model.zero_grad()
    return torch.cat([gradient.flatten() for gradient in gradients]).numpy()
