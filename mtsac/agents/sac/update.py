"""One round of SAC as a pure function of state and inputs, with no host synchronisation.

A round is `actor_every` critic updates, then one update of the actor, the temperatures and the targets.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mtsac.agents.sac.adam import adam, clipped, decayed, weights_of, with_moments
from mtsac.agents.sac.assembly import assemble
from mtsac.agents.sac.flat import means
from mtsac.agents.sac.gradient_rule import gradient_by, shaped
from mtsac.agents.sac.nets import Nets, Noise
from mtsac.agents.sac.part import load_state, state_of
from mtsac.agents.sac.sampling import Batch, Stored, sample
from mtsac.core import recording
from mtsac.core.settings import Config
from mtsac.core.spec import PolicySpec
from mtsac.policy.model import action_mask

# The names are those in a resume state. The parts' own tensors stand beside these, under dotted names.
#   actor [3, weights], critics [3, critics, weights] and log_temperature [3, tasks], each with Adam's moments
#   targets [critics, weights]
#   decay [2, 2]: Adam's, for the critics and for the rest
State = dict[str, Tensor]


class Rates(NamedTuple):
    """The numbers that move during a run."""

    actor: Tensor | float
    critic: Tensor | float
    temperature: Tensor | float
    tau: Tensor | float
    target_entropy: Tensor | float
    progress: Tensor | float


class Inputs(NamedTuple):
    stored: Stored
    uniform: Tensor  # [actor_every, batch_size + 1]
    normal: Tensor  # [as many as the round's `act` calls use]
    rates: Tensor


class Report(NamedTuple):
    """Of the round's last batch."""

    overall: dict[str, Tensor]
    by_task: dict[str, Tensor]  # NaN for a task that had no row in it
    logged: dict[str, Tensor]  # by the parts


