"""Gradient rules, which turn the tasks' gradients into the one gradient that the optimiser follows."""

import functools

import torch
from torch import Tensor

from mtsac.engine.plug_in import PlugIn, checked_shape, optional, overrides


class GradientRule(PlugIn):
    """The base class of a gradient rule, which by itself is the rule `mean`.

    The actor and the critics each have their own instance.
    """

    weights: int  # how many weights the network has
    needs_positive_losses = False  # if true, the rule applies only to the critics
    hooks = "weigh", "combine", "review"

    @optional
    def weigh(self, losses: Tensor) -> Tensor:
        """Return a factor for each task's loss, [tasks]. This is cheap, since it needs no per-task gradients."""
        return torch.ones_like(losses)

    @optional
    def combine(self, gradients: Tensor, losses: Tensor) -> Tensor:
        """Turn the tasks' gradients, [tasks, weights], and their losses, [tasks], into one gradient, [weights]."""
        return gradients.mean(0)

    @optional
    def review(self, before: Tensor, after: Tensor) -> None:
        """Look at each task's loss on one batch, before and after the step. Overriding this costs a forward pass."""


def gradients_by(
    rule: GradientRule, losses: Tensor, weights: Tensor, task_copies: Tensor | None, companions: list[Tensor]
) -> list[Tensor]:
    """Return the gradient of `weights` under the rule, followed by the mean gradient of each of the `companions`.

    `losses` has each task's loss. The forward pass may have used `task_copies` in place of `weights`.
    `companions` are the weights of the networks that the same loss trains, such as an image encoder.
    """
    if overrides(rule, "weigh"):
        factors = checked_shape(rule.weigh(losses.detach()), losses.shape, "weigh", "one factor for each task")
        losses = losses * factors.detach()
    if not overrides(rule, "combine"):
        return list(torch.autograd.grad(losses.mean(), [weights, *companions], materialize_grads=bool(companions)))
    companion_gradients: tuple[Tensor, ...] = ()
    if companions:
        companion_gradients = torch.autograd.grad(losses.mean(), companions, retain_graph=True, materialize_grads=True)
    combined = rule.combine(_task_gradients(losses, weights, task_copies).flatten(1), losses.detach())
    combined = checked_shape(combined, (weights.numel(),), "combine", "one number for each weight")
    return [combined.detach().view_as(weights), *companion_gradients]


def _task_gradients(losses: Tensor, weights: Tensor, task_copies: Tensor | None) -> Tensor:
    """Return each task's gradient, [tasks, *weights.shape]. A loss may depend on the weights, their copies or both."""
    terms = []
    uses_weights = True
    if task_copies is not None:  # the fast way: one backward pass, in which each task's rows reach only its copy
        of_copies, of_weights = torch.autograd.grad(
            losses.sum(), (task_copies, weights), retain_graph=True, allow_unused=True
        )
        if of_copies is not None:
            terms.append(of_copies.movedim(-2, 0))
        uses_weights = of_weights is not None
    if uses_weights:  # the slow way: a backward pass over all the rows for each task
        backward = torch.func.vmap(lambda one_hot: torch.autograd.grad(losses, weights, one_hot)[0])
        terms.append(backward(torch.eye(len(losses))))
    return functools.reduce(torch.add, terms)


class PCGrad(GradientRule):
    """PCGrad (Yu et al., 2020): projects each gradient off the gradients that it conflicts with, in a random order."""

    def combine(self, gradients: Tensor, losses: Tensor) -> Tensor:
        # A projected gradient is a linear mix of the original gradients, so their inner products are enough.
        gram = gradients @ gradients.T
        mixes = torch.eye(self.tasks)  # row i has the coefficients of task i's projected gradient
        squared_norms = gram.diagonal().clamp(min=1e-30)
        self.log("conflicts", (gram < 0).sum() / max(self.tasks * (self.tasks - 1), 1))
        task = torch.arange(self.tasks)
        shuffled_others = (task[:, None] + 1 + torch.rand(self.tasks, self.tasks - 1).argsort(1)) % self.tasks
        for other in shuffled_others.unbind(1):
            conflict = (mixes * gram[other]).sum(1).clamp(max=0) / squared_norms[other]
            mixes = mixes - conflict[:, None] * (other[:, None] == task)
        return (mixes.mean(0)[:, None] * gradients).sum(0)


