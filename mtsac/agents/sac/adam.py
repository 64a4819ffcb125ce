"""Adam as a pure function of one tensor, which stacks the weights with their two moments."""

import torch
from torch import Tensor

BETA_1, BETA_2 = 0.9, 0.999


def with_moments(weights: Tensor) -> Tensor:
    return torch.stack([weights, torch.zeros_like(weights), torch.zeros_like(weights)])


def weights_of(trained: Tensor) -> Tensor:
    return trained[0]


def with_weights(trained: Tensor, weights: Tensor) -> Tensor:
    return trained.select_scatter(weights, 0, 0)


def mean_gradient_of(trained: Tensor) -> Tensor:
    return trained[1]


def decayed(decay: Tensor) -> Tensor:
    """The two betas to the power of the steps taken, one step on."""
    # A running product, because the compiler would work a power out again for every weight.
    return _flushed(torch.stack([decay[0] * BETA_1, decay[1] * BETA_2]))


def adam(trained: Tensor, gradient: Tensor, decay: Tensor, learning_rate: Tensor | float) -> Tensor:
    weights, mean, square = trained.unbind()
    mean = _flushed(BETA_1 * mean + (1 - BETA_1) * gradient)
    square = _flushed(BETA_2 * square + (1 - BETA_2) * gradient.square())
    step = learning_rate / (1 - decay[0]) * mean / ((square / (1 - decay[1])).sqrt() + 1e-8)
    return torch.stack([weights - step, mean, square])


def clipped(gradient: Tensor, limit: float | None) -> Tensor:
    """Each network's gradient, along the last dimension, to a norm of at most `limit`."""
    if limit is None:
        return gradient
    return gradient * (limit / (gradient.square().sum(-1, keepdim=True).sqrt() + 1e-6)).clamp(max=1.0)


def _flushed(x: Tensor) -> Tensor:
    """Subnormal numbers, which the moments of unused weights decay into, slow a CPU many times over."""
    return torch.where(x.abs() < 1e-30, 0.0, x)
