"""A policy is one snapshot of the weights, loaded and ready to act."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec.structs import replace

from mtsac.acting import in_numpy
from mtsac.acting.actor import PolicyActor
from mtsac.acting.controllers import NO_CONTROLLERS, Controllers
from mtsac.acting.exploration import Explorer
from mtsac.acting.heads import head_of, with_base
from mtsac.errors import InputError, suggest
from mtsac.records.snapshot import Snapshot, Tensors, copy_into, digest_of
from mtsac.records.spec import RESIDUAL_SHARE
from mtsac.settings import privacy
from mtsac.settings.schema import GIVEN, NetworkSettings
from mtsac.spaces.features import Floats, standardise

if TYPE_CHECKING:
    from mtsac.acting.model import Model


class Policy:
    """Acts in the tasks that it was trained on.

    Users call `episode`, `batch` and `images`, and read `tasks`, `version` and `digest`. The rest is internal.
    """

    def __init__(
        self, snapshot: Snapshot, network: NetworkSettings | None = None, controllers: Controllers = NO_CONTROLLERS
    ) -> None:
        """Load a snapshot. `network` supplies any private network settings, which a snapshot leaves out."""
        self.controllers = controllers
        self.spec = spec = snapshot.spec
        if network:
            self.spec = replace(spec, network=privacy.restore(spec.network, network))
        self.head, self.version, self.spec_json = head_of(spec), snapshot.version, snapshot.spec_json
        self._use({name: array.copy() for name, array in snapshot.tensors.items()})
        if self._in_numpy is None:
            in_numpy.require_torch(spec.network, spec.layout.has_images)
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
        self._image_encoders = in_numpy.image_encoders(tensors, self.spec) if self._in_numpy else []

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild a copy or a pickle from the tensors, so that its numpy network views its own weights."""
        snapshot = Snapshot(self.version, self.digest, self.spec_json, self.tensors)
        return Policy, (snapshot, self.spec.network, self.controllers)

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

    def episode(self, task: str | None = None) -> Callable[..., Any]:
        """Return `act(observation, executed=None, base=None)` for one episode. Call it at every step.

        `task` may be left out if the policy has only one. Pass `executed` if the robot has executed another action than
        the latest that `act` returned. Pass `base` if the policy's base is `given`.
        """
        if task is None and len(self.tasks) > 1:
            raise InputError(f"this policy has several tasks, so name one: {', '.join(self.tasks)}.")
        actor = PolicyActor(self, [self.task_index(self.tasks[0] if task is None else task)])
        tree, has_choices = actor.formats[0].tree, bool(self.spec.spaces.option_counts)

        def act(observation: Any, executed: Any = None, base: Any = None) -> Any:
            if base is not None or self.spec.base:
                require_base_if_given(base, self.spec.acting.base)
                actor.given_base = None if base is None else [tree.checked(base)]
            if executed is not None:
                actor.correct(0, [tree.checked(executed)])
            action = actor.act([observation])[0]
            if has_choices and actor.find_broken() is not None:
                return math.nan
            return tree.unflatten(action.reshape(-1)) if has_choices or tree.is_mixed else action.copy()

        return act

    def batch(self, tasks: Sequence[str], *, stochastic: bool = False, seed: int | None = None) -> Callable[..., Any]:
        """Return `act(observations, starts=None)` for a vector environment whose i-th sub-environment has `tasks[i]`.

        `starts` is true for each observation that is the first of an episode. In the first call, all are. `act` also
        takes `executed` and `base`, as in `episode`, each with an action for every sub-environment.
        """
        explorer = Explorer(len(tasks), self.head, np.random.default_rng(seed)) if stochastic else None
        actor = PolicyActor(self, list(map(self.task_index, tasks)), explorer)
        reader, tree = self.spec.reader(int(actor.tasks[0]), only_actor=True), actor.formats[0].tree

        def flat(actions: Any) -> Any:
            if isinstance(actions, list):
                return [own.tree.checked(action) for own, action in zip(actor.formats, actions, strict=True)]
            return tree.checked(actions, len(tasks)) if tree.is_mixed else flat(list(actions))

        def act(observations: Any, starts: Any = None, executed: Any = None, base: Any = None) -> Any:
            observations, count = reader.as_list_or_batch(observations)
            if count != len(tasks):
                raise ValueError(f"expected {len(tasks)} observations, one for each of `tasks`, not {count}")
            require_base_if_given(base, self.spec.acting.base)
            actor.given_base = None if base is None else flat(base)
            for slot, action in enumerate(() if executed is None else flat(executed)):
                actor.correct(slot, [action])
            actions = actor.act(observations, None if starts is None else np.asarray(starts, bool))
            if tree.is_mixed:
                if self.spec.spaces.option_counts and (broken := actor.find_broken()) is not None and broken.any():
                    raise ValueError(f"observation {broken.argmax()} has a number that is not finite")
                return tree.unflatten(np.array(actions))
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

    def decide(self, inputs: Floats, tasks: list[int], rng: np.random.Generator | None = None) -> Any:
        """Return a decision for each row of inputs. It is sampled with `rng`, and deterministic without."""
        outputs = self.outputs(inputs, tasks)
        return self.head.explore(outputs, self.head.noise(rng, len(tasks))) if rng else self.head.greedy(outputs)

    def to_env(self, task: int, decision: Any) -> Any:
        """Return a decision as the task's own action."""
        action_format = self.spec.action_format(task)
        return action_format.tree.unflatten(action_format.to_actions(np.asarray(decision)[None]).reshape(-1))

    def outputs(self, inputs: Floats, tasks: list[int] | int) -> np.ndarray:
        """Run the actor network. `tasks` has the task of each row, or is one task for all rows."""
        if self._in_numpy is None:
            return self.model.in_numpy(inputs, [tasks] * len(inputs) if isinstance(tasks, int) else tasks)
        numbers = inputs[:, : self.spec.inputs.actor_number_size]
        if self.spec.acting.normalize:
            rows = tasks[0] if isinstance(tasks, list) and len(tasks) == 1 else tasks  # one row needs no copy
            numbers = standardise(numbers, self.tensors["task_mean"][rows], self.tensors["task_scale"][rows])
        if self._image_encoders:
            numbers = np.concatenate([numbers, *(encode(inputs) for encode in self._image_encoders)], axis=1)
        outputs = self._in_numpy(numbers, tasks)
        return with_base(outputs, inputs, self.tensors[RESIDUAL_SHARE], self.spec) if self.spec.base else outputs


def require_base_if_given(base: Any, setting: str | None) -> None:
    """Refuse a caller's `base` action unless `policy.base` is `given`, and refuse its absence if it is."""
    if base is None and setting == GIVEN:
        raise ValueError("'policy.base' is given, so pass the base's action, as in act(observation, base=action)")
    if base is not None and setting != GIVEN:
        raise ValueError("`base` is only for a policy that is trained with 'policy.base: given'")
