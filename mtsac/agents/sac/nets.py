"""The networks, as an objective sees them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mtsac.agents.sac.flat import FlatNetwork, Pass
from mtsac.core import recording
from mtsac.policy.model import gaussian


class Noise:
    """Hands out normal numbers that were drawn before the round, and fresh ones if those run out."""

    def __init__(self, drawn: Tensor) -> None:
        self.used = 0
        self._drawn = drawn

    def like(self, tensor: Tensor) -> Tensor:
        start, self.used = self.used, self.used + tensor.numel()
        if self.used > len(self._drawn):
            return torch.randn_like(tensor)
        return self._drawn[start : self.used].view(tensor.shape)


@dataclass
class Nets:
    """Public: `act`, `policy`, `q`, `critics`, `temperature` and `progress`.

    In a loss, only the network that the loss trains has gradients.
    """

    temperature: Tensor  # [tasks]
    progress: Tensor  # the share of the budget that is spent
    actor: FlatNetwork
    critic: FlatNetwork
    weights: dict[str, Tensor]  # of the "actor", the "critics" and the "targets"
    q_value: Callable[[Tensor], Tensor]
    noise: Noise
    action_mask: Tensor | None  # [tasks, actions], where tasks have unlike numbers of them
    # Where batches have as many rows of each task in turn: the `task` of each, and of all end to end.
    grouped: list[Tensor] = field(default_factory=list)
    grouped_round: Tensor | None = None
    # Of the weights being trained, one for each task, so that one backward pass gives each task's gradient.
    copies: Tensor | None = None  # [tasks, weights], or [critics, tasks, weights]
    auxiliary_losses: list[Tensor] = field(default_factory=list)  # of each call of the network being trained
    draws: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # the features and log-probabilities of each

    def policy(self, features: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log-deviation of the Gaussian before the tanh, each [rows, actions]."""
        weights = self.weights["actor"]
        copies = self._copies_of(weights, task)
        call = self.actor(weights, features, task) if copies is None else self.actor.in_groups(copies, features, task)
        if weights.requires_grad:
            self._note("actor", call)
        return gaussian(call.outputs)

    def act(self, features: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        """A fresh, differentiable sample: actions from -1 to 1, [rows, actions], and their log-probability, [rows]."""
        mean, log_std = self.policy(features, task)
        noise = self.noise.like(mean)
        raw = mean + log_std.exp() * noise
        size = raw.abs()
        log_slope = 2 * (math.log(2) - size - (1 + (-2 * size).exp()).log())  # of tanh, in a form that cannot overflow
        log_prob = self._live(-noise.square() / 2 - log_std - math.log(2 * math.pi) / 2 - log_slope, task).sum(1)
        self.draws.append((features, log_prob))
        return self._live(raw.tanh(), task), log_prob

    def critics(self, features: Tensor, action: Tensor, task: Tensor, target: bool = False) -> Tensor:
        """The outputs of the critics, or of their slow copies: [critics, rows, critic_outputs]."""
        weights = self.weights["targets" if target else "critics"]
        inputs, copies = torch.cat([features, self._live(action, task)], 1), self._copies_of(weights, task)
        critic, tasks = self.critic, len(self.temperature)
        if copies is not None:
            call = critic.each_in_groups(copies, inputs, task)
        elif critic.takes_rows_by_task and (task is self.grouped_round or self._is_grouped(task)):
            call = critic.each_by_task(weights, inputs, tasks, len(self.grouped[0]) // tasks)
        else:
            call = critic.each(weights, inputs, task)
        if weights.requires_grad:
            self._note("critic", call._replace(losses=[loss.sum(0) for loss in call.losses]))
        return call.outputs

    def q(self, features: Tensor, action: Tensor, task: Tensor, target: bool = False) -> Tensor:
        """[critics, rows]"""
        return self.q_value(self.critics(features, action, task, target))

    def _copies_of(self, weights: Tensor, task: Tensor) -> Tensor | None:
        return self.copies if weights.requires_grad and self._is_grouped(task) else None

    def _is_grouped(self, task: Tensor) -> bool:
        """An objective may call a network on rows of its own choice, in any order."""
        return any(task is known for known in self.grouped)

    def _live(self, by_action: Tensor, task: Tensor) -> Tensor:
        return by_action if self.action_mask is None else by_action * self.action_mask[task]

    def _note(self, role: str, call: Pass) -> None:
        self.auxiliary_losses += call.losses
        for key, value in call.logged.items():
            recording.log(f"{role}_{key}", value)
