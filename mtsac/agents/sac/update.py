"""One round of SAC as a pure function of state and inputs, with no host synchronisation.

A round is `actor_every` critic updates, then one update of the actor, the temperatures and the targets.
"""

import math
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mtsac.agents.sac.adam import adam, clipped, decayed, weights_of, with_moments, with_weights
from mtsac.agents.sac.assembly import assemble
from mtsac.agents.sac.descent import Descent
from mtsac.agents.sac.flat import means
from mtsac.agents.sac.gradient_rule import overrides, shaped
from mtsac.agents.sac.nets import Nets, Noise
from mtsac.agents.sac.part import load_state, state_of
from mtsac.agents.sac.sampling import Batch, Stored, membership_of, sample, tasks_by_share, tasks_in_groups
from mtsac.agents.sac.sharing import Sharing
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
        self._action_mask, self._sharing = action_mask(spec), Sharing(self.actor, self.critic)
        self._actor_descent = Descent("actor", self.objective, self.actor, self.actor_rule, self._sharing)
        self._critic_descent = Descent("critic", self.objective, self.critic, self.critic_rule, self._sharing)
        combines = overrides(self.actor_rule, "combine") or overrides(self.critic_rule, "combine")
        self._in_groups = combines or self.critic.takes_rows_by_task
        multiple = self.tasks if self._in_groups else 1
        self._batch_size = math.ceil(self.settings.batch_size / multiple) * multiple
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
        uniform = torch.zeros(self.settings.actor_every, self._batch_size + 1)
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
        settings, limit, sharing = self.settings, self.settings.max_grad_norm, self._sharing
        critics, (critic_decay, decay) = state["critics"], state["decay"].unbind()
        if sharing.names:
            critics = with_weights(critics, sharing.hand_out(weights_of(state["actor"]), weights_of(critics)))
        nets = self.nets(state | {"critics": critics}, inputs.normal, torch.as_tensor(rates.progress))
        first_critics, decay, admitted = weights_of(critics), decayed(decay), None
        batches, row_weights = self._batches(nets, inputs)

        for batch in batches:
            critic_step = self._critic_descent.step(
                nets, batch, row_weights, admitted, self._other_losses(nets, batch, rates)
            )
            critic_decay, admitted = decayed(critic_decay), critic_step.admitted
            critics = adam(critics, clipped(critic_step.gradient, limit), critic_decay, rates.critic)
            nets.weights["critics"] = weights_of(critics)
            self._critic_descent.review(nets, batch, row_weights, critic_step)

        actor_step = self._actor_descent.step(nets, batch, row_weights, admitted)
        actor = adam(state["actor"], clipped(actor_step.gradient, limit), decay, rates.actor)
        stepped = replace(nets, weights=nets.weights | {"actor": weights_of(actor)})
        self._actor_descent.review(stepped, batch, row_weights, actor_step)
        if sharing.names:
            gathered = sharing.gather(weights_of(actor), weights_of(critics) - first_critics, admitted)
            actor = torch.where(torch.as_tensor(rates.actor) > 0, with_weights(actor, gathered), actor)

        log_probs = [log_prob.detach() for features, log_prob in actor_step.nets.draws if features is batch.features]
        log_prob = log_probs[0] if log_probs else nets.act(batch.features, batch.task)[1]
        membership, mask = membership_of(batch, self.tasks), nets.action_mask
        actions = self.spec.action_size if mask is None else mask.sum(1)[batch.task]
        gradient = -(membership * row_weights * (log_prob + rates.target_entropy * actions)).mean(1)
        log_temperature = adam(state["log_temperature"], gradient, decay, rates.temperature)

        kept = (1 - rates.tau) ** settings.actor_every
        targets = weights_of(critics) + kept * (state["targets"] - weights_of(critics))
        new = {"actor": actor, "critics": critics, "log_temperature": log_temperature, "targets": targets}

        q = batch.target if batch.target.ndim == 1 else nets.q(batch.features, batch.action, batch.task).mean(0)
        rows = {"critic_loss": critic_step.losses, "q": q, "entropy": -log_prob / actions}
        overall = {key: values.mean() for key, values in (rows | {"actor_loss": actor_step.losses}).items()}
        by_task = {key: (membership * values).sum(1) / membership.sum(1) for key, values in rows.items()}
        self.normals_used = nets.noise.used
        return new | {"decay": torch.stack([critic_decay, decay])}, overall, by_task

    def _other_losses(self, nets: Nets, batch: Batch, rates: Rates) -> Tensor | float:
        """The actor's and the temperature's, for a network that admits tasks by the sum of all."""
        if not hasattr(self.actor.module, "admit_tasks"):
            return 0.0
        actor = self._actor_descent.peek(own := replace(nets), batch)
        log_prob = own.draws[0][1] if own.draws else own.act(batch.features, batch.task)[1]
        return actor - nets.temperature.log()[batch.task] * (log_prob + rates.target_entropy * self.spec.action_size)

    def _batches(self, nets: Nets, inputs: Inputs) -> tuple[list[Batch], Tensor | float]:
        """The round's batches, and their rows' weights. One pass gives all targets, whose networks stand still."""
        stored, offsets, draws = inputs.stored, inputs.uniform[:, 0], inputs.uniform[:, 1:]
        row_weights: Tensor | float = 1.0
        if self._in_groups:
            task, row_weights = tasks_in_groups(stored, len(offsets), self._batch_size)
        else:
            task = tasks_by_share(stored, offsets, self._batch_size)
        rows = sample(stored, task, draws.flatten(), self.spec.acting.normalize)
        batches = rows.split(len(offsets))
        if self._in_groups:
            nets.grouped, nets.grouped_round = [batch.task for batch in batches], rows.task
        target = self.objective.target(nets, rows)
        shaped(target, (len(task), *getattr(target, "shape", ())[1:]), "target", "one value for each row")
        targets = target.detach().float().chunk(len(batches))
        return [batch._replace(target=own) for batch, own in zip(batches, targets, strict=True)], row_weights
