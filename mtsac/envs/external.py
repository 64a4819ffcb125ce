"""Tasks that live in a user's own loop. All that is known of one is what its entry declares."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mtsac.envs.key_order import in_order
from mtsac.envs.probe import TaskTraits
from mtsac.envs.suite import Suite
from mtsac.errors import BadMessage, InputError
from mtsac.records.experience import Recording
from mtsac.settings.schema import DeclaredArray, External, Task

TRAINING_OVER_SCORING = 5
LARGEST_NUMBER = 1e30  # in an observation
_MOST_VALUES, _MOST_AXES, _LONGEST_NAME = 2**26, 30, 200  # of one step's arrays


class ExternalSuite(Suite):
    @classmethod
    def expand(cls, task: Task) -> list[Task]:
        if not (task.name and task.external) or task.gym or task.kwargs or task.wrappers or task.instances:
            raise ValueError("an external task has a `name` and `external`, and no `gym`, `kwargs` or `wrappers`.")
        spaces_of(task.external)
        return [task]

    def conflicts(self) -> Iterator[tuple[str, str]]:
        if not self.config.off_policy:
            yield "algorithm", "is a3c, which cannot learn from the episodes of a loop that it does not run."
        for role in ("collectors", "evaluators"):
            if getattr(self.config.workers, role) and not self.config.simulated:
                yield f"workers.{role}", "must be 0, since all tasks are external."
        if self.config.train.deterministic:
            yield "train.deterministic", "cannot hold where episodes come from outside. Remove it."

    def traits(self, task: Task) -> TaskTraits:
        assert task.external, "hardware has declared itself before a run is settled"
        observations, actions = spaces_of(task.external)
        return TaskTraits(
            in_order(observations, task.observation_keys), actions, (task.external.max_steps,), idle_reward=0.0
        )

    def is_stock(self, task: Task) -> bool:
        return True

    def make(self, name: str, **kwargs: Any) -> Any:
        raise InputError(f"task '{name}' runs only in its own loop, or on its hardware during training.")


def spaces_of(external: External) -> tuple[Space[Any], Space[Any]]:
    """Build the declared spaces. A ValueError says what is wrong with them, or what could not be stored."""
    parts, action = external.parts, external.action
    if not parts or any(part.choices for part in parts.values()):
        raise ValueError("'observation' looks like {shape: [12]}, or maps names to such.")
    for name in parts if len(parts) > 1 or "" in external.observation else parts.keys() - {""}:
        if not (name.strip(".") and name.isprintable()) or "/" in name or len(name) > _LONGEST_NAME:
            raise ValueError(
                f"the observation key {name[:_LONGEST_NAME]!r} cannot be stored. A key is up to {_LONGEST_NAME} "
                "printable characters, without a slash, and more than dots."
            )
    if (values := sum(math.prod(part.shape) for part in (*parts.values(), action))) > _MOST_VALUES:
        raise ValueError(f"a step has {values:,} values, and the limit is {_MOST_VALUES:,}. Scale its images down.")
    boxes = {name: _box(part) for name, part in parts.items()}
    observations = boxes.get("") or spaces.Dict(list(boxes.items()), sort_keys=False)
    if action.choices:
        if action.shape or action.low is not None or action.high is not None:
            raise ValueError("an 'action' with `choices` is one whole number, so it has no shape, `low` or `high`.")
        return observations, spaces.Discrete(action.choices)
    actions = _box(action)
    if actions.low.dtype.kind != "f" or not all(float(np.abs(end).max()) < 1e15 for end in (actions.low, actions.high)):
        raise ValueError("'action' needs a shape with a finite `low` and `high`, or else `choices`.")
    return observations, actions


def check_recording(recording: Recording, external: External) -> None:
    """Raise a BadMessage unless the episode is one that this task can have."""
    steps, parts = recording.rewards.size, external.parts
    if steps > external.max_steps:
        raise BadMessage(f"an episode has {steps} steps, and its task's max_steps is {external.max_steps}")
    arrays = [recording.actions, recording.rewards, recording.corrected]
    arrays += [recording.observations[name] for name in parts if name in recording.observations]
    expected = [((steps, *external.action.shape), "float64"), ((steps,), "float64"), ((steps,), "bool")]
    expected += [((steps + bool(steps), *part.shape), np.dtype(part.dtype).name) for part in parts.values()]
    if len(recording.observations) != len(parts) or [(array.shape, array.dtype.name) for array in arrays] != expected:
        raise BadMessage("an episode's arrays are not those that its task declares")
    if not all(map(is_finite, arrays)):
        raise BadMessage("an episode has a number that is not finite")
    if external.action.choices and not np.isin(recording.actions, range(external.action.choices)).all():
        raise BadMessage("an episode has an action that its task does not have")


def is_finite(array: np.ndarray) -> bool:
    """Return whether all of an array's numbers are small enough for a learner. It makes no copy of the array."""
    if array.dtype.kind != "f" or not array.size:
        return True
    return float(array.min()) > -LARGEST_NUMBER and float(array.max()) < LARGEST_NUMBER


def declared(observations: Space[Any], actions: Space[Any], max_steps: int) -> dict[str, Any]:
    """The inverse of `spaces_of`, as plain values."""

    def array(space: Space[Any]) -> dict[str, Any]:
        if not isinstance(space, spaces.Box):
            raise ValueError(f"{space} is not supported with `instances: 1`. Wrap it as a Box, or a Dict of those.")
        return {"shape": space.shape, "dtype": str(space.dtype)}

    if isinstance(actions, spaces.Discrete) and actions.start == 0:
        action = {"choices": int(actions.n)}
    else:
        action = array(actions) | {end: getattr(actions, end).ravel().tolist() for end in ("low", "high")}
    by_name = isinstance(observations, spaces.Dict) and {name: array(part) for name, part in observations.items()}
    return {"observation": by_name or array(observations), "action": action, "max_steps": max_steps}


def _box(part: DeclaredArray) -> spaces.Box:
    try:
        kind = np.dtype(part.dtype).newbyteorder("=")
        if kind.kind not in "biuf" or kind.itemsize > 8:
            raise ValueError(f"{part.dtype} is not bool, or an integer or a float of up to 64 bits")
        if len(part.shape) > _MOST_AXES:
            raise ValueError(f"it has more than {_MOST_AXES} axes")
        widest = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(kind.kind) or (np.iinfo(kind).min, np.iinfo(kind).max)
        ends = (usual if end is None else end for end, usual in zip((part.low, part.high), widest, strict=True))
        with np.errstate(over="ignore"):  # a bound that the dtype cannot hold is no bound
            low, high = (np.asarray(end).astype(kind) for end in ends)
        low, high = (
            end.reshape(part.shape) if end.size > 1 else np.full(part.shape, end.item(), kind) for end in (low, high)
        )
        return spaces.Box(low, high, dtype=kind.type)
    except (TypeError, ValueError) as error:
        raise ValueError(f"its shape, dtype and bounds do not make an array ({error}).") from None
