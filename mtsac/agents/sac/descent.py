"""From one of the objective's two losses to the gradient that its network steps along."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mtsac.agents.sac.flat import FlatNetwork
from mtsac.agents.sac.gradient_rule import GradientRule, gradient_by, overrides, shaped
from mtsac.agents.sac.nets import Nets
from mtsac.agents.sac.objective import Objective
from mtsac.agents.sac.part import load_state, state_of
from mtsac.agents.sac.sampling import Batch, membership_of
from mtsac.agents.sac.sharing import Sharing
from mtsac.core import recording


class Step(NamedTuple):
    gradient: Tensor
    losses: Tensor  # [rows]
    admitted: Tensor | None  # [tasks]: which took part, if the network decides that
    nets: Nets  # as the loss left them


@dataclass
class Descent:
    role: Literal["actor", "critic"]
    objective: Objective
    network: FlatNetwork
    rule: GradientRule
    sharing: Sharing

    def step(
        self,
        nets: Nets,
        batch: Batch,
        row_weights: Tensor | float,
        admitted: Tensor | None,
        other_losses: Tensor | float = 0.0,
    ) -> Step:
        """A task that is not `admitted` stays out, for the rest of the round."""
        trained, tasks = "actor" if self.role == "actor" else "critics", self.objective.tasks
        weights, copies = nets.weights[trained].detach(), None
        if overrides(self.rule, "combine") and self.network.vectorisable:
            copies = weights[..., None, :].expand(*weights.shape[:-1], tasks, -1).requires_grad_()
        nets = replace(nets, weights=nets.weights | {trained: weights.detach().requires_grad_()}, copies=copies)
        with torch.enable_grad():
            rows, membership = self._row_losses(nets, batch), membership_of(batch, tasks)
            if not rows.requires_grad:
                raise TypeError(f"{self.role}_loss must depend on the {trained}, through `nets`")
            losses = _task_losses(rows, self._weighted(membership, row_weights))
            if self.role == "critic":
                judged = (membership * (rows.detach() + other_losses)).sum(1) / membership.sum(1).clamp(min=1)
                admitted = self.sharing.admit(judged, admitted)
            with recording.recording() as logged:
                taken = losses if admitted is None else losses * admitted
                gradient = gradient_by(self.rule, taken, nets.weights[trained], copies)
        self._pass_on(logged)
        return Step(gradient, rows.detach(), admitted, nets)

    def review(self, nets: Nets, batch: Batch, row_weights: Tensor | float, step: Step) -> None:
        """Show the rule what the step did, if it asks. `nets` are those after it."""
        if not overrides(self.rule, "review"):
            return
        membership = self._weighted(membership_of(batch, self.objective.tasks), row_weights)
        after = self.peek(replace(nets), batch)
        with recording.recording() as logged:
            self.rule.review(_task_losses(step.losses, membership), _task_losses(after, membership))
        self._pass_on(logged)

    def peek(self, nets: Nets, batch: Batch) -> Tensor:
        """The rows' losses, with no trace left in the objective's state or in the log."""
        state = state_of(self.objective)
        load_state(self.objective, state)
        with recording.recording():
            losses = self._row_losses(nets, batch)
        load_state(self.objective, state)
        return losses

    def _weighted(self, membership: Tensor, row_weights: Tensor | float) -> Tensor:
        """A rule is given each task's plain mean, since it decides what a task counts for."""
        if not any(overrides(self.rule, method) for method in self.rule.hooks):
            return membership * row_weights
        live = membership * (torch.as_tensor(row_weights) > 0)
        return live * (live.shape[1] / len(live)) / live.sum(1, keepdim=True).clamp(min=1)

    def _row_losses(self, nets: Nets, batch: Batch) -> Tensor:
        nets.auxiliary_losses, nets.draws, method = [], [], f"{self.role}_loss"
        losses = shaped(
            getattr(self.objective, method)(nets, batch), batch.task.shape, method, "one value for each row"
        )
        if own := nets.auxiliary_losses:
            auxiliary = sum(one if one.shape == losses.shape else one.mean() for one in own) / len(own)
            recording.log(f"{self.role}_auxiliary_loss", auxiliary)
            losses = losses + auxiliary
        if self.objective.settings.temperature_weights:
            losses = losses * loss_weights(nets.temperature)[batch.task]
        return losses

    def _pass_on(self, logged: dict[str, Tensor | float]) -> None:
        for key, value in logged.items():
            recording.log(f"{self.role}_{key}", value)
        for part in (self.objective, self.rule):
            load_state(part, state_of(part))  # cut loose from this loss's graph


def loss_weights(temperature: Tensor) -> Tensor:
    """Soft Modularization's, as in its authors' code: N · softmax(-log temperature)."""
    return len(temperature) * (-temperature.log()).softmax(0)


def _task_losses(row_losses: Tensor, membership: Tensor) -> Tensor:
    """`membership` is each row's weight, at [its task, row].

    A task's loss is the sum of its rows' over the mean number of rows in a task. So the mean over tasks is that
    over rows, and a task that is sampled more counts for more.
    """
    tasks, rows = membership.shape
    return (membership * row_losses).sum(1) * (tasks / rows)
