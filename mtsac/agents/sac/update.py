"""One round of SAC as a pure function: sampling, losses, Adam and targets, with no host synchronisation.

A round is `actor_every` critic updates, then one update of the actor, the temperatures and the targets.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from msgspec import Struct
from torch import Tensor
from torch.func import vmap

from mtsac.agents.sac.flat import FlatNetwork
from mtsac.core.settings import Config, Network
from mtsac.core.spec import PolicySpec
from mtsac.networks.building import build_network
from mtsac.policy.policy import gaussian, standardise

BETA_1, BETA_2 = 0.9, 0.999


class Blueprint(Struct, frozen=True):
    """All that the compiled code depends on. Settings that are only numbers come in as `Rates`."""

    network: Network
    tasks: int
    features: int
    actions: int
    normalize: bool
    replay_size: int
    batch_size: int
    actor_every: int
    twin_value: Literal["min", "mean"]
    critic_loss: Literal["mse", "huber"]
    max_grad_norm: float | None
    temperature_weights: bool
    low_precision: bool = False

    @classmethod
    def of(cls, config: Config, spec: PolicySpec) -> "Blueprint":
        from_sac = {name: getattr(config.sac, name) for name in cls.__struct_fields__ if hasattr(config.sac, name)}
        return cls(
            spec.network, len(config.tasks), spec.feature_size, spec.action_size, spec.acting.normalize, **from_sac
        )

    @property
    def row(self) -> list[int]:
        """The widths in a replay row: features, action, reward, discount, next features."""
        return [self.features, self.actions, 1, 1, self.features]


class State(NamedTuple):
    """What is trained is stacked with its Adam moments: [value, mean, square]."""

    actor: Tensor  # [3, weights]
    critics: Tensor  # [3, 2, weights]
    log_temperature: Tensor  # [3, tasks]
    targets: Tensor  # [2, weights]
    decay: Tensor  # [2, 2]: Adam's betas to the power of the steps taken, by the critics and by the rest
    report: Tensor  # the latest values of REPORTED


REPORTED = ("critic_loss", "actor_loss", "q", "entropy")


class Data(NamedTuple):
    rows: Tensor  # [tasks, replay_size, row]
    sizes: Tensor  # [tasks]
    cumulative_shares: Tensor  # [tasks]
    mean: Tensor  # [tasks, features]
    scale: Tensor  # [tasks, features]
    reward_scale: Tensor  # [tasks]


class Noise(NamedTuple):
    uniform: Tensor  # [actor_every, batch + 1]
    normal: Tensor  # [actor_every + 1, batch, actions]


class Rates(NamedTuple):
    actor: Tensor | float
    critic: Tensor | float
    temperature: Tensor | float
    tau: Tensor | float
    target_entropy: Tensor | float


class Batch(NamedTuple):
    task: Tensor
    features: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor  # of the bootstrap: zero after a terminal step, and not after a truncated one
    next_features: Tensor


class SacUpdate:
    def __init__(self, blueprint: Blueprint, seed: int = 0) -> None:
        self.blueprint = b = blueprint
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.actor = FlatNetwork(build_network(b.network, b.features, 2 * b.actions, b.tasks), b.low_precision)
            self._twins = [
                FlatNetwork(build_network(b.network, b.features + b.actions, 1, b.tasks, critic=True), b.low_precision)
                for _ in range(2)
            ]

    def initial_state(self, temperature: float) -> State:
        critics = torch.stack([twin.vector() for twin in self._twins])
        trained = (self.actor.vector(), critics, torch.full((self.blueprint.tasks,), math.log(temperature)))
        actor, with_moments, log_temperature = (torch.stack([value, 0 * value, 0 * value]) for value in trained)
        return State(actor, with_moments, log_temperature, critics, torch.ones(2, 2), torch.zeros(len(REPORTED)))

    def empty_inputs(self, device: torch.device) -> tuple[Data, Noise, Tensor]:
        b = self.blueprint
        with device:
            per_feature, per_task = torch.ones(b.tasks, b.features), torch.ones(b.tasks)
            rows = torch.empty(b.tasks, b.replay_size, sum(b.row))  # takes memory only as it fills
            data = Data(rows, 0 * per_task.long(), per_task.clone(), 0 * per_feature, per_feature, per_task)
            normal = torch.zeros(b.actor_every + 1, b.batch_size, b.actions)
            return data, Noise(torch.zeros(b.actor_every, b.batch_size + 1), normal), torch.zeros(len(Rates._fields))

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """The flat form that compilers take: state, data, noise and rates in; state out."""
        state, rest = State(*tensors[: len(State._fields)]), tensors[len(State._fields) :]
        return tuple(self.round(state, Data(*rest[:-3]), Noise(*rest[-3:-1]), Rates(*rest[-1].unbind())))

    def traced(self, example: Sequence[Tensor]) -> torch.fx.GraphModule:
        """The same function as one graph, gradients included, for a compiler to take whole."""
        from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

        return make_fx(self, tracing_mode="fake", _allow_non_fake_inputs=True)(*example)

    def round(self, state: State, data: Data, noise: Noise, rates: Rates) -> State:
        b = self.blueprint
        everything = self.sample(data, noise.uniform)
        returns = self.returns(state, everything, noise.normal[:-1].flatten(0, 1)).chunk(b.actor_every)
        batches = [Batch(*parts) for parts in zip(*(column.chunk(b.actor_every) for column in everything), strict=True)]
        temperature = state.log_temperature[0].exp()
        weights = loss_weights(state.log_temperature[0]) if b.temperature_weights else None

        critics, critic_decay, decay = state.critics, state.decay[0], decayed(state.decay[1])
        for batch, target in zip(batches, returns, strict=True):
            gradient, critic_loss = differentiate(self.critic_loss, critics[0], batch, target, weights)
            critic_decay = decayed(critic_decay)
            critics = adam(critics, self.clip(gradient), critic_decay, rates.critic)

        gradient, actor_loss, log_prob = differentiate(
            self.actor_loss, state.actor[0], critics[0], batch, temperature, noise.normal[-1], weights
        )
        actor = adam(state.actor, self.clip(gradient), decay, rates.actor)

        entropy_gap = log_prob + rates.target_entropy * b.actions
        gradient, _ = differentiate(lambda logs: -(logs[batch.task] * entropy_gap).mean(), state.log_temperature[0])
        log_temperature = adam(state.log_temperature, gradient, decay, rates.temperature)

        targets = critics[0] + (state.targets - critics[0]) * (1 - rates.tau) ** b.actor_every
        report = torch.stack([critic_loss, actor_loss, target.mean(), -log_prob.mean() / b.actions])
        return State(actor, critics, log_temperature, targets, torch.stack([critic_decay, decay]), report)

    def sample(self, data: Data, uniform: Tensor) -> Batch:
        """The round's batches, end to end. Evenly spaced draws give each task its share of each, to within one row."""
        b = self.blueprint
        places = ((torch.arange(b.batch_size, device=uniform.device) + uniform[:, :1]) / b.batch_size).clamp(
            max=1 - 1e-6
        )
        task = (places.flatten()[:, None] >= data.cumulative_shares).sum(1)
        sizes = data.sizes[task]
        index = torch.minimum((uniform[:, 1:].flatten() * sizes).long(), sizes - 1)
        features, action, reward, discount, next_features = torch.split(data.rows[task, index], b.row, dim=1)
        if b.normalize:
            features, next_features = (
                standardise(x, data.mean[task], data.scale[task]) for x in (features, next_features)
            )
        return Batch(task, features, action, reward[:, 0] * data.reward_scale[task], discount[:, 0], next_features)

    def returns(self, state: State, batch: Batch, noise: Tensor) -> Tensor:
        action, log_prob = self.act(state.actor[0], batch.next_features, batch.task, noise)
        value = self.combine(self.q(state.targets, batch.next_features, action, batch.task))
        return batch.reward + batch.discount * (value - state.log_temperature[0].exp()[batch.task] * log_prob)

    def critic_loss(self, critics: Tensor, batch: Batch, target: Tensor, weights: Tensor | None) -> Tensor:
        error = (self.q(critics, batch.features, batch.action, batch.task) - target).abs()
        near = error.clamp(max=1.0) if self.blueprint.critic_loss == "huber" else error
        return weighted_mean((near * (error - near / 2)).sum(0), weights, batch.task)

    def actor_loss(
        self, actor: Tensor, critics: Tensor, batch: Batch, temperature: Tensor, noise: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        action, log_prob = self.act(actor, batch.features, batch.task, noise)
        value = self.combine(self.q(critics, batch.features, action, batch.task))
        return weighted_mean(temperature[batch.task] * log_prob - value, weights, batch.task), log_prob

    def act(self, actor: Tensor, features: Tensor, task: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = gaussian(self.actor(actor, features, task))
        raw = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - raw - F.softplus(-2 * raw))  # of tanh, in a form that does not overflow
        return raw.tanh(), (-noise.square() / 2 - log_std - math.log(2 * math.pi) / 2 - log_slope).sum(1)

    def q(self, critics: Tensor, features: Tensor, action: Tensor, task: Tensor) -> Tensor:
        """[2, batch]"""
        # A copy for each, or vmap lays the first layer out transposed, which slows all that follows it.
        inputs = torch.cat([features, action], 1).expand(2, -1, -1)
        both: Tensor = vmap(self._twins[0], in_dims=(0, 0, None))(critics, inputs, task)
        return both[..., 0]

    def combine(self, q: Tensor) -> Tensor:
        return q.mean(0) if self.blueprint.twin_value == "mean" else torch.minimum(q[0], q[1])

    def clip(self, gradient: Tensor) -> Tensor:
        if (limit := self.blueprint.max_grad_norm) is None:
            return gradient
        return gradient * (limit / (gradient.square().sum(-1, keepdim=True).sqrt() + 1e-6)).clamp(max=1.0)


def differentiate(loss: Callable[..., Any], weights: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """The gradient, then what `loss` returns. `torch.func.grad` would do, but takes seconds to import its parts."""
    with torch.enable_grad():
        result = loss(weights := weights.detach().requires_grad_(), *rest)
        values = result if isinstance(result, tuple) else (result,)
        return *torch.autograd.grad(values[0], weights), *(value.detach() for value in values)


def loss_weights(log_temperature: Tensor) -> Tensor:
    """Soft Modularization's, as in its authors' code."""
    return len(log_temperature) * (-log_temperature).softmax(0)


def weighted_mean(losses: Tensor, weights: Tensor | None, task: Tensor) -> Tensor:
    return (losses if weights is None else losses * weights[task]).mean()


def decayed(decay: Tensor) -> Tensor:
    # A running product, because the compiler would work a power out again for every weight.
    return flushed(torch.stack([decay[0] * BETA_1, decay[1] * BETA_2]))


def flushed(x: Tensor) -> Tensor:
    """Subnormal numbers, which the moments of unused weights decay into, slow a CPU many times over."""
    return torch.where(x.abs() < 1e-30, 0.0, x)


def adam(trained: Tensor, gradient: Tensor, decay: Tensor, learning_rate: Tensor | float) -> Tensor:
    value, mean, square = trained.unbind()
    mean = flushed(BETA_1 * mean + (1 - BETA_1) * gradient)
    square = flushed(BETA_2 * square + (1 - BETA_2) * gradient.square())
    step = learning_rate / (1 - decay[0]) * mean / ((square / (1 - decay[1])).sqrt() + 1e-8)
    return torch.stack([value - step, mean, square])
