"""How the tasks' gradients become one. The base class is the rule `mean`."""

import torch
from torch import Tensor

from mtsac.agents.sac.part import Part


class GradientRule(Part):
    """The actor and the critics each have an instance. `weights` is how many numbers that one trains."""

    weights: int

    def weigh(self, losses: Tensor) -> Tensor:
        """A factor on each task's loss: [tasks] to [tasks]. It needs no gradient for each task, and so is cheap."""
        return torch.ones_like(losses)

    def combine(self, gradients: Tensor, losses: Tensor) -> Tensor:
        """[tasks, weights] and [tasks] to [weights]."""
        return gradients.mean(0)


# Kept, so that a patch of the base class counts as an override too.
_PLAIN = {"weigh": GradientRule.weigh, "combine": GradientRule.combine}


def gradient_by(rule: GradientRule, row_losses: Tensor, membership: Tensor, weights: Tensor) -> Tensor:
    """The gradient of `weights`. `membership` is 1 at [task, row] for each row's task.

    A task's loss is the sum of its rows' over the mean number of rows in a task. So the mean over tasks is that
    over rows, and a task that is sampled more counts for more.
    """
    weighs, combines = (getattr(type(rule), name) is not plain for name, plain in _PLAIN.items())
    if not (weighs or combines):
        return torch.autograd.grad(row_losses.mean(), weights)[0]
    tasks, rows = membership.shape
    losses = (membership * row_losses).sum(1) * (tasks / rows)
    if weighs:
        losses = losses * shaped(rule.weigh(losses.detach()), (tasks,), "weigh", "one factor for each task").detach()
    if not combines:
        return torch.autograd.grad(losses.mean(), weights)[0]
    backward = torch.func.vmap(lambda chosen: torch.autograd.grad(losses, weights, chosen)[0])
    combined = rule.combine(backward(torch.eye(tasks)).flatten(1), losses.detach())
    return shaped(combined, (weights.numel(),), "combine", "one number for each weight").detach().view_as(weights)


def shaped(value: object, shape: tuple[int, ...], method: str, meaning: str) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{method} must return {meaning}, a tensor of shape {list(shape)}, not {found}")
    return value.float()
