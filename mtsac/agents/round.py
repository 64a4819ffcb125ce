"""The networks, as an agent's round sees them: it can also step them along a loss, and move their slow copies."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from mtsac.agents import sharing
from mtsac.agents.gradient_rules import GradientRule, gradients_by
from mtsac.agents.nets import Nets, singular
from mtsac.engine.part import copied, holding, load_state, overrides, shaped, state_of
from mtsac.extensions import logged_values
from mtsac.replay.batches import Batch

Loss = Callable[[Nets, Batch], Tensor]

# With no new steps to correct them, critics lead the actor astray. So it is also held to what it did at its turn's end.
RETENTION = 10.0


@dataclass
class Round(Nets):
    admitted: Tensor | None = None  # [tasks]: which take part, if the network decides that
    judged: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)  # the critics' tasks, rows and losses
    checked: list[tuple[str, Tensor]] = field(default_factory=list)  # numbers that must be finite, by what gave them

    def with_target(self, target: Loss, rows: Batch) -> Batch:
        """The rows, with what `target` gives for them. One pass serves all of a round's batches."""
        values = target(self._view(rows), rows)
        values = shaped(values, (len(rows.task), *getattr(values, "shape", ())[1:]), "target", "one value for each row")
        self.checked.append((_name_of(target), values.detach().sum()))
        return rows._replace(target=values.detach())

    def step(self, name: str, loss: Loss, batch: Batch) -> Tensor:
        """One step of that network's optimiser. Return the rows' losses from before it."""
        assembly, key, network = self.assembly, f"{name}.weights", self.assembly.networks[name]
        rule, weights, copies = network.rule, self.state[key].detach().requires_grad_(), None
        in_groups = network.flat.vectorisable and len(batch.task) == assembly.group * assembly.tasks
        if overrides(rule, "combine") and in_groups:
            copies = weights.detach()[..., None, :].expand(*weights.shape[:-1], assembly.tasks, -1).requires_grad_()
        nets, members = self._view(batch, name, copies), membership(batch.task, assembly.tasks)
        nets.state[key], weighted = weights, _weighted(members, batch.weight, rule)
        along = [other for other in assembly.networks if other != name and nets.trains(other)]
        others = [nets.state[f"{other}.weights"].detach().requires_grad_() for other in along]
        nets.state |= {f"{other}.weights": vector for other, vector in zip(along, others, strict=True)}
        if name == "critics" and sharing.admits(assembly):
            self.admitted = sharing.admit(self, members, batch, loss)
        with torch.enable_grad():
            if not (rows := self._row_losses(nets, loss, batch)).requires_grad:
                raise TypeError(f"{loss.__name__} must depend on the {name}, through `nets`")
            losses = _task_losses(rows, weighted)
            with logged_values.recording() as logged:
                taken = losses if self.admitted is None or network.plan.plain else losses * self.admitted
                gradient, *gradients = gradients_by(rule, taken, weights, copies, others)
        load_state(assembly.parts, state_of(assembly.parts))  # these are cut loose from this loss's graph
        self.draws[:] = [(features, outputs.detach(), log_prob) for features, outputs, log_prob in self.draws]
        self.codes[:] = [(encoder, features, codes.detach()) for encoder, features, codes in self.codes]
        for one, slope in zip([name, *along], [gradient, *gradients], strict=True):
            self._descend(one, nets.state[f"{one}.weights"].detach(), slope)
        if overrides(rule, "review"):
            after = _task_losses(self.peek(loss, batch), weighted)
            with logged_values.recording() as reviewed:
                rule.review(losses.detach(), after)
            logged |= reviewed
        for topic, value in logged.items():
            logged_values.log(f"{singular(name)}_{topic}", value)
        self._note(name, loss, batch, rows.detach(), gradient, nets)
        return rows.detach()

    def follow(self, name: str) -> None:
        """Move a slow copy by `sac.tau` for each of the round's critic updates."""
        weights, kept = self.state[f"{name}.weights"], (1 - self.inputs["tau"]) ** self.assembly.settings.actor_every
        self.state[f"{name}.target"] = weights + kept * (self.state[f"{name}.target"] - weights)

    def peek(self, loss: Loss, batch: Batch) -> Tensor:
        """The rows' losses, with no trace left in any state or in the log."""
        with holding(self.assembly.parts, copied(state_of(self.assembly.parts))), logged_values.recording():
            return self._row_losses(self._view(batch), loss, batch).detach()

    def _view(self, batch: Batch, trained: str | None = None, copies: Tensor | None = None) -> Nets:
        shared = self.inputs, self.noise, batch.task, self.draws, self.reported, self.codes
        return Nets(self.assembly, dict(self.state), *shared, trained, copies)

    def _row_losses(self, nets: Nets, loss: Loss, batch: Batch) -> Tensor:
        losses = shaped(loss(nets, batch), batch.task.shape, loss.__name__, "one value for each row")
        if nets.trained == "critics" and self.assembly.has_demonstrations:
            losses = losses * batch.has_reward
        if nets.trained == "actor" and self.assembly.settings.imitation:
            losses = losses + self.inputs["imitation"] * nets.imitation(batch)
        if nets.trained == "actor" and self.assembly.retains:
            losses = losses + RETENTION * self.inputs["retained"][batch.task] * nets.label_error(batch)
        if own := nets.auxiliary_losses:
            auxiliary = sum(one if one.shape == losses.shape else one.mean() for one in own) / len(own)
            logged_values.log(f"{singular(str(nets.trained))}_auxiliary_loss", auxiliary)
            losses = losses + auxiliary
        if self.assembly.settings.temperature_weights and nets.trained != "temperature":
            losses = losses * loss_weights(self.temperature)[batch.task]
        return losses

    def _descend(self, name: str, weights: Tensor, gradient: Tensor) -> None:
        network, limit, prefix = (
            self.assembly.networks[name],
            self.assembly.settings.max_grad_norm,
            f"{name}.optimizer.",
        )
        if limit and not network.plan.plain:
            gradient = gradient * (limit / (gradient.square().sum(-1, keepdim=True).sqrt() + 1e-6)).clamp(max=1.0)
        old = {key.removeprefix(prefix): tensor for key, tensor in self.state.items() if key.startswith(prefix)}
        stepped, new = network.optimizer.step(weights, gradient, old, self.inputs[f"{name}.rate"])
        stepped = shaped(stepped, weights.shape, "an optimiser's step", "new weights, and then its state")
        self.state[f"{name}.weights"] = network.flat.replaced(stepped, network.flat.untrained(weights))
        self.state |= {prefix + key: tensor for key, tensor in new.items()}

    def _note(self, name: str, loss: Loss, batch: Batch, rows: Tensor, gradient: Tensor, nets: Nets) -> None:
        self.checked += [(_name_of(loss), rows.sum()), (f"the gradient of {_name_of(loss)}", gradient.sum())]
        if not self.assembly.networks[name].plan.plain:
            self.reported[f"{singular(name)}_loss"] = rows, batch.task
        if name == "critics":
            self.judged.append((batch.task, batch.place, rows))
            has_target = batch.target.ndim == 1 and "critics.target" in self.state
            q = batch.target if has_target else replace(self._view(batch), valued=nets.valued).stored_value(batch)
            self.reported["q"] = q, batch.task


def membership(task: Tensor, tasks: int) -> Tensor:
    """[tasks, rows], with 1 at each row's task."""
    return (task == torch.arange(tasks)[:, None]).float()


def loss_weights(temperature: Tensor) -> Tensor:
    """Soft Modularization's, as in its authors' code: N · softmax(-log temperature)."""
    return len(temperature) * (-temperature.clamp(min=1e-30).log()).softmax(0)


def _weighted(members: Tensor, row_weights: Tensor, rule: GradientRule) -> Tensor:
    """A rule is given each task's plain mean, since it decides what a task counts for."""
    weighted = members * row_weights
    if not any(overrides(rule, method) for method in rule.hooks):
        return weighted
    return weighted * (members.shape[1] / len(members)) / weighted.sum(1, keepdim=True).clamp(min=1e-30)


def _task_losses(row_losses: Tensor, weighted: Tensor) -> Tensor:
    """Each task's sum over the mean number of rows in a task, so that the mean over tasks is that over rows."""
    tasks, rows = weighted.shape
    return (weighted * row_losses).sum(1) * (tasks / rows)


def _name_of(loss: Any) -> str:
    return f"{type(loss.__self__).__name__}.{loss.__name__}" if hasattr(loss, "__self__") else str(loss.__qualname__)
