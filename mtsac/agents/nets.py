"""The networks, as a loss sees them."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mtsac.acting.in_torch import Observed
from mtsac.engine.part import State
from mtsac.extensions import logged_values
from mtsac.replay.batches import Batch, standardised

if TYPE_CHECKING:
    from mtsac.agents.assembly import Assembly


class Noise:
    """Hands out normal numbers that were drawn before the round, and fresh ones if those run out."""

    def __init__(self, drawn: Tensor) -> None:
        self.used, self._drawn = 0, drawn

    def take(self, *shape: int) -> Tensor:
        start, self.used = self.used, self.used + math.prod(shape)
        return torch.randn(shape) if self.used > len(self._drawn) else self._drawn[start : self.used].view(shape)


@dataclass
class Nets:
    """In a loss, only the network that it trains has gradients, and by default only that one is in training mode.

    Without a `task`, rows are those of the loss's batch, in its order, which allows faster ways through a network.
    """

    assembly: "Assembly"
    state: State
    inputs: State
    noise: Noise
    task: Tensor  # of the batch
    draws: list[
        tuple[Tensor, Tensor, Tensor]
    ]  # the features, outputs and log-probabilities of each `act` in this round
    reported: dict[str, tuple[Tensor, Tensor]]  # values and their rows' tasks, for the metrics
    codes: list[tuple[str, Tensor, Tensor]]  # each encoder's for the features that it has had in this round
    trained: str | None = None
    copies: Tensor | None = None  # of its weights, one for each task, so that one backward pass gives each gradient
    auxiliary_losses: list[Tensor] = field(default_factory=list)  # of each call of it
    valued: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)  # features, actions, critics' outputs

    @property
    def progress(self) -> Tensor:
        """The share of the budget that is spent."""
        return self.inputs["progress"]

    @property
    def temperature(self) -> Tensor:
        """[tasks]. It is zero under an algorithm that has none."""
        known = self.state.get("temperature.weights")
        return torch.zeros(self.assembly.tasks) if known is None else known.exp()

    @property
    def target_entropy(self) -> Tensor:
        """[tasks]"""
        return self.inputs["target_entropy"]

    @property
    def is_discrete(self) -> bool:
        return bool(self.assembly.spec.spaces.choices)

    def features(self, observation: Observed, task: Tensor, previous: Observed | None = None) -> Tensor:
        """From raw observations to what a batch has. `previous` are those of the decision before."""
        features = self.assembly.features(observation, observation if previous is None else previous, task)
        return standardised(self.inputs, features, task) if self.assembly.spec.acting.normalize else features

    def seen_by(self, name: str, features: Tensor, task: Tensor | None = None) -> Tensor:
        """What "actor" or "critics" take from features: the numbers that they see, and the codes of their images."""
        encoder = self.assembly.encoder_of(name)

        def encode(pixels: Tensor) -> Tensor:
            for known, source, codes in reversed(self.codes):
                if known == encoder and source is features and (codes.requires_grad or not self.trains(encoder)):
                    return codes
            self.codes.append((encoder, features, codes := self.call(encoder, pixels, task, training=True)))
            return codes

        return self.assembly.views[name].inputs(features, encode)

    def trains(self, name: str) -> bool:
        return self.trained is not None and self.trained in (name, self.assembly.networks[name].plan.trained_with)

    def policy(self, features: Tensor, task: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The mean and log-deviation of the Gaussian before the tanh, each [rows, actions]."""
        return self.assembly.head.distribution(self._actor(features, task))

    def act(self, features: Tensor, task: Tensor | None = None, **mode: bool) -> tuple[Tensor, Tensor]:
        """A fresh, differentiable sample: actions from -1 to 1, [rows, actions], and their log-probability, [rows]."""
        head, outputs = self.assembly.head, self._actor(features, task, **mode)
        action, log_probs = head.sample(outputs, self.noise.take(len(features), head.size))
        self.draws.append((features, outputs, log_prob := self._live(log_probs, task).sum(1)))
        return self._live(action, task), log_prob

    def entropy(self, batch: Batch) -> Tensor:
        """Of the policy on each row, from the actions that have been drawn for them, if any. It has no gradient."""
        drawn = [log_prob for features, _, log_prob in self.draws if features is batch.features]
        entropy, spaces = -(drawn[0] if drawn else self.act(batch.features)[1]).detach(), self.assembly.spec.spaces
        sizes = 1 if spaces.choices else self._live(torch.ones_like(batch.action), batch.task).sum(1)
        self.reported["entropy"] = entropy / sizes, batch.task
        return entropy

    def imitation(self, batch: Batch) -> Tensor:
        """How far the policy is from each row's label. Without a teacher, only demonstrations have one."""
        return self.label_error(batch) * (batch.demonstration | self.assembly.has_teacher)

    def label_error(self, batch: Batch) -> Tensor:
        known = [outputs for features, outputs, _ in self.draws if features is batch.features and outputs.requires_grad]
        errors = self.assembly.head.imitation_loss(known[-1] if known else self._actor(batch.features), batch.label)
        return self._live(errors, batch.task).sum(1)

    def critics(
        self, features: Tensor, action: Tensor, task: Tensor | None = None, target: bool = False, **mode: bool
    ) -> Tensor:
        """The outputs of the critics, or of their slow copies: [critics, rows, critic_outputs]."""
        if self.is_discrete:
            outputs = (action[..., None] * self.critics_by_action(features, task, target, **mode)).sum(2)
        else:
            seen = self.seen_by("critics", features, task)
            outputs = self.call("critics", torch.cat([seen, self._live(action, task)], 1), task, target, **mode)
        self.valued += [] if target else [(features, action, outputs.detach())]
        return outputs

    def critics_by_action(
        self, features: Tensor, task: Tensor | None = None, target: bool = False, **mode: bool
    ) -> Tensor:
        """Return the critics' outputs for each Discrete action: [critics, rows, actions, critic_outputs]."""
        outputs = self.call("critics", self.seen_by("critics", features, task), task, target, **mode)
        return torch.unflatten(outputs, 2, (self.assembly.spec.action_size, -1))

    def q_by_action(self, features: Tensor, task: Tensor | None = None, target: bool = False, **mode: bool) -> Tensor:
        """Return the critics' value of each Discrete action: [critics, rows, actions]."""
        outputs = self.critics_by_action(features, task, target, **mode)
        return self.assembly.objective.q_value(outputs.flatten(1, 2)).view(outputs.shape[:3])

    def stored_value(self, batch: Batch) -> Tensor:
        """The critics' mean for each row's own action, from a pass that has been made, if any."""
        known = [one for features, action, one in self.valued if features is batch.features and action is batch.action]
        outputs = known[0] if known else self.critics(batch.features, batch.action)
        return self.assembly.objective.q_value(outputs).mean(0)

    def q(
        self, features: Tensor, action: Tensor, task: Tensor | None = None, target: bool = False, **mode: bool
    ) -> Tensor:
        """Return the critics' values, [critics, rows]. For Discrete actions, that is the expectation over `action`."""
        if self.is_discrete:  # over values, since `q_value` need not be linear in the outputs
            return (action * self.q_by_action(features, task, target, **mode)).sum(2)
        return self.assembly.objective.q_value(self.critics(features, action, task, target, **mode))

    def call(
        self, name: str, inputs: Tensor, task: Tensor | None = None, target: bool = False, training: bool | None = None
    ) -> Tensor:
        """Any of the agent's networks, or its slow copy."""
        key, assembly = f"{name}.{'target' if target else 'weights'}", self.assembly
        if key not in self.state:
            raise TypeError(f"the algorithm has no {'slow copy of a ' * target}network named '{name}'")
        if task is None and len(inputs) != len(self.task):
            raise TypeError(f"{len(inputs)} rows are not the batch's {len(self.task)}, so the call needs their `task`")
        network, weights, trains = assembly.networks[name].flat, self.state[key], self.trains(name) and not target
        training = trains if training is None else training
        if task is None and trains and name == self.trained and self.copies is not None:
            call = network.in_groups(self.copies, inputs, self.task, training)
        elif task is None and network.takes_rows_by_task and weights.ndim > 1 and assembly.group:
            call = network.by_task(weights, inputs, assembly.tasks, assembly.group, training)
        else:
            call = network(weights, inputs, self.task if task is None else task, training)
        if trains:
            self.state[key] = network.replaced(weights, call.buffers)
            self.auxiliary_losses += [loss.sum(0) if weights.ndim > 1 else loss for loss in call.losses]
            for logged, value in call.logged.items():
                logged_values.log(f"{singular(name)}_{logged}", value)
        return call.outputs

    def _actor(self, features: Tensor, task: Tensor | None = None, **mode: bool) -> Tensor:
        return self.call("actor", self.seen_by("actor", features, task), task, **mode)

    def _live(self, by_action: Tensor, task: Tensor | None) -> Tensor:
        mask = self.assembly.action_mask
        return by_action if mask is None else by_action * mask[self.task if task is None else task]


def singular(network: str) -> str:
    """As it stands in the metrics."""
    return "critic" if network == "critics" else network
