"""The `nets` argument of `Agent.round`, through which an algorithm takes gradient steps and moves target networks."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from mtsac.agents.gradient_rules import GradientRule, gradients_by
from mtsac.agents.nets import CriticPass, Nets
from mtsac.agents.network_set import metric_prefix
from mtsac.engine.plug_in import checked_shape, copied, load_state, overrides, state_of, using_state
from mtsac.extensions import logged_values
from mtsac.replay.batches import Batch

Loss = Callable[[Nets, Batch], Tensor]

# A task whose phase has ended gets no new steps, so nothing corrects its critics, and they lead the actor astray.
# The actor therefore also imitates its own actions from the end of that phase, with this weight.
RETENTION_WEIGHT = 10.0


@dataclass
class Round(Nets):
    """One round of updates in progress. Each step replaces entries of `state`, and changes no tensor in place."""

    # [tasks]: which tasks the rest of the round trains, if the actor's class has `admit_tasks`.
    admitted: Tensor | None = None
    # For each critic step: every row's task, its index in the replay buffer, and its loss. A sampler may want them.
    critic_losses: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    # Numbers that must be finite, each with the name of its source for the error message.
    must_be_finite: list[tuple[str, Tensor]] = field(default_factory=list)

    def with_target(self, target: Loss, rows: Batch) -> Batch:
        """Return the rows with `batch.target` filled in. One forward pass serves all the batches of the round."""
        values = target(self._nets_for(rows), rows)
        shape = len(rows.task), *getattr(values, "shape", ())[1:]
        values = checked_shape(values, shape, "target", "one value for each row")
        self.must_be_finite.append((_name_of(target), values.detach().sum()))
        return rows._replace(target=values.detach())

    def step(self, name: str, loss: Loss, batch: Batch) -> Tensor:
        """Take one optimiser step on a network. Return each row's loss from before the step."""
        networks = self.network_set.networks
        rule = networks[name].rule
        weights = self.state[f"{name}.weights"].detach().requires_grad_()
        task_copies = self._task_copies(name, weights, batch)
        in_task = task_mask(batch.task, self.network_set.tasks)
        row_weights = _row_weights(in_task, batch.weight, rule)

        nets = self._nets_for(batch, name, task_copies)
        companions = [other for other in networks if other != name and nets.trains(other)]  # an encoder, say
        companion_weights = [nets.state[f"{other}.weights"].detach().requires_grad_() for other in companions]
        trained = [name, *companions]
        for network, vector in zip(trained, [weights, *companion_weights], strict=True):
            nets.state[f"{network}.weights"] = vector
        if name == "critics" and hasattr(self.network_set.actor.module, "admit_tasks"):
            self._admit_tasks(in_task, batch, loss)

        with torch.enable_grad():
            row_losses = self._row_losses(nets, loss, batch)
            if not row_losses.requires_grad:
                raise TypeError(f"{loss.__name__} must depend on the {name}, through `nets`")
            task_losses = _task_losses(row_losses, row_weights)
            with logged_values.recording() as logged:
                admitted = None if networks[name].plan.plain else self.admitted
                admitted_losses = task_losses if admitted is None else task_losses * admitted
                gradients = gradients_by(rule, admitted_losses, weights, task_copies, companion_weights)
        self._detach_leftovers()
        for network, gradient in zip(trained, gradients, strict=True):
            self._apply_gradient(network, nets.state[f"{network}.weights"].detach(), gradient)

        if overrides(rule, "review"):
            losses_after = _task_losses(self.peek(loss, batch), row_weights)
            with logged_values.recording() as logged_in_review:
                rule.review(task_losses.detach(), losses_after)
            logged |= logged_in_review
        for metric, value in logged.items():
            logged_values.log(f"{metric_prefix(name)}_{metric}", value)
        self._record_step(name, loss, batch, row_losses.detach(), gradients[0], nets.critic_passes)
        return row_losses.detach()

    def follow(self, name: str) -> None:
        """Move a target network towards its network, by `sac.tau` for each of the round's critic updates."""
        weights = self.state[f"{name}.weights"]
        kept = (1 - self.inputs["tau"]) ** self.network_set.settings.actor_every
        self.state[f"{name}.target"] = weights + kept * (self.state[f"{name}.target"] - weights)

    def peek(self, loss: Loss, batch: Batch) -> Tensor:
        """Return each row's loss, without changing a plug-in's state and without logging."""
        plug_ins = self.network_set.plug_ins
        with using_state(plug_ins, copied(state_of(plug_ins))), logged_values.recording():
            return self._row_losses(self._nets_for(batch), loss, batch).detach()

    def _nets_for(self, batch: Batch, trained: str | None = None, task_copies: Tensor | None = None) -> Nets:
        """Make the `nets` for one call of a loss. It has its own copy of the state's dict."""
        return Nets(
            network_set=self.network_set,
            state=dict(self.state),
            inputs=self.inputs,
            noise=self.noise,
            task=batch.task,
            actor_passes=self.actor_passes,
            row_metrics=self.row_metrics,
            encoder_passes=self.encoder_passes,
            trained=trained,
            task_copies=task_copies,
        )

    def _task_copies(self, name: str, weights: Tensor, batch: Batch) -> Tensor | None:
        """Copy the weights for each task, if the rule needs per-task gradients and one backward pass can give them."""
        network, tasks = self.network_set.networks[name], self.network_set.tasks
        has_equal_groups = len(batch.task) == self.network_set.rows_per_task * tasks
        if not (overrides(network.rule, "combine") and network.flat.vectorisable and has_equal_groups):
            return None
        return weights.detach()[..., None, :].expand(*weights.shape[:-1], tasks, -1).requires_grad_()

    def _admit_tasks(self, in_task: Tensor, batch: Batch, critic_loss: Loss) -> None:
        """Ask the actor's class which tasks to train, as PaCo does. A task that is left out stays out for the round."""
        actor: Any = self.network_set.actor.module
        row_losses = sum(self.peek(loss, batch) for loss in (critic_loss, *self.network_set.policy_losses()))
        task_losses = (in_task * row_losses).sum(1) / in_task.sum(1).clamp(min=1)
        admitted = checked_shape(
            actor.admit_tasks(task_losses), task_losses.shape, "admit_tasks", "a bool for each task"
        )
        self.admitted = admitted.bool() if self.admitted is None else admitted.bool() & self.admitted

    def _row_losses(self, nets: Nets, loss: Loss, batch: Batch) -> Tensor:
        """Return each row's loss, with the terms and factors that the settings add to any algorithm's loss."""
        settings = self.network_set.settings
        losses = checked_shape(loss(nets, batch), batch.task.shape, loss.__name__, "one value for each row")
        if nets.trained == "critics" and self.network_set.has_demonstrations:
            losses = losses * batch.has_reward
        if nets.trained == "actor" and settings.imitation:
            losses = losses + self.inputs["imitation"] * nets.imitation(batch)
        if nets.trained == "actor" and settings.residual_penalty and self.network_set.spec.base:
            losses = losses + self.inputs["residual_penalty"] * nets.departure(batch)
        if nets.trained == "actor" and self.network_set.retains:
            losses = losses + RETENTION_WEIGHT * self.inputs["retained"][batch.task] * nets.label_error(batch)
        if terms := nets.auxiliary_losses:
            auxiliary = sum(term if term.shape == losses.shape else term.mean() for term in terms) / len(terms)
            logged_values.log(f"{metric_prefix(str(nets.trained))}_auxiliary_loss", auxiliary)
            losses = losses + auxiliary
        if settings.temperature_weights and nets.trained != "temperature":
            losses = losses * loss_weights(self.temperature)[batch.task]
        return losses

    def _detach_leftovers(self) -> None:
        """Detach the tensors that outlive a loss from its autograd graph, so that later losses can use them."""
        load_state(self.network_set.plug_ins, state_of(self.network_set.plug_ins))
        self.actor_passes[:] = [kept._replace(outputs=kept.outputs.detach()) for kept in self.actor_passes]
        self.encoder_passes[:] = [kept._replace(embeddings=kept.embeddings.detach()) for kept in self.encoder_passes]

    def _apply_gradient(self, name: str, weights: Tensor, gradient: Tensor) -> None:
        """Clip the gradient, decay the weights and run the optimiser. Store the weights and the optimiser's state."""
        network, rate = self.network_set.networks[name], self.inputs[f"{name}.rate"]
        max_norm, decay = self.network_set.settings.max_grad_norm, self.network_set.settings.weight_decay
        if max_norm and not network.plan.plain:
            norm = gradient.square().sum(-1, keepdim=True).sqrt()
            gradient = gradient * (max_norm / (norm + 1e-6)).clamp(max=1.0)
        decays = decay and not network.plan.plain
        decayed = weights * torch.where(gradient == 0, 1.0, 1 - rate * decay) if decays else weights
        prefix = f"{name}.optimizer."
        old_state = {key.removeprefix(prefix): tensor for key, tensor in self.state.items() if key.startswith(prefix)}
        new_weights, new_state = network.optimizer.step(decayed, gradient, old_state, rate)
        new_weights = checked_shape(
            new_weights, weights.shape, "an optimiser's step", "new weights, and then its state"
        )
        # Weight decay must not change buffers or frozen weights, so their earlier values are put back.
        self.state[f"{name}.weights"] = network.flat.replaced(new_weights, network.flat.untrained(weights))
        self.state |= {prefix + key: tensor for key, tensor in new_state.items()}

    def _record_step(
        self, name: str, loss: Loss, batch: Batch, row_losses: Tensor, gradient: Tensor, critic_passes: list[CriticPass]
    ) -> None:
        """Keep what the metrics, the sampler and the check for divergence need from a step."""
        self.must_be_finite.append((_name_of(loss), row_losses.sum()))
        self.must_be_finite.append((f"the gradient of {_name_of(loss)}", gradient.sum()))
        if not self.network_set.networks[name].plan.plain:
            self.row_metrics[f"{metric_prefix(name)}_loss"] = row_losses, batch.task
        if name != "critics":
            return
        self.critic_losses.append((batch.task, batch.place, row_losses))
        if batch.target.ndim == 1 and "critics.target" in self.state:
            q = batch.target
        else:  # the target is a distribution, or the algorithm has no separate target
            q = replace(self._nets_for(batch), critic_passes=critic_passes).mean_q(batch)
        self.row_metrics["q"] = q, batch.task


