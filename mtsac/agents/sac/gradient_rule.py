"""How the tasks' gradients become one. The base class is the rule `mean`."""

import functools

import torch
from torch import Tensor

from mtsac.agents.sac.part import Part


class GradientRule(Part):
    """The actor and the critics each have an instance. `weights` is how many numbers that one trains."""

    weights: int
    needs_positive_losses = False  # if so, it serves the critics alone
    hooks = "weigh", "combine", "review"

    def weigh(self, losses: Tensor) -> Tensor:
        """A factor on each task's loss: [tasks] to [tasks]. It needs no gradient for each task, and so is cheap."""
        return torch.ones_like(losses)

    def combine(self, gradients: Tensor, losses: Tensor) -> Tensor:
        """[tasks, weights] and [tasks] to [weights]."""
        return gradients.mean(0)

    def review(self, before: Tensor, after: Tensor) -> None:
        """Each task's loss on one batch, before and after its step. Overriding this costs a forward pass."""


# Kept, so that a patch of the base class counts as an override too.
_PLAIN = {name: getattr(GradientRule, name) for name in ("weigh", "combine", "review")}


def overrides(rule: GradientRule, method: str) -> bool:
    return getattr(type(rule), method) is not _PLAIN[method]


def gradient_by(rule: GradientRule, losses: Tensor, weights: Tensor, copies: Tensor | None) -> Tensor:
    """The gradient of `weights`, from each task's loss, which may have used its own one of their `copies`."""
    if overrides(rule, "weigh"):
        factors = shaped(rule.weigh(losses.detach()), losses.shape, "weigh", "one factor for each task")
        losses = losses * factors.detach()
    if not overrides(rule, "combine"):
        return torch.autograd.grad(losses.mean(), weights)[0]
    combined = rule.combine(_task_gradients(losses, weights, copies).flatten(1), losses.detach())
    return shaped(combined, (weights.numel(),), "combine", "one number for each weight").detach().view_as(weights)


def _task_gradients(losses: Tensor, weights: Tensor, copies: Tensor | None) -> Tensor:
    gradients = []
    if copies is not None:
        of_copies, direct = torch.autograd.grad(losses.sum(), (copies, weights), retain_graph=True, allow_unused=True)
        gradients += [] if of_copies is None else [of_copies.movedim(-2, 0)]
    if copies is None or direct is not None:  # this way, every task's pass runs over all rows
        backward = torch.func.vmap(lambda chosen: torch.autograd.grad(losses, weights, chosen)[0])
        gradients.append(backward(torch.eye(len(losses))))
    return functools.reduce(torch.add, gradients)


def shaped(value: object, shape: tuple[int, ...], method: str, meaning: str) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{method} must return {meaning}, a tensor of shape {list(shape)}, not {found}")
    return value.float()
