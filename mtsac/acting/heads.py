"""Action heads turn the actor network's outputs into decisions.

A decision has `size` numbers: an action that runs from -1 to 1, or the probability of each discrete action. Workers
run a head on numpy arrays, and the learner runs the same code on torch tensors.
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
    """SAC's head: a Gaussian that is squashed by a tanh."""

    def __init__(self, size: int) -> None:
        self.size = size

    @property
    def outputs(self) -> int:
        """How many numbers the actor network has to give."""
        return 2 * self.size

    def distribution(self, outputs: Array) -> tuple[Array, Array]:
        """Return the mean and the log of the standard deviation, before the tanh."""
        spread = (library_of(outputs).tanh(outputs[..., self.size :]) + 1) / 2
        return outputs[..., : self.size], MIN_LOG_STD + (MAX_LOG_STD - MIN_LOG_STD) * spread

    def greedy(self, outputs: Array) -> Array:
        """Return the decision without noise, which scores use."""
        return library_of(outputs).tanh(outputs[..., : self.size])

    def noise(self, rng: np.random.Generator, *rows: int) -> np.ndarray:
        """Draw the noise that `explore` and `at_random` take."""
        return rng.standard_normal((*rows, self.size), np.float32)

    def explore(self, outputs: np.ndarray, noise: np.ndarray) -> Array:
        """Return a sampled decision, for a training episode."""
        mean, log_std = self.distribution(outputs)
        return np.tanh(mean + np.exp(log_std) * noise)

    def at_random(self, noise: np.ndarray) -> Array:
        """Return a decision that is close to uniform, for the warm-up."""
        return np.tanh(0.9 * noise)

    def sample(self, outputs: Array, normal: Array) -> tuple[Array, Array]:
        """Return a differentiable decision for the learner, and each dimension's term of its log-probability."""
        mean, log_std = self.distribution(outputs)
        raw = mean + log_std.exp() * normal
        size = raw.abs()
        log_slope = 2 * (math.log(2) - size - (1 + (-2 * size).exp()).log())  # of tanh, in a form that cannot overflow
        return raw.tanh(), -normal.square() / 2 - log_std - _LOG_ROOT_TAU - log_slope

    def imitation_loss(self, outputs: Array, decisions: Array) -> Array:
        """Return the loss of imitating these decisions, for each dimension."""
        return (self.greedy(outputs) - decisions).square()


class Deterministic(TanhGaussian):
    """TD3's head: the tanh of the outputs. Collectors add Gaussian noise to the action."""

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
    """A3C's head: a plain Gaussian. Its actions are clipped only on their way to the task."""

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
    """The head of Discrete actions. The learner takes the whole distribution, so its expectations are exact."""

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
