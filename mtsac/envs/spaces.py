"""Reads the tasks' Gymnasium spaces into `Spaces`, and refuses those that a policy cannot have."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from gymnasium.spaces import Box, Discrete, flatdim
from msgspec.structs import replace

from mtsac.envs.probe import TaskTraits
from mtsac.errors import InputError
from mtsac.settings.schema import Task
from mtsac.spaces.action_tree import ActionTree
from mtsac.spaces.structure import describe, images_in
from mtsac.spaces.task_spaces import Spaces, TaskActions

_AS_GOOD_AS_INFINITE = 1e15  # people write "no bound" as the largest float too


def shared_spaces(tasks: Sequence[Task], traits: Mapping[str, TaskTraits], encodes: bool) -> Spaces:
    """Return the spaces that all tasks share. If the tasks differ, return spaces that are wide enough for each."""
    found = {task.name: spaces_of(task, traits[task.name], encodes) for task in tasks}
    first_name, first = next(iter(found.items()))
    for name, spaces in found.items():
        if (spaces.option_counts, spaces.action_structure) != (first.option_counts, first.action_structure):
            raise InputError(
                f"tasks '{first_name}' and '{name}' do not fit together: the first has {_actions(first)}, "
                f"the second {_actions(spaces)}. Train them in separate runs, or wrap them to match."
            )
    own = tuple(found.values())
    actions = tuple(spaces.tasks[0] for spaces in own)
    if all(replace(spaces, tasks=()) == replace(first, tasks=()) for spaces in own):
        return replace(first, tasks=actions)
    observation_size = max(math.prod(spaces.observation_shape) for spaces in own)
    action_size = max(math.prod(spaces.action_shape) for spaces in own)
    action_shape = () if first.choices else (action_size,)
    return Spaces(
        (observation_size,),
        False,
        action_shape,
        first.choices,
        actions,
        own=own,
        action_structure=first.action_structure,
    )


def _actions(spaces: Spaces) -> str:
    if spaces.action_structure:
        parts = (f"{part.name or 'choices'} {list(part.shape)}" for part in spaces.action_tree.parts)
        return f"actions with the parts {', '.join(parts)}, and choices among {list(spaces.option_counts)} options"
    return f"{spaces.choices} discrete actions" if spaces.choices else "continuous actions"


def spaces_of(task: Task, traits: TaskTraits, encodes: bool = True) -> Spaces:
    """Return one task's spaces. Without a network that `encodes` them, images are numbers like any others."""
    name, observations, actions = task.name, traits.observations, traits.actions
    try:
        structure = None if isinstance(observations, Box) else describe(observations)
    except TypeError as error:
        raise InputError(f"task '{name}': {error}. Wrap it so that they have a fixed size.") from None
    seen = (
        ((flatdim(observations),), False) if structure else (observations.shape or (), observations.dtype == np.uint8)
    )
    ranges = (task.image_ranges or {}) if encodes else {}
    images = tuple(dict.fromkeys([*images_in(observations), *ranges])) if encodes else ()
    observed = Spaces(*seen, (), 0, (), structure, images=images, image_ranges=ranges)
    if isinstance(actions, Discrete):
        return replace(
            observed, choices=int(actions.n), tasks=(TaskActions(name, (float(actions.start),), (), "int64"),)
        )
    try:
        tree = ActionTree.of(actions)
    except TypeError as error:
        raise InputError(f"task '{name}': {error}.") from None
    low, high, continuous = tree.low.copy(), tree.high.copy(), ~tree.is_choice
    low[continuous], high[continuous] = _bounds(task, low[continuous], high[continuous], actions)
    bounds = TaskActions(
        name, tuple(low.tolist()), tuple(high.tolist()), "float64" if tree.is_mixed else str(actions.dtype)
    )
    action_structure = tree.structure if tree.is_mixed else None
    return replace(observed, action_shape=tree.flat_shape, tasks=(bounds,), action_structure=action_structure)


def _bounds(task: Task, low: np.ndarray, high: np.ndarray, actions: object) -> tuple[np.ndarray, np.ndarray]:
    """Return the policy's bounds in the continuous dimensions, from the task's own bounds and its `action_range`."""
    if task.action_range:
        if any(np.size(bound) not in (1, len(low)) for bound in task.action_range):
            raise InputError(f"task '{task.name}': each end of 'action_range' must be one number, or {len(low)}.")
        low, high = np.maximum(low, task.action_range[0]), np.minimum(high, task.action_range[1])
        if (low > high).any() or (low == high).all():
            raise InputError(f"task '{task.name}': 'action_range' leaves no room within {actions}.")
    # Where neither the task nor its `action_range` gives a bound, the action gets a range of width 2.
    has_low, has_high = np.abs(low) < _AS_GOOD_AS_INFINITE, np.abs(high) < _AS_GOOD_AS_INFINITE
    low = np.where(has_low, low, np.where(has_high, high - 2, -1))
    return low, np.where(has_high, high, low + 2)
