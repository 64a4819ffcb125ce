"""The `nets` argument of a loss, through which the loss calls the actor, the critics and any other network."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from mtsac.acting.heads import Residual, with_base
from mtsac.acting.in_torch import Observed
from mtsac.agents.network_set import NetworkSet, metric_prefix
from mtsac.engine.plug_in import State
from mtsac.extensions import logged_values
from mtsac.records.spec import RESIDUAL_SHARE
from mtsac.replay.batches import Batch, standardised

_MOST_TRIED_OPTIONS = 6  # of a mixed action's choices, for each row of the actor's batch


class Noise:
    """A supply of standard normal numbers, drawn before the round. If they run out, more are drawn on demand."""

    def __init__(self, numbers: Tensor) -> None:
        self.used = 0
        self._numbers = numbers

    def take(self, *shape: int) -> Tensor:
        start = self.used
        self.used += math.prod(shape)
        if self.used > len(self._numbers):
            return torch.randn(shape)
        return self._numbers[start : self.used].view(shape)


class ActorPass(NamedTuple):
    """A call of `Nets.act`, kept so that the entropy and the imitation loss need no second forward pass."""

    features: Tensor
    outputs: Tensor
    log_prob: Tensor


class CriticPass(NamedTuple):
    """A call of `Nets.critics`, kept so that logging the Q-values needs no second forward pass."""

    features: Tensor
    action: Tensor
    outputs: Tensor


class EncoderPass(NamedTuple):
    """A call of an image encoder, kept so that the actor and the critics encode a batch's images only once."""

    encoder: str
    features: Tensor
    embeddings: Tensor


