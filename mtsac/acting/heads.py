"""From an actor's outputs to decisions. Workers run these on numpy's arrays, and the learner on torch's tensors.

A decision has `size` numbers: an action that runs from -1 to 1, or the probability of each discrete one.
"""

import math
import sys
from typing import Any

import numpy as np

from mtsac.records.spec import PolicySpec

MIN_LOG_STD, MAX_LOG_STD = -5.0, 2.0
_LOG_ROOT_TAU = math.log(2 * math.pi) / 2
Array = Any


def library_of(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


class TanhGaussian:
    """SAC's."""

    def __init__(self, size: int) -> None:
        self.size = size

    @property
    def outputs(self) -> int:
        return 2 * self.size

    def distribution(self, outputs: Array) -> tuple[Array, Array]:
        """The mean and the log-deviation, before the tanh."""
        spread = (library_of(outputs).tanh(outputs[..., self.size :]) + 1) / 2
        return outputs[..., : self.size], MIN_LOG_STD + (MAX_LOG_STD - MIN_LOG_STD) * spread

    def greedy(self, outputs: Array) -> Array:
        return library_of(outputs).tanh(outputs[..., : self.size])

    def noise(self, rng: np.random.Generator, *rows: int) -> np.ndarray:
        return rng.standard_normal((*rows, self.size), np.float32)

    def explore(self, outputs: np.ndarray, noise: np.ndarray) -> Array:
        mean, log_std = self.distribution(outputs)
        return np.tanh(mean + np.exp(log_std) * noise)

    def at_random(self, noise: np.ndarray) -> Array:
        return np.tanh(0.9 * noise)  # which is close to uniform

    def sample(self, outputs: Array, normal: Array) -> tuple[Array, Array]:
        """For the learner: a differentiable decision, and each of its numbers' share in the log-probability."""
        mean, log_std = self.distribution(outputs)
        raw = mean + log_std.exp() * normal
        size = raw.abs()
        log_slope = 2 * (math.log(2) - size - (1 + (-2 * size).exp()).log())  # of tanh, in a form that cannot overflow
        return raw.tanh(), -normal.square() / 2 - log_std - _LOG_ROOT_TAU - log_slope

    def imitation_loss(self, outputs: Array, decisions: Array) -> Array:
        """For each of a decision's numbers."""
        return (self.greedy(outputs) - decisions).square()


class Deterministic(TanhGaussian):
    """TD3's. Collectors add noise to the action."""

    _EXPLORATION = 0.2

    @property
    def outputs(self) -> int:
        return self.size

    def distribution(self, outputs: Array) -> tuple[Array, Array]:
        return outputs, 0 * outputs + MIN_LOG_STD

    def explore(self, outputs: np.ndarray, noise: np.ndarray) -> Array:
        return np.clip(np.tanh(outputs) + self._EXPLORATION * noise, -1, 1)

    def sample(self, outputs: Array, normal: Array) -> tuple[Array, Array]:
        return outputs.tanh(), 0 * normal


class Gaussian(TanhGaussian):
    """A3C's, whose actions are clipped only on their way to the task."""

    def distribution(self, outputs: Array) -> tuple[Array, Array]:
        return outputs[..., : self.size], outputs[..., self.size :].clip(MIN_LOG_STD, MAX_LOG_STD)

    def greedy(self, outputs: Array) -> Array:
        return outputs[..., : self.size]

    def explore(self, outputs: np.ndarray, noise: np.ndarray) -> Array:
        mean, log_std = self.distribution(outputs)
        return mean + np.exp(log_std) * noise

    def log_prob_and_entropy(self, outputs: Array, decisions: Array) -> tuple[Array, Array]:
        mean, log_std = self.distribution(outputs)
        log_width = log_std + _LOG_ROOT_TAU
        return -((decisions - mean) / log_std.exp()).square() / 2 - log_width, log_width + 0.5


class Categorical(Deterministic):
    """The learner's decision is the whole distribution, so that what it computes from one is an exact expectation."""

    def distribution(self, outputs: Array) -> tuple[Array, Array]:
        raise TypeError("Discrete actions have no mean and deviation: `nets.act` gives their probabilities")

    def greedy(self, outputs: Array) -> Array:
        one_hot = library_of(outputs).arange(self.size) == outputs.argmax(-1)[..., None]
        return one_hot + 0 * outputs  # outputs that are not finite stay so

    def noise(self, rng: np.random.Generator, *rows: int) -> np.ndarray:
        return rng.gumbel(size=(*rows, self.size)).astype(np.float32)

    def explore(self, outputs: np.ndarray, noise: np.ndarray) -> Array:
        return self.greedy(outputs + noise)

    def at_random(self, noise: np.ndarray) -> Array:
        return self.greedy(noise)

    def sample(self, outputs: Array, normal: Array) -> tuple[Array, Array]:
        log_probs = outputs.log_softmax(-1)
        return log_probs.exp(), log_probs.exp() * log_probs

    def log_prob_and_entropy(self, outputs: Array, decisions: Array) -> tuple[Array, Array]:
        log_probs = outputs.log_softmax(-1)
        return decisions * log_probs, -log_probs.exp() * log_probs

    def imitation_loss(self, outputs: Array, decisions: Array) -> Array:
        return -decisions * outputs.log_softmax(-1)


def head_of(spec: PolicySpec) -> TanhGaussian:
    kinds = {"tanh_gaussian": TanhGaussian, "deterministic": Deterministic, "gaussian": Gaussian}
    return (Categorical if spec.spaces.choices else kinds[spec.head])(spec.action_size)