def task_mask(task: Tensor, tasks: int) -> Tensor:
    """Return a mask of shape [tasks, rows], which is 1 where the row belongs to the task."""
    return (task == torch.arange(tasks)[:, None]).float()


def loss_weights(temperature: Tensor) -> Tensor:
    """Return Soft Modularization's weight for each of N tasks, as in its authors' code: N · softmax(-log α)."""
    return len(temperature) * (-temperature.clamp(min=1e-30).log()).softmax(0)


def _row_weights(in_task: Tensor, batch_weights: Tensor, rule: GradientRule) -> Tensor:
    """Return each row's weight in each task's loss, [tasks, rows].

    A gradient rule decides by itself how much a task counts. Under a rule, every task therefore has the same total.
    """
    weights = in_task * batch_weights
    if not any(overrides(rule, method) for method in rule.hooks):
        return weights
    tasks, rows = in_task.shape
    return weights * (rows / tasks) / weights.sum(1, keepdim=True).clamp(min=1e-30)


def _task_losses(row_losses: Tensor, row_weights: Tensor) -> Tensor:
    """Return each task's loss, scaled so that the mean over tasks equals the weighted mean over rows."""
    tasks, rows = row_weights.shape
    return (row_weights * row_losses).sum(1) * (tasks / rows)


def _name_of(loss: Any) -> str:
    """Name a loss for an error message, as in `Objective.actor_loss`."""
    return f"{type(loss.__self__).__name__}.{loss.__name__}" if hasattr(loss, "__self__") else str(loss.__qualname__)
