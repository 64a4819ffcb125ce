"""How the tasks' gradients become one. The base class is the rule `mean`."""

import functools

import torch
from torch import Tensor

from mtsac.engine.part import Part, optional, overrides, shaped


class GradientRule(Part):
    """The actor and the critics each have an instance. `weights` is how many numbers that one trains."""

    weights: int
    needs_positive_losses = False  # if so, it serves the critics alone
    hooks = "weigh", "combine", "review"

    @optional
    def weigh(self, losses: Tensor) -> Tensor:
        """A factor on each task's loss: [tasks] to [tasks]. It needs no gradient for each task, and so is cheap."""
        return torch.ones_like(losses)

    @optional
    def combine(self, gradients: Tensor, losses: Tensor) -> Tensor:
        """[tasks, weights] and [tasks] to [weights]."""
        return gradients.mean(0)

    @optional
    def review(self, before: Tensor, after: Tensor) -> None:
        """Each task's loss on one batch, before and after its step. Overriding this costs a forward pass."""


def gradients_by(
    rule: GradientRule, losses: Tensor, weights: Tensor, copies: Tensor | None, others: list[Tensor]
) -> list[Tensor]:
    """The gradient of `weights`, from each task's loss, which may have used its own one of their `copies`.

    After it come those of the `others`, for which the tasks' are averaged.
    """
    if overrides(rule, "weigh"):
        factors = shaped(rule.weigh(losses.detach()), losses.shape, "weigh", "one factor for each task")
        losses = losses * factors.detach()
    if not overrides(rule, "combine"):
        return list(torch.autograd.grad(losses.mean(), [weights, *others], materialize_grads=bool(others)))
    averaged = torch.autograd.grad(losses.mean(), others, retain_graph=True, materialize_grads=True) if others else ()
    combined = rule.combine(_task_gradients(losses, weights, copies).flatten(1), losses.detach())
    combined = shaped(combined, (weights.numel(),), "combine", "one number for each weight")
    return [combined.detach().view_as(weights), *averaged]


def _task_gradients(losses: Tensor, weights: Tensor, copies: Tensor | None) -> Tensor:
    gradients = []
    if copies is not None:
        of_copies, direct = torch.autograd.grad(losses.sum(), (copies, weights), retain_graph=True, allow_unused=True)
        gradients += [] if of_copies is None else [of_copies.movedim(-2, 0)]
    if copies is None or direct is not None:  # this way, every task's pass runs over all rows
        backward = torch.func.vmap(lambda chosen: torch.autograd.grad(losses, weights, chosen)[0])
        gradients.append(backward(torch.eye(len(losses))))
    return functools.reduce(torch.add, gradients)


class PCGrad(GradientRule):
    """PCGrad (Yu et al., 2020): each gradient loses its components against the others', in a random order."""

    def combine(self, gradients: Tensor, losses: Tensor) -> Tensor:
        # A projected gradient stays a mix of the unchanged ones, so their inner products are all that it takes.
        gram, mixes = gradients @ gradients.T, torch.eye(self.tasks)
        squares = gram.diagonal().clamp(min=1e-30)
        self.log("conflicts", (gram < 0).sum() / max(self.tasks * (self.tasks - 1), 1))
        own = torch.arange(self.tasks)
        order = (own[:, None] + 1 + torch.rand(self.tasks, self.tasks - 1).argsort(1)) % self.tasks
        for other in order.unbind(1):
            conflict = (mixes * gram[other]).sum(1).clamp(max=0) / squares[other]
            mixes = mixes - conflict[:, None] * (other[:, None] == own)
        return (mixes.mean(0)[:, None] * gradients).sum(0)


_STEPS, _MOMENTUM = 20, 0.5  # of the search, as in its authors' code
_MANY_TASKS = 50  # from which on they have another rate and radius


class CAGrad(GradientRule):
    """CAGrad (Liu et al., 2021): of the directions near the mean gradient, the best for the worst-off task."""

    def __init__(self, c: float | None = None) -> None:
        self.rate, usual = (50.0, 0.5) if self.tasks >= _MANY_TASKS else (25.0, 0.9)
        c = usual if c is None else c
        if not c >= 0:
            raise ValueError(f"c, the radius as a share of the mean gradient's norm, must be 0 or more, not {c}")
        self.c = c

    def combine(self, gradients: Tensor, losses: Tensor) -> Tensor:
        gram = gradients @ gradients.T
        gram = gram / gram.diagonal().sqrt().mean().square().clamp(min=1e-30)  # so that one step size suits all
        radius = self.c * gram.mean().clamp(min=0).sqrt()
        mix = self._worst_mix(gram, radius)
        shares = 1 / self.tasks + radius * mix / _norm(mix, (gram * mix).sum(1))
        return (shares[:, None] * gradients).sum(0) / (1 + self.c**2)

    def _worst_mix(self, gram: Tensor, radius: Tensor) -> Tensor:
        """The convex mix g of the gradients with the least g · mean + radius |g|, by steps on its logits."""
        logits = velocity = best = torch.zeros(self.tasks)
        along_mean, least = gram.mean(1), torch.tensor(torch.inf)
        for _ in range(_STEPS + 1):
            mix = logits.softmax(0)
            products = (gram * mix).sum(1)
            slope = along_mean + radius * products / _norm(mix, products)
            value = (mix * slope).sum()
            best, least = torch.where(value < least, mix, best), torch.minimum(value, least)
            velocity = _MOMENTUM * velocity + mix * (slope - value)
            logits = logits - self.rate * velocity
        return best


def _norm(mix: Tensor, products: Tensor) -> Tensor:
    return (mix * products).sum().clamp(min=1e-8).sqrt()


_LEAST = 1e-8


class FAMO(GradientRule):
    """FAMO (Liu et al., 2023): weighs the tasks so that their losses fall at one rate."""

    needs_positive_losses = True

    def __init__(self, learning_rate: float = 0.025, decay: float = 0.01) -> None:
        self.learning_rate, self.decay = learning_rate, decay
        self.logits, self.mean, self.square = (torch.zeros(self.tasks) for _ in range(3))
        self.steps = torch.zeros(())

    def weigh(self, losses: Tensor) -> Tensor:
        """These give the gradient of the weighted log losses, scaled so that the factors' mean is 1."""
        factors = torch.where(losses > 0, self.logits.softmax(0) / (losses + _LEAST), 0.0)
        return factors / factors.mean().clamp(min=1e-30)

    def review(self, before: Tensor, after: Tensor) -> None:
        """One step of Adam, which takes weight from the tasks that gained most."""
        gain, weights = ((before.clamp(min=0) + _LEAST) / (after.clamp(min=0) + _LEAST)).log(), self.logits.softmax(0)
        gradient = weights * (gain - (weights * gain).sum()) + self.decay * self.logits
        self.steps = self.steps + 1
        self.mean, self.square = self.mean.lerp(gradient, 0.1), self.square.lerp(gradient.square(), 0.001)
        mean, square = self.mean / (1 - 0.9**self.steps), self.square / (1 - 0.999**self.steps)
        self.logits = self.logits - self.learning_rate * mean / (square.sqrt() + 1e-8)
        self.log("largest_task_weight", weights.max())