@dataclass
class Nets:
    """The networks, as a loss calls them.

    Only the network that the loss trains gets gradients. By default, only that network is in training mode.
    A call without `task` is on the rows of the loss's batch, in their order, and can be faster for that reason.
    """

    network_set: NetworkSet
    state: State  # the update's state, which has the weights
    inputs: State  # the update's inputs: the replay buffer, the learning rates and the like
    noise: Noise
    task: Tensor  # [rows]: the task of each row of the loss's batch
    # All the losses of a round share the next three.
    actor_passes: list[ActorPass]
    row_metrics: dict[str, tuple[Tensor, Tensor]]  # for each metric, the value and the task of each row
    encoder_passes: list[EncoderPass]

    trained: str | None = None  # the name of the network that the loss trains
    # A copy of that network's weights for each task, so that one backward pass gives every task's gradient.
    task_copies: Tensor | None = None
    auxiliary_losses: list[Tensor] = field(default_factory=list)  # what the calls of that network have returned
    critic_passes: list[CriticPass] = field(default_factory=list)

    @property
    def progress(self) -> Tensor:
        """The share of the run's budget that is spent, from 0 to 1."""
        return self.inputs["progress"]

    @property
    def temperature(self) -> Tensor:
        """Each task's entropy temperature α, [tasks]. It is zero under an algorithm that has no temperature."""
        log_temperature = self.state.get("temperature.weights")
        return torch.zeros(self.network_set.tasks) if log_temperature is None else log_temperature.exp()

    @property
    def target_entropy(self) -> Tensor:
        """Each task's target entropy, [tasks]."""
        return self.inputs["target_entropy"]

    @property
    def is_discrete(self) -> bool:
        """Whether the tasks' actions are Discrete."""
        return bool(self.network_set.spec.spaces.choices)

    def features(self, observation: Observed, task: Tensor, previous: Observed | None = None) -> Tensor:
        """Turn raw observations into features like `batch.features`. `previous` is from the decision before."""
        spec = self.network_set.spec
        if spec.base:
            raise TypeError("nets.features cannot ask the base policy, whose action the features include")
        features = self.network_set.features(observation, observation if previous is None else previous, task)
        if not spec.inputs.is_just_features:  # as at an episode's start
            history = spec.acting.history
            no_decisions = features.new_zeros(len(features), history - 1, spec.action_size)
            features = spec.inputs.join(features[:, None].expand(-1, history, -1), no_decisions)
        return standardised(self.inputs, features, task) if spec.acting.normalize else features

    def seen_by(self, name: str, features: Tensor, task: Tensor | None = None) -> Tensor:
        """Return the inputs of "actor" or "critics": the numbers that they see, then their images' embeddings."""
        encoder = self.network_set.encoder_of(name)

        def encode(pixels: Tensor) -> Tensor:
            for earlier in reversed(self.encoder_passes):
                is_reusable = earlier.embeddings.requires_grad or not self.trains(encoder)
                if earlier.encoder == encoder and earlier.features is features and is_reusable:
                    return earlier.embeddings
            embeddings = self.call(encoder, pixels, task, training=True)  # training mode shifts the images
            self.encoder_passes.append(EncoderPass(encoder, features, embeddings))
            return embeddings

        return self.network_set.views[name].inputs(features, encode)

    def trains(self, name: str) -> bool:
        """Return whether the current loss trains this network, directly or through `trained_with`."""
        return self.trained is not None and self.trained in (name, self.network_set.networks[name].plan.trained_with)

    def policy(self, features: Tensor, task: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the mean and the log standard deviation of the Gaussian before the tanh, each [rows, actions]."""
        return self.network_set.head.distribution(self._actor_outputs(features, task))

    def act(self, features: Tensor, task: Tensor | None = None, **mode: bool) -> tuple[Tensor, Tensor]:
        """Sample differentiable actions from -1 to 1, [rows, actions]. Return them and their log-probability, [rows].

        `mode` is `target` and `training`, as in `call`.
        """
        head = self.network_set.head
        outputs = self._actor_outputs(features, task, **mode)
        action, log_probs = head.sample(outputs, self.noise.take(len(features), head.size))
        log_prob = self._mask_padding(log_probs, task).sum(1)
        self.actor_passes.append(ActorPass(features, outputs, log_prob))
        return self._mask_padding(action, task), log_prob

    def entropy(self, batch: Batch) -> Tensor:
        """Estimate the policy's entropy on each row, without a gradient, from the batch's first sampled actions."""
        sampled = [earlier.log_prob for earlier in self.actor_passes if earlier.features is batch.features]
        log_prob = sampled[0] if sampled else self.act(batch.features)[1]
        entropy = -log_prob.detach()
        further_options = sum(count - 1 for count in self.network_set.option_counts)  # a choice is one dimension
        dimensions = self._mask_padding(torch.ones_like(batch.action), batch.task).sum(1) - further_options
        self.row_metrics["entropy"] = entropy / dimensions, batch.task
        return entropy

    def imitation(self, batch: Batch) -> Tensor:
        """Return each row's imitation loss. Without a teacher, the loss is zero for all but expert steps."""
        return self.label_error(batch) * (batch.demonstration | self.network_set.has_teacher)

    def label_error(self, batch: Batch) -> Tensor:
        """Return how far the policy is from `batch.label`, for each row."""
        errors = self.network_set.head.imitation_loss(self._outputs_to_train(batch), batch.label)
        return self._mask_padding(errors, batch.task).sum(1)

    def departure(self, batch: Batch) -> Tensor:
        """Return how far the policy is from its base, for each row."""
        head = self.network_set.head
        assert isinstance(head, Residual)
        return self._mask_padding(head.departure(self._outputs_to_train(batch)), batch.task).sum(1)

    def critics(
        self, features: Tensor, action: Tensor, task: Tensor | None = None, target: bool = False, **mode: bool
    ) -> Tensor:
        """Return the outputs of the critics, or of their target networks: [critics, rows, critic_outputs]."""
        if self.is_discrete:
            outputs = (action[..., None] * self.critics_by_action(features, task, target, **mode)).sum(2)
        else:
            outputs = self.call("critics", self._critic_inputs(features, action, task), task, target, **mode)
        if not target:
            self.critic_passes.append(CriticPass(features, action, outputs.detach()))
        return outputs

    def critics_by_action(
        self, features: Tensor, task: Tensor | None = None, target: bool = False, **mode: bool
    ) -> Tensor:
        """Return the critics' outputs for each Discrete action: [critics, rows, actions, critic_outputs]."""
        outputs = self.call("critics", self.seen_by("critics", features, task), task, target, **mode)
        return torch.unflatten(outputs, 2, (self.network_set.spec.action_size, -1))

    def q(
        self, features: Tensor, action: Tensor, task: Tensor | None = None, target: bool = False, **mode: bool
    ) -> Tensor:
        """Return the critics' values, [critics, rows]. For Discrete actions, that is the expectation over `action`."""
        if self.is_discrete:  # average the values and not the outputs, since `q_value` need not be linear
            return (action * self.q_by_action(features, task, target, **mode)).sum(2)
        q = self.network_set.q_value(self.critics(features, action, task, target, **mode))
        if self.network_set.option_counts and action.requires_grad:
            q = q + self._gradient_of_choices(q.detach(), features, action, task, target, **mode)
        return q

    def q_by_action(self, features: Tensor, task: Tensor | None = None, target: bool = False, **mode: bool) -> Tensor:
        """Return the critics' value of each Discrete action: [critics, rows, actions]."""
        outputs = self.critics_by_action(features, task, target, **mode)
        return self.network_set.q_value(outputs.flatten(1, 2)).view(outputs.shape[:3])

    def mean_q(self, batch: Batch) -> Tensor:
        """Return the critics' mean value of each row's stored action. An earlier forward pass is reused if possible."""
        reusable = [
            earlier.outputs
            for earlier in self.critic_passes
            if earlier.features is batch.features and earlier.action is batch.action
        ]
        outputs = reusable[0] if reusable else self.critics(batch.features, batch.action)
        return self.network_set.q_value(outputs).mean(0)

    def call(
        self, name: str, inputs: Tensor, task: Tensor | None = None, target: bool = False, training: bool | None = None
    ) -> Tensor:
        """Return the outputs of any of the algorithm's networks, or with `target` of its target network.

        `training` overrides the mode that layers such as Dropout and BatchNorm run in.
        """
        key = f"{name}.target" if target else f"{name}.weights"
        if key not in self.state:
            raise TypeError(f"the algorithm has no {'target network' if target else 'network'} named '{name}'")
        if task is None and len(inputs) != len(self.task):
            raise TypeError(f"{len(inputs)} rows are not the batch's {len(self.task)}, so the call needs their `task`")
        network = self.network_set.networks[name].flat
        weights = self.state[key]
        is_ensemble = weights.ndim > 1
        is_trained = self.trains(name) and not target
        training = is_trained if training is None else training
        rows_per_task = self.network_set.rows_per_task

        if task is None and is_trained and name == self.trained and self.task_copies is not None:
            result = network.call_with_task_copies(self.task_copies, inputs, self.task, training)
        elif task is None and network.takes_rows_by_task and is_ensemble and rows_per_task:
            result = network.call_by_task(weights, inputs, self.network_set.tasks, rows_per_task, training)
        else:
            result = network(weights, inputs, self.task if task is None else task, training)

        if is_trained:
            self.state[key] = network.replaced(weights, result.buffers)
            self.auxiliary_losses += [loss.sum(0) if is_ensemble else loss for loss in result.losses]
            for metric, value in result.logged.items():
                logged_values.log(f"{metric_prefix(name)}_{metric}", value)
        return result.outputs

    def _actor_outputs(self, features: Tensor, task: Tensor | None = None, **mode: bool) -> Tensor:
        outputs = self.call("actor", self.seen_by("actor", features, task), task, **mode)
        if (spec := self.network_set.spec).base:
            outputs = with_base(outputs, features, self.inputs[RESIDUAL_SHARE], spec)
        return outputs

    def _critic_inputs(self, features: Tensor, action: Tensor, task: Tensor | None) -> Tensor:
        """Return what the critics see, followed by the action.

        With a base, they get the residual. Inside the combined action, it would be lost in the base's own variation.
        """
        spec, options = self.network_set.spec, sum(self.network_set.option_counts)
        continuous = action[:, options:] if options else action
        if spec.base:
            continuous = (continuous - features[:, spec.inputs.base][:, options:]) / spec.acting.residual
        if options:  # `q` gives the choices their gradient
            continuous = torch.cat([action[:, :options].detach(), continuous], 1)
        return torch.cat([self.seen_by("critics", features, task), self._mask_padding(continuous, task)], 1)

    def _outputs_to_train(self, batch: Batch) -> Tensor:
        """Return the actor's outputs on the batch, with their gradient. An earlier forward pass is reused."""
        reusable = [
            earlier.outputs
            for earlier in self.actor_passes
            if earlier.features is batch.features and earlier.outputs.requires_grad
        ]
        return reusable[-1] if reusable else self._actor_outputs(batch.features)

    def _gradient_of_choices(
        self, q: Tensor, features: Tensor, action: Tensor, task: Tensor | None, target: bool, **mode: bool
    ) -> Tensor:
        """Return zeros like `q`, whose gradient is that of the expected value over the options of each choice.

        The critics value the sampled action again with one option changed, for each option. Of many options, an evenly
        spaced few are tried, from a random start, which keeps the estimate unbiased.
        """
        counts, rows = self.network_set.option_counts, len(action)
        options = sum(counts)
        tries = min(options, _MOST_TRIED_OPTIONS)
        start = ((1 + (self.noise.take(rows) / math.sqrt(2)).erf()) / 2 * options).long()
        tried = (start + torch.arange(tries)[:, None] * options // tries) % options  # [tries, rows]
        is_tried = tried[..., None] == torch.arange(options)
        choice_of_option = torch.tensor([choice for choice, count in enumerate(counts) for _ in range(count)])
        is_changed = choice_of_option[tried][..., None] == choice_of_option
        with torch.no_grad():
            changed = torch.where(is_changed, is_tried.float(), action[:, :options])
            others = self._critic_inputs(features, action, task)
            first = others.shape[1] - action.shape[1]
            others = others.expand(tries, -1, -1)
            inputs = torch.cat([others[..., :first], changed, others[..., first + options :]], 2).flatten(0, 1)
            tasks = (self.task if task is None else task).repeat(tries)
            values = self.network_set.q_value(self.call("critics", inputs, tasks, target, **mode))
        gains = torch.unflatten(values, 1, (tries, rows)) - q[:, None]
        probability = (is_tried * action[:, :options]).sum(2)  # its value is 0 or 1, with the probability's gradient
        return (gains * (probability - probability.detach())).sum(1) * (options / tries)

    def _mask_padding(self, values: Tensor, task: Tensor | None) -> Tensor:
        """Zero the action dimensions that a row's task does not have, in `values` of shape [rows, actions]."""
        mask = self.network_set.action_mask
        return values if mask is None else values * mask[self.task if task is None else task]
