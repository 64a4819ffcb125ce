"""Action heads turn the actor network's outputs into decisions.

A decision has `size` numbers: the probability of each option of each choice, and then the continuous dimensions, which
run from -1 to 1. Workers run a head on numpy arrays, and the learner runs the same code on torch tensors.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from mtsac.records.spec import PolicySpec
from mtsac.spaces.history import Array, library_of

MIN_LOG_STD, MAX_LOG_STD = -5.0, 2.0
_LOG_ROOT_TAU = math.log(2 * math.pi) / 2
_BASE_LOGIT = 2.5  # is added to the option that the base has chosen, so that an untrained policy keeps to it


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


class SampledChoice(Categorical):
    """One choice of a mixed action. The learner samples an option, since a critic takes the whole action as input."""

    def sample(self, outputs: Array, normal: Array) -> tuple[Array, Array]:
        """Return a one-hot option that has the gradient of the probabilities. `Nets.q` makes that gradient exact."""
        probs, entropy_terms = super().sample(outputs, normal)
        uniform = ((1 + (normal / math.sqrt(2)).erf()) / 2).clamp(1e-7, 1 - 1e-7)
        return self.greedy(outputs.detach() - (-uniform.log()).log()) + (probs - probs.detach()), entropy_terms


class Mixed(TanhGaussian):
    """The head of actions that have choices among their parts: one head for each choice, and then the continuous."""

    def __init__(self, option_counts: Sequence[int], continuous: TanhGaussian) -> None:
        super().__init__(sum(option_counts) + continuous.size)
        self._heads = [*map(SampledChoice, option_counts), *[continuous] * bool(continuous.size)]
        starts = list(itertools.accumulate(option_counts, initial=0))
        # Each head's columns, in the outputs and in a decision alike. The continuous head has all that are left.
        self._columns = list(map(slice, starts, [*starts[1:], None]))[: len(self._heads)]

    @property
    def outputs(self) -> int:
        return sum(head.outputs for head in self._heads)

    def distribution(self, outputs: Array) -> tuple[Array, Array]:
        return self._heads[-1].distribution(outputs[..., self._columns[-1]])

    def greedy(self, outputs: Array) -> Array:
        return _joined(self._each("greedy", outputs))

    def noise(self, rng: np.random.Generator, *rows: int) -> np.ndarray:
        return np.concatenate([head.noise(rng, *rows) for head in self._heads], axis=-1)

    def explore(self, outputs: np.ndarray, noise: np.ndarray) -> Array:
        return _joined(self._each("explore", outputs, noise))

    def at_random(self, noise: np.ndarray) -> Array:
        return _joined(self._each("at_random", noise))

    def sample(self, outputs: Array, normal: Array) -> tuple[Array, Array]:
        decisions, log_probs = zip(*self._each("sample", outputs, normal), strict=True)
        return _joined(decisions), _joined(log_probs)

    def log_prob_and_entropy(self, outputs: Array, decisions: Array) -> tuple[Array, Array]:
        log_probs, entropies = zip(*self._each("log_prob_and_entropy", outputs, decisions), strict=True)
        return _joined(log_probs), _joined(entropies)

    def imitation_loss(self, outputs: Array, decisions: Array) -> Array:
        return _joined(self._each("imitation_loss", outputs, decisions))

    def _each(self, method: str, *arrays: Array) -> list[Array]:
        """Call a method of each head, on that head's columns of the arrays."""
        pairs = zip(self._heads, self._columns, strict=True)
        return [getattr(head, method)(*(array[..., columns] for array in arrays)) for head, columns in pairs]


class Residual(TanhGaussian):
    """The head of a policy with a base. Its decisions are the combined ones, which the task executes.

    The `inner` head gives the *residual*: a change to each continuous dimension, as a share of the bound. A choice has
    no size to bound, so the base's option gets a higher logit instead. The outputs that this head takes come from
    `with_base`, and have the base's decision and the bound's share after the network's own outputs.
    """

    def __init__(self, inner: TanhGaussian, options: int, bound: float) -> None:
        super().__init__(inner.size)
        self._inner, self._options, self._bound = inner, options, bound

    @property
    def outputs(self) -> int:
        return self._inner.outputs

    def distribution(self, outputs: Array) -> tuple[Array, Array]:
        return self._inner.distribution(self._own(outputs))

    def greedy(self, outputs: Array) -> Array:
        return self._combine(self._inner.greedy(self._own(outputs)), outputs)

    def noise(self, rng: np.random.Generator, *rows: int) -> np.ndarray:
        return self._inner.noise(rng, *rows)

    def explore(self, outputs: np.ndarray, noise: np.ndarray) -> Array:
        return self._combine(self._inner.explore(self._own(outputs), noise), outputs)

    def sample(self, outputs: Array, normal: Array) -> tuple[Array, Array]:
        residual, log_probs = self._inner.sample(self._own(outputs), normal)
        return self._combine(residual, outputs), log_probs

    def imitation_loss(self, outputs: Array, decisions: Array) -> Array:
        options = self._options
        errors = (self.greedy(outputs) - decisions).square()[..., options:]
        return _joined([self._inner.imitation_loss(self._own(outputs), decisions)[..., :options], errors])

    def departure(self, outputs: Array) -> Array:
        """Return how far each dimension is from the base: the square of its residual, or of an option's own logit.

        A penalty on the chance of another option would drive that chance to 0, and the option would never be tried.
        """
        options = self._options
        residual = self._inner.greedy(self._own(outputs))[..., options:]
        return _joined([outputs[..., :options] / _BASE_LOGIT, residual]).square()

    def _own(self, outputs: Array) -> Array:
        """Return the inner head's outputs. While the share is 0, no other option than the base's can be chosen."""
        if not (options := self._options):
            return outputs[..., : self.outputs]
        base, share = outputs[..., self.outputs : self.outputs + options], outputs[..., -1:]
        logits = outputs[..., :options] + base * _BASE_LOGIT / share.clip(0.02, 1)
        return _joined([logits, outputs[..., options : self.outputs]])

    def _combine(self, residual: Array, outputs: Array) -> Array:
        options = self._options
        base, share = outputs[..., self.outputs + options : -1], outputs[..., -1:]
        continuous = (base + self._bound * share * residual[..., options:]).clip(-1, 1)
        return _joined([residual[..., :options], continuous]) if options else continuous


def with_base(outputs: Array, inputs: Array, share: Array, spec: PolicySpec) -> Array:
    """Add what a `Residual` head needs to the actor network's outputs. `share` is the tensor `residual_share`."""
    base = inputs[:, spec.inputs.base]
    return _joined([outputs, base, 0 * base[:, :1] + share])


def head_of(spec: PolicySpec) -> TanhGaussian:
    kinds = {"tanh_gaussian": TanhGaussian, "deterministic": Deterministic, "gaussian": Gaussian}
    option_counts = spec.spaces.option_counts
    head = kinds[spec.head](spec.action_size - sum(option_counts))
    if option_counts:
        head = Categorical(spec.action_size) if spec.spaces.choices else Mixed(option_counts, head)
    return Residual(head, sum(option_counts), spec.acting.residual) if spec.base else head


def _joined(arrays: Iterable[Array]) -> Array:
    pieces = list(arrays)
    return library_of(pieces[0]).concatenate(pieces, axis=-1)
