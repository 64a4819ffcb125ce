"""A policy: one snapshot, ready to act."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from mtsac.acting import in_numpy
from mtsac.acting.heads import head_of
from mtsac.errors import InputError, suggest
from mtsac.records.snapshot import Snapshot, Tensors, copy_into, digest_of
from mtsac.settings import privacy
from mtsac.settings.schema import Config, NetworkSettings
from mtsac.spaces.features import Floats, standardise

if TYPE_CHECKING:
    from mtsac.acting.model import Model


_STATISTICS = "task_mean", "task_scale"


class Policy:
    """Public: `episode`, `batch`, `images`, `tasks`, `version` and `digest`."""

    def __init__(self, snapshot: Snapshot, network: NetworkSettings | None = None) -> None:
        """`network` has the settings that the snapshot withholds, if any."""
        self.spec = spec = snapshot.spec
        if network:
            self.spec = replace(spec, network=privacy.restore(spec.network, network))
        self.head, self.version, self.spec_json = head_of(spec), snapshot.version, snapshot.spec_json
        bounds = [(np.array(task.low), np.array(task.high or task.low)) for task in self.spec.spaces.tasks]
        self._ranges = [(low, high, (high + low) / 2, (high - low) / 2) for low, high in bounds]
        self._action_shapes = [self.spec.spaces.of(task).action_shape for task in range(len(bounds))]
        self._use({name: array.copy() for name, array in snapshot.tensors.items()})
        if self._in_numpy is None:
            self.model.eval()  # built now, so that weights that do not fit it are refused

    @functools.cached_property
    def model(self) -> "Model":
        """The networks in torch, which the default ones do not need for acting."""
        from mtsac.acting.model import Model

        model = Model(self.spec)
        model.load(self.tensors)
        self._use(model.tensors())
        return model

    def _use(self, tensors: Tensors) -> None:
        self.tensors, self._in_numpy = tensors, in_numpy.actor(tensors, self.spec)

    def __reduce__(self) -> tuple[Any, ...]:
        """So that a copy, or a pickle, has views of its own weights."""
        return Policy, (Snapshot(self.version, self.digest, self.spec_json, self.tensors), self.spec.network)

    @property
    def tasks(self) -> tuple[str, ...]:
        return self.spec.task_names

    @property
    def digest(self) -> str:
        """Of the weights that are loaded now, not of those that were sent."""
        return digest_of(self.spec_json, self.tensors)

    def load(self, snapshot: Snapshot) -> None:
        """Move to another version from the same run."""
        copy_into(self.tensors, snapshot.tensors)
        self.version = snapshot.version

    def episode(self, task: str) -> Callable[[Any], Any]:
        """Return `act(observation)` for one episode: call it at every step, with the raw observation."""
        index, repeat = self.task_index(task), self.spec.acting.action_repeat
        observe = self.spec.features(index, only_seen=True)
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
        index, rng = self.task_index(task), np.random.default_rng(seed)
        return lambda _: self.to_env(index, rng.uniform(-1, 1, self.head.size))

    def batch(self, tasks: Sequence[str], *, stochastic: bool = False, seed: int | None = None) -> Callable[..., Any]:
        """Return `act(observations, starts=None)` for a vector environment, whose i-th member has task `tasks[i]`.

        `starts` is true for each observation that is the first of an episode. Those of the first call all are.
        """
        from mtsac.spaces.structure import members  # loads Gymnasium

        indices, repeat = [self.task_index(task) for task in tasks], self.spec.acting.action_repeat
        rng = np.random.default_rng(seed) if stochastic else None
        observers, steps = [self.spec.features(index, only_seen=True) for index in indices], np.zeros(len(tasks), int)
        held: list[Any] = [None] * len(tasks)

        def act(observations: Any, starts: Any = None) -> Any:
            observations = members(self.spec.spaces.of(indices[0]).structure, observations)
            if len(observations) != len(tasks):
                raise ValueError(
                    f"expected {len(tasks)} observations, one for each of `tasks`, not {len(observations)}"
                )
            for row in () if starts is None else np.flatnonzero(starts).tolist():
                observers[row], steps[row] = self.spec.features(indices[row], only_seen=True), 0
            if due := np.flatnonzero(steps % repeat == 0).tolist():
                features = np.array([observers[row](observations[row]) for row in due])
                for row, decision in zip(due, self.decide(features, [indices[row] for row in due], rng), strict=True):
                    held[row] = self.to_env(indices[row], decision)
            steps[:] += 1
            return np.array(held) if len({np.shape(one) for one in held}) == 1 else list(held)

        return act

    def images(self, task: str, observation: Any) -> dict[str, np.ndarray]:
        """Those of the observation, as the policy sees them: [height, width, channels], by name."""
        index, layout = self.task_index(task), self.spec.layout
        row, present = layout.features(index, layout.actor)(observation), layout.places(index)
        return {
            slot.name: np.rint(255 * row[slot.columns]).astype(np.uint8).reshape(slot.image_format.shape)
            for slot in layout.actor
            if slot.image_format and slot.name in present
        }

    def task_index(self, task: str) -> int:
        if task not in self.tasks:
            known = ", ".join(self.tasks)
            raise InputError(f"this policy has no task '{task}'.{suggest(task, self.tasks)} It has: {known}.")
        return self.spec.head_index(task)

    def decide(self, features: Floats, tasks: list[int], rng: np.random.Generator | None = None) -> Any:
        """Decisions for a batch: sampled with `rng`, and deterministic without."""
        outputs = self.outputs(features, tasks)
        return self.head.explore(outputs, self.head.noise(rng, len(tasks))) if rng else self.head.greedy(outputs)

    def to_env(self, task: int, decision: Any) -> Any:
        """A decision as the task's own action."""
        low, high, centre, radius = self._ranges[task]
        if self.spec.spaces.choices:
            return int(low[0] + decision.argmax()) if np.isfinite(decision).all() else np.nan
        action = np.minimum(np.maximum(centre + radius * decision[: len(low)], low), high)
        return action.astype(self.spec.spaces.tasks[task].dtype).reshape(self._action_shapes[task])

    def to_members(self, task: int, decisions: np.ndarray) -> np.ndarray:
        """As `to_env`, for rows. What is not finite gives some valid action."""
        low, high, centre, radius = self._ranges[task]
        if self.spec.spaces.choices:
            return np.asarray(int(low[0]) + decisions.argmax(1))
        actions: np.ndarray = np.fmin(np.fmax(centre + radius * decisions[:, : len(low)], low), high)
        return actions.astype(self.spec.spaces.tasks[task].dtype).reshape(-1, *self._action_shapes[task])

    def outputs(self, features: Floats, tasks: list[int] | int) -> np.ndarray:
        """`tasks` are those of the rows, or one for all."""
        if self._in_numpy is None:
            return self.model.in_numpy(features, [tasks] * len(features) if isinstance(tasks, int) else tasks)
        features = features[:, : self.spec.layout.actor_number_size]
        if self.spec.acting.normalize:
            features = standardise(features, *(self.tensors[name].take(tasks, 0) for name in _STATISTICS))
        return self._in_numpy(features, tasks)


def load(policy: Policy | None, snapshot: Snapshot | None, config: Config) -> Policy:
    """A worker's policy, at the version that its work is for."""
    assert snapshot is not None, "work comes with weights, unless the worker holds them"
    if policy is None or policy.spec_json != snapshot.spec_json:  # as between a release's version and today's
        return Policy(snapshot, config.network)
    if policy.version != snapshot.version:
        policy.load(snapshot)
    return policy