# These follow the code of CAGrad's authors.
_SEARCH_STEPS = 20
_SEARCH_MOMENTUM = 0.5
_MANY_TASKS = 50  # with this many tasks, the authors use another step size and another `c`


class CAGrad(GradientRule):
    """CAGrad (Liu et al., 2021): among the directions near the mean gradient, takes the best for the worst-off task.

    "Near" is within `c` times the norm of the mean gradient.
    """

    def __init__(self, c: float | None = None) -> None:
        self.rate, default_c = (50.0, 0.5) if self.tasks >= _MANY_TASKS else (25.0, 0.9)
        self.c = default_c if c is None else c
        if not self.c >= 0:
            raise ValueError(f"c, the radius as a share of the mean gradient's norm, must be 0 or more, not {c}")

    def combine(self, gradients: Tensor, losses: Tensor) -> Tensor:
        gram = gradients @ gradients.T
        gram = gram / gram.diagonal().sqrt().mean().square().clamp(min=1e-30)  # one step size then suits any scale
        radius = self.c * gram.mean().clamp(min=0).sqrt()
        mix = self._worst_mix(gram, radius)
        shares = 1 / self.tasks + radius * mix / _norm_of_mix(mix, (gram * mix).sum(1))
        return (shares[:, None] * gradients).sum(0) / (1 + self.c**2)

    def _worst_mix(self, gram: Tensor, radius: Tensor) -> Tensor:
        """Find the convex mix g of the gradients that minimises g · mean + radius |g|, by descent on its logits."""
        logits = velocity = best_mix = torch.zeros(self.tasks)
        along_mean = gram.mean(1)
        best_value = torch.tensor(torch.inf)
        for _ in range(_SEARCH_STEPS + 1):
            mix = logits.softmax(0)
            along_mix = (gram * mix).sum(1)
            slope = along_mean + radius * along_mix / _norm_of_mix(mix, along_mix)
            value = (mix * slope).sum()
            best_mix = torch.where(value < best_value, mix, best_mix)
            best_value = torch.minimum(value, best_value)
            velocity = _SEARCH_MOMENTUM * velocity + mix * (slope - value)
            logits = logits - self.rate * velocity
        return best_mix


def _norm_of_mix(mix: Tensor, along_mix: Tensor) -> Tensor:
    """Return the norm of a mix of gradients. `along_mix` has each gradient's inner product with that mix."""
    return (mix * along_mix).sum().clamp(min=1e-8).sqrt()


_LOSS_FLOOR = 1e-8


class FAMO(GradientRule):
    """FAMO (Liu et al., 2023): weighs the tasks so that all their losses fall at the same relative rate."""

    needs_positive_losses = True

    def __init__(self, learning_rate: float = 0.025, decay: float = 0.01) -> None:
        self.learning_rate = learning_rate
        self.decay = decay
        self.logits = torch.zeros(self.tasks)  # of the tasks' weights
        # Adam's state, for the logits.
        self.mean = torch.zeros(self.tasks)
        self.square = torch.zeros(self.tasks)
        self.steps = torch.zeros(())

    def weigh(self, losses: Tensor) -> Tensor:
        """Return the factors that give the gradient of the weighted log losses, scaled to a mean of 1."""
        factors = torch.where(losses > 0, self.logits.softmax(0) / (losses + _LOSS_FLOOR), 0.0)
        return factors / factors.mean().clamp(min=1e-30)

    def review(self, before: Tensor, after: Tensor) -> None:
        """Take one Adam step on the logits, which moves weight away from the tasks whose losses fell most."""
        gain = ((before.clamp(min=0) + _LOSS_FLOOR) / (after.clamp(min=0) + _LOSS_FLOOR)).log()
        weights = self.logits.softmax(0)
        gradient = weights * (gain - (weights * gain).sum()) + self.decay * self.logits
        self.steps = self.steps + 1
        self.mean = self.mean.lerp(gradient, 0.1)
        self.square = self.square.lerp(gradient.square(), 0.001)
        mean = self.mean / (1 - 0.9**self.steps)
        square = self.square / (1 - 0.999**self.steps)
        self.logits = self.logits - self.learning_rate * mean / (square.sqrt() + 1e-8)
        self.log("largest_task_weight", weights.max())
