"""Optimisers, as pure functions of one vector of weights, or of one for each member of an ensemble."""

from collections.abc import Callable

import torch
from torch import Tensor

from mtsac.engine.part import Part, State


class Optimizer(Part):
    """Each network has an instance. `named(params)` splits a vector into the network's own tensors."""

    named: Callable[[Tensor], State]
    hooks = "init", "step"

    def init(self, params: Tensor) -> State:
        return {}

    def step(self, params: Tensor, grads: Tensor, state: State, rate: Tensor) -> tuple[Tensor, State]:
        """Return new weights and new state, and change nothing in place."""
        return params - rate * grads, state


class Adam(Optimizer):
    def __init__(self, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas) or not eps > 0:
            raise ValueError(f"betas must be two numbers from 0 to below 1, and eps above 0, not {betas} and {eps}")
        self.betas, self.eps = betas, eps

    def init(self, params: Tensor) -> State:
        return {"mean": torch.zeros_like(params), "square": torch.zeros_like(params), "decay": params.new_ones(2)}

    def step(self, params: Tensor, grads: Tensor, state: State, rate: Tensor) -> tuple[Tensor, State]:
        first, second = self.betas
        # A running product, because the compiler would work a power out again for every weight.
        decay = _flushed(torch.stack([state["decay"][0] * first, state["decay"][1] * second]))
        mean = _flushed(first * state["mean"] + (1 - first) * grads)
        square = _flushed(second * state["square"] + (1 - second) * grads.square())
        step = rate / (1 - decay[0]) * mean / ((square / (1 - decay[1])).sqrt() + self.eps)
        return params - step, {"mean": mean, "square": square, "decay": decay}


class AdamW(Adam):
    def __init__(
        self, weight_decay: float = 0.01, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(betas, eps)
        if not weight_decay >= 0:
            raise ValueError(f"weight_decay must be 0 or more, not {weight_decay}")
        self.weight_decay = weight_decay

    def step(self, params: Tensor, grads: Tensor, state: State, rate: Tensor) -> tuple[Tensor, State]:
        return super().step(_flushed(params * (1 - rate * self.weight_decay)), grads, state, rate)


def _flushed(x: Tensor) -> Tensor:
    """Subnormal numbers, which the moments of unused weights decay into, slow a CPU many times over."""
    return torch.where(x.abs() < 1e-30, 0.0, x)
