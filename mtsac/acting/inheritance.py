"""Starts a new run's networks from those of a saved policy, the *parent*. Tasks are matched by name."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from mtsac.acting.heads import head_of
from mtsac.errors import InputError, suggest
from mtsac.records.snapshot import Tensors
from mtsac.records.spec import PolicySpec
from mtsac.settings.privacy import withhold


def check_inheritable(old: PolicySpec, new: PolicySpec, source: str) -> None:
    """Refuse a parent whose networks, or whose way of acting, differ from the new run's."""
    by_keys = old.layout.by_keys or new.layout.by_keys
    before, after = _outline(old, by_keys), _outline(new, by_keys)
    if changes := [
        f"{key} is {before[key]} there and {after[key]} here" for key in before if before[key] != after[key]
    ]:
        raise InputError(
            f"cannot start from {source}: {'; '.join(changes)}. Use the settings that it was trained with."
        )


def require_same_keys(old: PolicySpec, new: PolicySpec, matched: Mapping[int, int], source: str) -> None:
    """Refuse a task whose observation has other keys, or other sizes under them, than the task that it starts as."""
    for ours, theirs in () if old.layout.by_keys or new.layout.by_keys else matched.items():
        before, after = old.spaces.of(theirs), new.spaces.of(ours)
        sizes = [{key: leaf.size for key, leaf in spaces.observation_keys.items()} for spaces in (before, after)]
        if before.structure and after.structure and sizes[0] != sizes[1]:
            raise InputError(
                f"cannot start from {source}: the observation of '{new.task_names[ours]}' has {sizes[0]} there and "
                f"{sizes[1]} here. Keys are matched by name, so give them the same names and sizes."
            )


def matched_tasks(old: PolicySpec, new: PolicySpec, renamed: Mapping[str, str]) -> dict[int, int]:
    """Map each new task's index to that of the parent's task that it starts as, where there is one."""
    if unknown := [name for name in renamed.values() if name not in old.task_names]:
        raise InputError(
            f"'train.init_tasks': that policy has no task '{unknown[0]}'.{suggest(unknown[0], old.task_names)}"
        )
    sources = [renamed.get(name, name) for name in new.task_names]
    return {row: old.head_index(name) for row, name in enumerate(sources) if name in old.task_names}


def is_by_task(name: str) -> bool:
    """Return whether the tensor of this name has a row for each task."""
    return name.rpartition(".")[2].startswith("task_")


def inherit(parent: Tensors, fresh: Tensors, matched: Mapping[int, int]) -> Tensors:
    """Return a copy of the parent's tensors. A task without a match keeps its own rows of the `fresh` tensors."""
    tensors = {}
    for name, array in fresh.items():
        shared_axes = slice(1, None) if is_by_task(name) else slice(None)
        if (old := parent.get(name)) is None or old.shape[shared_axes] != array.shape[shared_axes]:
            raise InputError(f"cannot start from that policy: '{name}' has another shape there, or is missing.")
        tensors[name] = array.copy() if is_by_task(name) else old.copy()
        if is_by_task(name):
            tensors[name][list(matched)] = old[list(matched.values())]
    return tensors


def _outline(spec: PolicySpec, by_keys: bool) -> dict[str, object]:
    """List everything that a parent and a new run must have in common, under the names that an error shows."""
    network = withhold(spec.network).canonical
    settings = {f"network.{key}": value for key, value in msgspec.structs.asdict(network).items()}
    settings |= {f"policy.{key}": value for key, value in msgspec.structs.asdict(spec.acting).items()}
    unused = [
        "policy.sees",
        "policy.image_size",
        "policy.base",
        "policy.residual",
        *["network.critic_"] * (not spec.value_head),
    ]
    unused += [
        "network.encoder_kwargs",
        *["network.encoder"] * (not any(field.image_format for field in spec.layout.actor)),
    ]
    seen = {field.name: field.image_format.shape if field.image_format else field.raw for field in spec.layout.actor}
    return {
        "the algorithm's head": spec.head,
        "the observation shape": list(seen.items()) if by_keys else spec.spaces.observation_shape,
        "the base policy": spec.base and spec.base.describe(),
        "the options of the action's choices": spec.spaces.option_counts,
        "the action's parts": [part.name for part in spec.spaces.action_tree.parts],
        "the actor's output size": head_of(spec).outputs,
        **{key: None if key.startswith(tuple(unused)) else value for key, value in settings.items()},
    }


def inherit_vector(parent: np.ndarray, fresh: Mapping[str, Any], tasks: int, matched: Mapping[int, int]) -> np.ndarray:
    """Do as `inherit`, for a network whose tensors are joined into one vector. The parent has so many `tasks`."""
    own = {name: np.asarray(tensor) for name, tensor in fresh.items()}
    shapes = {name: (tasks, *array.shape[1:]) if is_by_task(name) else array.shape for name, array in own.items()}
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    if len(parent) != ends[-1]:
        raise InputError(
            "'train.init_critics': that run has other critics. Use its 'network' settings and its 'sac.objective'."
        )
    pieces = zip(shapes.items(), np.split(parent, ends[:-1]), strict=True)
    old = {name: piece.reshape(shape) for (name, shape), piece in pieces}
    return np.concatenate(list(inherit(old, own, matched).values()), axis=None)


def grown(saved: np.ndarray, fresh: np.ndarray, named: Any, tasks: int) -> np.ndarray:
    """Extend an array that was saved for so many `tasks`, with the values that `fresh` has for the added tasks.

    `named` splits a network's vector into its tensors. Without it, the array has a row for each task.
    """
    if saved.shape == fresh.shape:
        return saved
    if named is None:
        fits = saved.shape == (tasks, *fresh.shape[1:])
        return np.concatenate([saved, fresh[tasks:]]) if fits else fresh
    pairs = zip(saved.reshape(-1, saved.shape[-1]), fresh.reshape(-1, fresh.shape[-1]), strict=True)
    same = {task: task for task in range(tasks)}
    return np.stack([inherit_vector(old, named(own), tasks, same) for old, own in pairs]).reshape(fresh.shape)