class Update:
    def __init__(self, config: Config, spec: PolicySpec) -> None:
        self.settings, self.spec, self.tasks = config.sac, spec, len(spec.task_names)
        self.normals_used = 0  # by the latest round
        self.objective, self.actor, critics, self.actor_rule, self.critic_rule = assemble(config, spec)
        self.critic, self._first_critics = critics[0], torch.stack([critic.vector() for critic in critics])
        self.parts = nn.ModuleDict({name: getattr(self, name) for name in ("objective", "actor_rule", "critic_rule")})
        self._action_mask = action_mask(spec)
        self._first_state = state_of(self.parts)

    def to(self, device: torch.device) -> None:
        for part in (self.actor, self.critic, self.parts):
            part.to(device)
        self._action_mask = None if self._action_mask is None else self._action_mask.to(device)

    def initial_state(self) -> State:
        log_temperature = torch.full((self.tasks,), math.log(self.settings.initial_temperature))
        trained = {"actor": self.actor.vector(), "critics": self._first_critics, "log_temperature": log_temperature}
        others = {"targets": self._first_critics, "decay": torch.ones(2, 2), **self._first_state}
        state = {name: with_moments(weights) for name, weights in trained.items()}
        return state | {name: tensor.clone() for name, tensor in others.items()}

    def empty_inputs(self, replay_size: int) -> Inputs:
        stored = Stored.empty(self.tasks, replay_size, self.spec.feature_size, self.spec.action_size)
        uniform = torch.zeros(self.settings.actor_every, self.settings.batch_size + 1)
        return Inputs(stored, uniform, torch.zeros(self.normals_used), torch.zeros(len(Rates._fields)))

    def __call__(self, state: State, inputs: Inputs, low_precision: bool = False) -> tuple[State, Report]:
        device = inputs.rates.device
        self.actor.low_precision = self.critic.low_precision = low_precision
        load_state(self.parts, state)
        # On a GPU, that is where the tensors go that parts make without naming a device.
        with recording.recording() as logged, nullcontext() if device.type == "cpu" else device:
            new, overall, by_task = self._round(state, inputs, Rates(*inputs.rates.unbind()))
            return new | state_of(self.parts), Report(overall, by_task, means(logged))

    def nets(self, state: State, normal: Tensor, progress: Tensor) -> Nets:
        weights = {name: weights_of(state[name]) for name in ("actor", "critics")} | {"targets": state["targets"]}
        temperature, mask = weights_of(state["log_temperature"]).exp(), self._action_mask
        return Nets(
            temperature, progress, self.actor, self.critic, weights, self.objective.q_value, Noise(normal), mask
        )

    def _round(self, state: State, inputs: Inputs, rates: Rates) -> tuple[State, State, State]:
        settings, limit = self.settings, self.settings.max_grad_norm
        nets = self.nets(state, inputs.normal, torch.as_tensor(rates.progress))
        critics, (critic_decay, decay) = state["critics"], state["decay"].unbind()
        decay = decayed(decay)

        for batch in self._with_targets(nets, sample(inputs.stored, inputs.uniform, self.spec.acting.normalize)):
            gradient, critic_losses, _ = self._differentiate(self.objective.critic_loss, "critics", nets, batch)
            critic_decay = decayed(critic_decay)
            critics = adam(critics, clipped(gradient, limit), critic_decay, rates.critic)
            nets.weights["critics"] = weights_of(critics)

        gradient, actor_losses, used = self._differentiate(self.objective.actor_loss, "actor", nets, batch)
        actor = adam(state["actor"], clipped(gradient, limit), decay, rates.actor)

        log_probs = [log_prob.detach() for features, log_prob in used.draws if features is batch.features]
        log_prob = log_probs[0] if log_probs else nets.act(batch.features, batch.task)[1]
        membership, mask = self._membership(batch), nets.action_mask
        actions = self.spec.action_size if mask is None else mask.sum(1)[batch.task]
        gradient = -(membership * (log_prob + rates.target_entropy * actions)).mean(1)
        log_temperature = adam(state["log_temperature"], gradient, decay, rates.temperature)

        kept = (1 - rates.tau) ** settings.actor_every
        targets = weights_of(critics) + kept * (state["targets"] - weights_of(critics))
        new = {"actor": actor, "critics": critics, "log_temperature": log_temperature, "targets": targets}

        q = batch.target if batch.target.ndim == 1 else nets.q(batch.features, batch.action, batch.task).mean(0)
        rows = {"critic_loss": critic_losses, "q": q, "entropy": -log_prob / actions}
        overall = {key: values.mean() for key, values in (rows | {"actor_loss": actor_losses}).items()}
        by_task = {key: (membership * values).sum(1) / membership.sum(1) for key, values in rows.items()}
        self.normals_used = nets.noise.used
        return new | {"decay": torch.stack([critic_decay, decay])}, overall, by_task

    def _with_targets(self, nets: Nets, rows: Batch) -> list[Batch]:
        """The targets of all the round's batches come from one pass, since their networks stand still in it."""
        target = self.objective.target(nets, rows)
        shaped(target, (len(rows.task), *getattr(target, "shape", ())[1:]), "target", "one value for each row")
        return rows._replace(target=target.detach().float()).split(self.settings.actor_every)

    def _differentiate(
        self, loss: Callable[[Nets, Batch], Tensor], trained: str, nets: Nets, batch: Batch
    ) -> tuple[Tensor, Tensor, Nets]:
        """The gradient for the `trained` weights, each row's loss, and the networks as the loss left them."""
        weights = nets.weights[trained].detach().requires_grad_()
        nets = replace(nets, weights=nets.weights | {trained: weights}, auxiliary_losses=[], draws=[])
        rule, role = (self.actor_rule, "actor") if trained == "actor" else (self.critic_rule, "critic")
        with torch.enable_grad():
            losses = shaped(loss(nets, batch), batch.task.shape, f"{role}_loss", "one value for each row")
            if not losses.requires_grad:
                raise TypeError(f"{role}_loss must depend on the {trained}, through `nets`")
            if own := nets.auxiliary_losses:
                auxiliary = sum(one if one.shape == losses.shape else one.mean() for one in own) / len(own)
                recording.log(f"{role}_auxiliary_loss", auxiliary)
                losses = losses + auxiliary
            if self.settings.temperature_weights:
                losses = losses * loss_weights(nets.temperature)[batch.task]
            with recording.recording() as logged:
                gradient = gradient_by(rule, losses, self._membership(batch), weights)
        for key, value in logged.items():
            recording.log(f"{role}_{key}", value)
        load_state(self.parts, state_of(self.parts))  # cut loose from this loss's graph
        return gradient, losses.detach(), nets

    def _membership(self, batch: Batch) -> Tensor:
        return (batch.task == torch.arange(self.tasks)[:, None]).float()


def loss_weights(temperature: Tensor) -> Tensor:
    """Soft Modularization's, as in its authors' code: N · softmax(-log temperature)."""
    return len(temperature) * (-temperature.log()).softmax(0)
