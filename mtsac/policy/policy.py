"""A policy: one snapshot, ready to act."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from mtsac.core import privacy
from mtsac.core.features import Floats
from mtsac.core.settings import Network
from mtsac.core.snapshot import Snapshot, digest_of
from mtsac.core.structure import members
from mtsac.errors import InputError, suggest
from mtsac.networks.building import plain_torch
from mtsac.policy.model import CLIP, MAX_LOG_STD, MIN_LOG_STD, Model

_FEW_ROWS = 12  # up to here, numpy a row at a time is faster than torch on all at once


class Policy:
    """Public: `episode`, `batch`, `tasks`, `version` and `digest`."""

    def __init__(self, snapshot: Snapshot, network: Network | None = None) -> None:
        """`network` has the settings that the snapshot withholds, if any."""
        self.spec = spec = snapshot.spec
        if network:
            self.spec = replace(spec, network=privacy.restore(spec.network, network))
        self.model = Model(self.spec)
        self._spec_json = snapshot.spec_json
        bounds = [(np.array(task.low), np.array(task.high or task.low)) for task in self.spec.spaces.tasks]
        self._ranges = [(low, high, (high + low) / 2, (high - low) / 2) for low, high in bounds]
        self._action_shapes = [self.spec.spaces.of(task).action_shape for task in range(len(bounds))]
        self._one_row = self.model.actor.in_numpy() if self.spec.acts_in_numpy else None  # type: ignore[operator]
        self._mean, self._scale = self.model.task_mean.numpy(), self.model.task_scale.numpy()
        self.load(snapshot)

    def __reduce__(self) -> tuple[Any, ...]:
        """So that a copy, or a pickle, has views of its own weights."""
        return Policy, (Snapshot(self.version, self.digest, self._spec_json, self.model.tensors()), self.spec.network)

    @property
    def tasks(self) -> tuple[str, ...]:
        return self.spec.task_names

    @property
    def digest(self) -> str:
        """Of the weights that are loaded now, not of those that were sent."""
        return digest_of(self._spec_json, self.model.tensors())

    def load(self, snapshot: Snapshot) -> None:
        """Move to another version from the same run."""
        self.model.load(snapshot.tensors)
        self.version = snapshot.version

    def episode(self, task: str) -> Callable[[Any], Any]:
        """Return `act(observation)` for one episode: call it at every step, with the raw observation."""
        index, repeat = self.task_index(task), self.spec.acting.action_repeat
        observe = self.spec.features(index)
        steps = 0
        held: Any = None

        def act(observation: Any) -> Any:
            nonlocal steps, held
            if steps % repeat == 0:
                # Always a batch of one: other shapes round differently.
                held = self.to_env(index, self.decide(observe(observation)[None], [index])[0])
            steps += 1
            return held.copy() if isinstance(held, np.ndarray) else held

        return act

    def at_random(self, task: str, seed: int) -> Callable[[Any], Any]:
        """As `episode`, with uniform actions that no weight has a part in."""
        index, choices, rng = self.task_index(task), self.spec.spaces.choices, np.random.default_rng(seed)
        size = self.spec.action_size
        return lambda _: self.to_env(index, rng.integers(choices) if choices else rng.uniform(-1, 1, size))

    def batch(self, tasks: Sequence[str], *, stochastic: bool = False, seed: int | None = None) -> Callable[..., Any]:
        """Return `act(observations, starts=None)` for a vector environment, whose i-th member has task `tasks[i]`.

        `starts` is true for each observation that is the first of an episode. Those of the first call all are.
        """
        indices, repeat = [self.task_index(task) for task in tasks], self.spec.acting.action_repeat
        rng = np.random.default_rng(seed) if stochastic else None
        observers, steps = [self.spec.features(index) for index in indices], np.zeros(len(tasks), int)
        held: list[Any] = [None] * len(tasks)

        def act(observations: Any, starts: Any = None) -> Any:
            observations = members(self.spec.spaces.of(indices[0]).structure, observations)
            if len(observations) != len(tasks):
                raise ValueError(
                    f"expected {len(tasks)} observations, one for each of `tasks`, not {len(observations)}"
                )
            for row in () if starts is None else np.flatnonzero(starts).tolist():
                observers[row], steps[row] = self.spec.features(indices[row]), 0
            if due := np.flatnonzero(steps % repeat == 0).tolist():
                features = np.array([observers[row](observations[row]) for row in due])
                for row, decision in zip(due, self.decide(features, [indices[row] for row in due], rng), strict=True):
                    held[row] = self.to_env(indices[row], decision)
            steps[:] += 1
            return np.array(held) if len({np.shape(one) for one in held}) == 1 else list(held)

        return act

    def task_index(self, task: str) -> int:
        if task not in self.tasks:
            known = ", ".join(self.tasks)
            raise InputError(f"this policy has no task '{task}'.{suggest(task, self.tasks)} It has: {known}.")
        return self.tasks.index(task)

    def decide(self, features: Floats, tasks: list[int], rng: np.random.Generator | None = None) -> Any:
        """Decisions for a batch: sampled with `rng`, and deterministic without."""
        if self.spec.spaces.choices:
            outputs = self._outputs(features, tasks)
            logits = outputs + (rng.gumbel(size=outputs.shape) if rng else 0)
            return np.where(np.isfinite(logits).all(1), logits.argmax(1), np.nan)
        if rng:
            mean, spread = self.gaussian(features, tasks)
            raw = mean + spread * rng.standard_normal(mean.shape, dtype=np.float32)
        else:
            raw = self._outputs(features, tasks)[:, : self.spec.action_size]
        if not self.spec.squashed:
            return raw
        return np.tanh(raw) if self._one_row else torch.from_numpy(raw).tanh().numpy()

    def gaussian(self, features: Floats, tasks: list[int]) -> tuple[Floats, Floats]:
        """The mean and standard deviation for a batch, before any tanh."""
        outputs, size = self._outputs(features, tasks), self.spec.action_size
        return outputs[:, :size], np.exp(self._log_std(outputs[:, size:]))

    def to_env(self, task: int, decision: Any) -> Any:
        """A decision as the task's own action."""
        low, high, centre, radius = self._ranges[task]
        if self.spec.spaces.choices:
            return int(low[0] + decision) if np.isfinite(decision) else np.nan
        action = np.minimum(np.maximum(centre + radius * decision[: len(low)], low), high)
        return action.astype(self.spec.spaces.tasks[task].dtype).reshape(self._action_shapes[task])

    def _outputs(self, features: Floats, tasks: list[int]) -> np.ndarray:
        if self._one_row is None or len(tasks) > _FEW_ROWS:
            with torch.inference_mode(), plain_torch():
                outputs: np.ndarray = self.model(torch.from_numpy(features), torch.tensor(tasks)).numpy()
            return outputs
        rows = []
        for row, task in zip(features, tasks, strict=True):
            if self.spec.acting.normalize:
                row = np.minimum(np.maximum((row - self._mean[task]) * self._scale[task], -CLIP), CLIP)
            rows.append(self._one_row(row, task))
        return np.array(rows)

    def _log_std(self, spread: np.ndarray) -> np.ndarray:
        """As the learners have it, in `policy/model.py`."""
        if not self.spec.squashed:
            return spread.clip(MIN_LOG_STD, MAX_LOG_STD)
        log_std: np.ndarray = MIN_LOG_STD + (MAX_LOG_STD - MIN_LOG_STD) * (np.tanh(spread) + 1) / 2
        return log_std
