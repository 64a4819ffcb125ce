"""External tasks, which run in a user's own loop or on hardware.

The trainer cannot make such a task. It knows only the spaces and the time limit that the task's entry declares.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from gymnasium import Space, spaces

from mtsac.envs.goals.episode_log import has_goal_keys
from mtsac.envs.key_order import in_order
from mtsac.envs.probe import TaskTraits
from mtsac.envs.suite import Suite
from mtsac.errors import BadMessage, InputError
from mtsac.records.experience import Recording
from mtsac.settings.schema import DeclaredArray, External, Task, declared_parts
from mtsac.spaces.action_tree import ActionTree

TRAINING_OVER_SCORING = 5  # by default, an external task trains for this many times as long as it is scored
LARGEST_NUMBER = 1e30  # the largest magnitude that an episode's arrays may hold
_MOST_VALUES_PER_STEP = 2**26
_MOST_AXES = 30
_LONGEST_KEY = 200


class ExternalSuite(Suite):
    """The suite of all external tasks. It answers from their entries, and makes no environments."""

    @classmethod
    def expand(cls, task: Task) -> list[Task]:
        if not (task.name and task.external) or task.gym or task.kwargs or task.wrappers or task.instances:
            raise ValueError("an external task has a `name` and `external`, and no `gym`, `kwargs` or `wrappers`.")
        spaces_of(task.external)  # raises if the declaration is wrong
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
        assert task.external, "hardware declares its spaces before its traits are read"
        observations, actions = spaces_of(task.external)
        return TaskTraits(
            in_order(observations, task.observation_keys),
            actions,
            (task.external.max_steps,),
            idle_reward=0.0,
            has_goals=has_goal_keys(observations),
        )

    def is_stock(self, task: Task) -> bool:
        return True

    def make(self, name: str, **kwargs: Any) -> Any:
        raise InputError(f"task '{name}' runs only in its own loop, or on its hardware during training.")


def spaces_of(external: External) -> tuple[Space[Any], Space[Any]]:
    """Build the declared observation and action spaces. Raise a ValueError that says what is wrong with them."""
    arrays = external.arrays  # by observation key. An observation that is one array has the key "".
    action = declared_parts(external.action)
    if not arrays or any(array.choices for array in arrays.values()):
        raise ValueError("'observation' looks like {shape: [12]}, or maps names to such.")
    is_one_array = list(arrays) == [""] and "" not in external.observation
    if not is_one_array:
        for key in arrays:
            _check_key(key)
    values = sum(math.prod(array.shape) for array in (*arrays.values(), *_arrays_in(action)))
    if values > _MOST_VALUES_PER_STEP:
        raise ValueError(
            f"a step has {values:,} values, and the limit is {_MOST_VALUES_PER_STEP:,}. Scale its images down."
        )
    boxes = {key: _box(array) for key, array in arrays.items()}
    observations = boxes[""] if is_one_array else spaces.Dict(list(boxes.items()), sort_keys=False)
    return observations, _action_space(action)


def action_tree_of(external: External) -> ActionTree:
    return _action_tree(msgspec.json.encode(external.action))


@functools.cache
def _action_tree(declaration: bytes) -> ActionTree:
    return ActionTree.of(_action_space(declared_parts(msgspec.json.decode(declaration))))


def _arrays_in(action: Any) -> list[DeclaredArray]:
    if isinstance(action, DeclaredArray):
        return [action]
    return [array for part in (action.values() if isinstance(action, dict) else action) for array in _arrays_in(part)]


def _action_space(action: Any) -> Space[Any]:
    """Build the space of what `declared_parts` has returned."""
    if isinstance(action, dict):
        for key in action:
            _check_key(key, "the action's part")
        return spaces.Dict({key: _action_space(part) for key, part in action.items()})
    if isinstance(action, tuple) and action:
        return spaces.Tuple(list(map(_action_space, action)))
    if action and action.choices:
        return _choices(action)
    box = _box(action) if action else None
    if not (box and box.low.dtype.kind == "f" and max(np.abs(box.low).max(), np.abs(box.high).max()) < 1e15):
        raise ValueError("'action' needs a shape with a finite `low` and `high`, or else `choices`.")
    return box


def _choices(array: DeclaredArray) -> Space[Any]:
    counts, firsts = np.asarray(array.choices), np.asarray(array.low or 0)
    shape = array.shape or counts.shape
    if array.high is not None or (firsts % 1).any() or not {counts.size, firsts.size} <= {1, math.prod(shape)}:
        raise ValueError(
            "an 'action' with `choices` is whole numbers from 0, or from its `low`, so it has no `high`. "
            "With a shape, `choices` is one count for all entries, or one for each."
        )
    if shape:
        return spaces.MultiDiscrete(np.resize(counts, shape), start=np.resize(firsts, shape).astype(int))
    return spaces.Discrete(int(counts), start=int(firsts.item()))


def check_recording(recording: Recording, external: External) -> None:
    """Raise a BadMessage unless a client's episode fits what its task declares."""
    steps = recording.rewards.size
    if steps > external.max_steps:
        raise BadMessage(f"an episode has {steps} steps, and its task's max_steps is {external.max_steps}")
    observation_rows = steps + 1 if steps else 0
    arrays = [recording.actions, recording.rewards, recording.corrected]
    tree = action_tree_of(external)
    expected = [((steps, *tree.flat_shape), "float64"), ((steps,), "float64"), ((steps,), "bool")]
    if recording.base_actions is not None:
        arrays.append(recording.base_actions)
        expected.append(expected[0])
    for key, declaration in external.arrays.items():
        expected.append(((observation_rows, *declaration.shape), np.dtype(declaration.dtype).name))
        if key in recording.observations:
            arrays.append(recording.observations[key])
    found = [(array.shape, array.dtype.name) for array in arrays]
    if len(recording.observations) != len(external.arrays) or found != expected:
        raise BadMessage("an episode's arrays are not those that its task declares")
    if not all(map(is_finite, arrays)):
        raise BadMessage("an episode has a number that is not finite")
    choices = recording.actions.reshape(steps, len(tree.low))[:, tree.is_choice]
    if (choices != choices.clip(tree.low[tree.is_choice], tree.high[tree.is_choice]).round()).any():
        raise BadMessage("an episode has an action that its task does not have")


