"""A policy is one snapshot of the weights, loaded and ready to act."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from mtsac.acting import in_numpy
from mtsac.acting.actor import PolicyActor
from mtsac.acting.exploration import Explorer
from mtsac.acting.heads import head_of
from mtsac.errors import InputError, suggest
from mtsac.records.snapshot import Snapshot, Tensors, copy_into, digest_of
from mtsac.settings import privacy
from mtsac.settings.schema import Config, NetworkSettings
from mtsac.spaces.features import Floats, standardise

if TYPE_CHECKING:
    from mtsac.acting.model import Model


class Policy:
    """Acts in the tasks that it was trained on.

    Users call `episode`, `batch` and `images`, and read `tasks`, `version` and `digest`. The rest is internal.
    """

    def __init__(self, snapshot: Snapshot, network: NetworkSettings | None = None) -> None:
        """Load a snapshot. `network` supplies any private network settings, which a snapshot leaves out."""
        self.spec = spec = snapshot.spec
        if network:
            self.spec = replace(spec, network=privacy.restore(spec.network, network))
        self.head, self.version, self.spec_json = head_of(spec), snapshot.version, snapshot.spec_json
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
        """Rebuild a copy or a pickle from the tensors, so that its numpy network views its own weights."""
        return Policy, (Snapshot(self.version, self.digest, self.spec_json, self.tensors), self.spec.network)

    @property
    def tasks(self) -> tuple[str, ...]:
        return self.spec.task_names

    @property
    def digest(self) -> str:
        """The digest of the weights that are loaded now. It is computed anew, and not taken from the snapshot."""
        return digest_of(self.spec_json, self.tensors)

    def load(self, snapshot: Snapshot) -> None:
        """Move to another version from the same run."""
        copy_into(self.tensors, snapshot.tensors)
        self.version = snapshot.version

    def episode(self, task: str) -> Callable[[Any], Any]:
        """Return `act(observation)` for one episode. Call it at every step, with the task's raw observation."""
        actor, is_discrete = PolicyActor(self, [self.task_index(task)]), bool(self.spec.spaces.choices)

        def act(observation: Any) -> Any:
            action = actor.act([observation])[0]
            if is_discrete:
                return int(action) if actor.find_broken() is None else math.nan
            return action.copy()

        return act

    def batch(self, tasks: Sequence[str], *, stochastic: bool = False, seed: int | None = None) -> Callable[..., Any]:
        """Return `act(observations, starts=None)` for a vector environment whose i-th sub-environment has `tasks[i]`.

        `starts` is true for each observation that is the first of an episode. In the first call, all are.
        """
        explorer = Explorer(len(tasks), self.head, np.random.default_rng(seed)) if stochastic else None
        actor = PolicyActor(self, list(map(self.task_index, tasks)), explorer)
        reader = self.spec.reader(int(actor.tasks[0]), only_actor=True)

        def act(observations: Any, starts: Any = None) -> Any:
            observations, count = reader.as_list_or_batch(observations)
            if count != len(tasks):
                raise ValueError(f"expected {len(tasks)} observations, one for each of `tasks`, not {count}")
            actions = actor.act(observations, None if starts is None else np.asarray(starts, bool))
            if self.spec.spaces.choices and (broken := actor.find_broken()) is not None:
                return np.where(broken, math.nan, actions)
            is_ragged = isinstance(actions, list) and len({np.shape(action) for action in actions}) > 1
            return [action.copy() for action in actions] if is_ragged else np.array(actions)

        return act

    def images(self, task: str, observation: Any) -> dict[str, np.ndarray]:
        """Return the observation's images by name, as the policy sees them: [height, width, channels]."""
        index, layout = self.task_index(task), self.spec.layout
        (row,) = self.spec.reader(index, only_actor=True).read_starts([observation])
        return {
            field.name: np.rint(255 * row[field.columns]).astype(np.uint8).reshape(field.image_format.shape)
            for field in layout.actor
            if field.image_format and field.name in layout.places(index)
        }

    def task_index(self, task: str) -> int:
        """Return the index of the head that acts in this task."""
        if task not in self.tasks:
            known = ", ".join(self.tasks)
            raise InputError(f"this policy has no task '{task}'.{suggest(task, self.tasks)} It has: {known}.")
        return self.spec.head_index(task)

    def decide(self, features: Floats, tasks: list[int], rng: np.random.Generator | None = None) -> Any:
        """Return a decision for each row of features. It is sampled with `rng`, and deterministic without."""
        outputs = self.outputs(features, tasks)
        return self.head.explore(outputs, self.head.noise(rng, len(tasks))) if rng else self.head.greedy(outputs)

    def to_env(self, task: int, decision: Any) -> Any:
        """Return a decision as the task's own action."""
        action = self.spec.action_format(task).to_actions(np.asarray(decision)[None])[0]
        return int(action) if self.spec.spaces.choices else action

    def outputs(self, features: Floats, tasks: list[int] | int) -> np.ndarray:
        """Run the actor network. `tasks` has the task of each row, or is one task for all rows."""
        if self._in_numpy is None:
            return self.model.in_numpy(features, [tasks] * len(features) if isinstance(tasks, int) else tasks)
        features = features[:, : self.spec.layout.actor_number_size]
        if self.spec.acting.normalize:
            rows = tasks[0] if isinstance(tasks, list) and len(tasks) == 1 else tasks  # one row needs no copy
            features = standardise(features, self.tensors["task_mean"][rows], self.tensors["task_scale"][rows])
        return self._in_numpy(features, tasks)


def load(policy: Policy | None, snapshot: Snapshot | None, config: Config) -> Policy:
    """Bring a worker's policy to the snapshot's version, and return it."""
    assert snapshot is not None, "work comes with weights, unless the worker holds them"
    if policy is None or policy.spec_json != snapshot.spec_json:  # as after a version that an earlier release stored
        return Policy(snapshot, config.network)
    if policy.version != snapshot.version:
        policy.load(snapshot)
    return policy
