"""Optimisers, written as pure functions so that they can be compiled with the rest of the update."""

from collections.abc import Callable

import torch
from torch import Tensor

from mtsac.engine.plug_in import PlugIn, State


class Optimizer(PlugIn):
    """The base class of an optimiser, which by itself is plain gradient descent. Each network has its own instance.

    `params` is one vector of all the network's weights, or [members, weights] for an ensemble.
    `self.named(params)` splits it into the network's tensors, by name.
    """

    named: Callable[[Tensor], State]
    hooks = "init", "step"

    def init(self, params: Tensor) -> State:
        """Return the optimiser's initial state."""
        return {}

    def step(self, params: Tensor, grads: Tensor, state: State, rate: Tensor) -> tuple[Tensor, State]:
        """Return the new weights and the new state, and change nothing in place. `rate` is the learning rate."""
        return params - rate * grads, state


class Adam(Optimizer):
    """The optimiser `adam` (Kingma and Ba, 2015)."""

    def __init__(self, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas) or not eps > 0:
            raise ValueError(f"betas must be two numbers from 0 to below 1, and eps above 0, not {betas} and {eps}")
        self.betas = betas
        self.eps = eps

    def init(self, params: Tensor) -> State:
        return {"mean": torch.zeros_like(params), "square": torch.zeros_like(params), "decay": params.new_ones(2)}

    def step(self, params: Tensor, grads: Tensor, state: State, rate: Tensor) -> tuple[Tensor, State]:
        beta1, beta2 = self.betas
        # `decay` is (β₁ᵗ, β₂ᵗ), kept as a running product. The compiler would compute a power again for every weight.
        decay = _flush_to_zero(torch.stack([state["decay"][0] * beta1, state["decay"][1] * beta2]))
        mean = _flush_to_zero(beta1 * state["mean"] + (1 - beta1) * grads)
        square = _flush_to_zero(beta2 * state["square"] + (1 - beta2) * grads.square())
        step = rate / (1 - decay[0]) * mean / ((square / (1 - decay[1])).sqrt() + self.eps)
        return params - step, {"mean": mean, "square": square, "decay": decay}


class AdamW(Adam):
    """The optimiser `adamw`: Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    def __init__(
        self, weight_decay: float = 0.01, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(betas, eps)
        if not weight_decay >= 0:
            raise ValueError(f"weight_decay must be 0 or more, not {weight_decay}")
        self.weight_decay = weight_decay

    def step(self, params: Tensor, grads: Tensor, state: State, rate: Tensor) -> tuple[Tensor, State]:
        return super().step(_flush_to_zero(params * (1 - rate * self.weight_decay)), grads, state, rate)


def _flush_to_zero(x: Tensor) -> Tensor:
    """Set tiny numbers to zero. Unused weights' moments decay into subnormal numbers, on which a CPU is very slow."""
    return torch.where(x.abs() < 1e-30, 0.0, x)