def is_finite(array: np.ndarray) -> bool:
    """Return whether the array has no NaN and no magnitude as large as `LARGEST_NUMBER`. This copies nothing."""
    if array.dtype.kind != "f" or not array.size:
        return True
    return float(array.min()) > -LARGEST_NUMBER and float(array.max()) < LARGEST_NUMBER


def declared(observations: Space[Any], actions: Space[Any], max_steps: int) -> dict[str, Any]:
    """Describe spaces as the `external` section of a task's entry. This is the inverse of `spaces_of`."""

    def declare(space: Space[Any]) -> dict[str, Any]:
        if not isinstance(space, spaces.Box):
            raise ValueError(f"{space} is not supported with `instances: 1`. Wrap it as a Box, or a Dict of those.")
        return {"shape": space.shape, "dtype": str(space.dtype)}

    def declare_action(space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: declare_action(part) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return list(map(declare_action, space))
        if isinstance(space, spaces.Box):
            return declare(space) | {bound: getattr(space, bound).ravel().tolist() for bound in ("low", "high")}
        tree = ActionTree.of(space)
        first_options = {"low": tree.low.tolist()} if tree.low.any() else {}
        return {"shape": space.shape, "choices": tree.option_counts if space.shape else int(space.n), **first_options}

    if isinstance(observations, spaces.Dict) and observations.spaces:
        observation = {key: declare(subspace) for key, subspace in observations.items()}
    else:
        observation = declare(observations)
    return {"observation": observation, "action": declare_action(actions), "max_steps": max_steps}


def _check_key(key: str, what: str = "the observation key") -> None:
    """Refuse a key that a dataset file could not hold as a name."""
    if not (key.strip(".") and key.isprintable()) or "/" in key or len(key) > _LONGEST_KEY:
        raise ValueError(
            f"{what} {key[:_LONGEST_KEY]!r} cannot be stored. A key is up to {_LONGEST_KEY} "
            "printable characters, without a slash, and more than dots."
        )


def _box(array: DeclaredArray) -> spaces.Box:
    """Build the space of a declared array. A bound that is not stated is the widest that the dtype allows."""
    try:
        dtype = np.dtype(array.dtype).newbyteorder("=")
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise ValueError(f"{array.dtype} is not bool, or an integer or a float of up to 64 bits")
        if len(array.shape) > _MOST_AXES:
            raise ValueError(f"it has more than {_MOST_AXES} axes")
        lowest, highest = _widest_bounds(dtype)
        low = _bound_array(lowest if array.low is None else array.low, array.shape, dtype)
        high = _bound_array(highest if array.high is None else array.high, array.shape, dtype)
        return spaces.Box(low, high, dtype=dtype.type)
    except (TypeError, ValueError) as error:
        raise ValueError(f"its shape, dtype and bounds do not make an array ({error}).") from None


def _widest_bounds(dtype: np.dtype[Any]) -> tuple[float, float]:
    if dtype.kind == "f":
        return -np.inf, np.inf
    if dtype.kind == "b":
        return 0, 1
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _bound_array(bound: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """Turn one number, or a flat list of numbers, into an array of this shape."""
    with np.errstate(over="ignore"):  # a bound that the dtype cannot hold becomes infinite
        values = np.asarray(bound).astype(dtype)
    return values.reshape(shape) if values.size > 1 else np.full(shape, values.item(), dtype)
