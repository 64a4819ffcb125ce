"""Finds a task's observation keys among a file's columns, and gives them the task's shapes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mtsac.datasets.columns import (
    WHOLE,
    Columns,
    Keys,
    columns_of,
    find_column,
    missing_key,
    name_observations,
    read_joined,
)
from mtsac.spaces import task_spaces
from mtsac.spaces.task_spaces import ObservationKey, Shape, Spaces

_LEROBOT_STATE = "observation.state", "observation.environment_state"  # in the order in which LeRobot joins them
_MOST_NUMBERS = 1024  # a key with more values is an image of some kind, even if it does not go through the encoder


def choose_for_task(columns: Columns, spaces: Spaces, stated: Keys) -> Keys:
    """Choose the columns for each of the task's observation keys. `stated` holds the user's own choices."""
    if whole := _stated_whole(columns, spaces, stated):
        return {WHOLE: whole}
    if unknown := stated.keys() - spaces.observation_keys.keys():
        raise ValueError(f"'keys' names '{min(unknown)}', which is no key of the task's observation")
    named = name_observations(columns)
    if not spaces.structure:
        return {WHOLE: named.get(WHOLE) or _choose_one_array(columns, named, spaces)}
    chosen = {**_find_by_name(columns, spaces), **stated}
    if not (absent := [name for name in spaces.observation_keys if name not in chosen]):
        return chosen
    flattened = [keys for keys in named.values() if columns[keys[0]].width == math.prod(spaces.observation_shape)]
    if not stated and (WHOLE in named or len(flattened) == 1):
        return {WHOLE: named.get(WHOLE) or flattened[0]}
    raise missing_key(columns, absent[0])


def choose_for_map(columns: Columns, spaces: Spaces, stated: Keys) -> Keys:
    """Choose the columns that a user's `map` gets: all observations, under the task's names where those are known."""
    if whole := _stated_whole(columns, spaces, stated):
        return {WHOLE: whole}
    chosen = {**(_find_by_name(columns, spaces) if spaces.structure else {}), **stated}
    taken = {key for keys in chosen.values() for key in keys}
    others = {name: keys for name, keys in name_observations(columns).items() if keys[0] not in taken}
    if not chosen and len(others) == 1 and (WHOLE in others or not spaces.structure):
        return {WHOLE: next(iter(others.values()))}
    return {name or task_spaces.WHOLE: keys for name, keys in others.items()} | chosen


def shaped_for_task(observations: Any, spaces: Spaces, rows: int) -> Any:
    """Return an episode's observations as the task has them, without any keys that the task lacks."""
    columns = columns_of(observations, "observations")
    arrays = {name: read_joined(columns, keys) for name, keys in choose_for_task(columns, spaces, {}).items()}
    if len(wrong := [len(array) for array in arrays.values() if len(array) != rows]):
        raise ValueError(f"it has {wrong[0]} observations for {rows - 1} actions, and needs one more than actions")
    if WHOLE in arrays and spaces.structure:
        # Flattening makes each choice one-hot. A file may instead hold each as one whole number.
        widths = [np.size(_choice_counts(key)) if key.choices else key.size for key in spaces.observation_keys.values()]
        flat = arrays[WHOLE].reshape(rows, -1)
        if flat.shape[1] != sum(widths) or not any(key.choices for key in spaces.observation_keys.values()):
            return _as_numbers(flat, spaces.observation_shape, "observations")
        arrays |= dict(zip(spaces.observation_keys, np.split(flat, np.cumsum(widths)[:-1], axis=1), strict=True))
    shaped: dict[Any, Any] = {}
    for name, key in spaces.observation_keys.items():
        if not key.path:
            return _shaped(arrays[WHOLE], name, key, spaces)
        branch = shaped
        for step in key.path[:-1]:
            branch = branch.setdefault(step, {})
        branch[key.path[-1]] = _shaped(arrays[name], name, key, spaces)
    return shaped


def number_keys(spaces: Spaces) -> dict[str, ObservationKey]:
    """Return the observation keys that hold measurements, and so neither images nor choices."""
    keys = spaces.observation_keys.items()
    return {name: key for name, key in keys if not (name in spaces.images or key.choices or key.size > _MOST_NUMBERS)}


def measurements(observations: Any, spaces: Spaces) -> np.ndarray:
    """Join the values of all `number_keys`, with a row for each observation. These may be flat, or by key."""
    if not isinstance(observations, Mapping):
        flat = observations.reshape(len(observations), -1)
        blocks = [flat[:, :0], *(flat[:, key.start : key.start + key.size] for key in number_keys(spaces).values())]
        return np.concatenate(blocks, axis=1, dtype=float)
    columns = columns_of(observations)
    blocks = [np.zeros((next(iter(columns.values())).shape[0], 0))]
    blocks += [read_joined(columns, [name]).reshape(-1, key.size) for name, key in number_keys(spaces).items()]
    return np.concatenate(blocks, axis=1, dtype=float)


def require_finite(values: np.ndarray, name: str) -> None:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        step = np.argwhere(~np.isfinite(values))[0][0]
        raise ValueError(f"'{name}' is NaN or infinite at step {step}. Mend it with `map`")


def _stated_whole(columns: Columns, spaces: Spaces, stated: Keys) -> list[str]:
    """Return the columns that the user has named for the whole observation."""
    if not spaces.structure:
        return list(stated.get(task_spaces.WHOLE_IMAGE) or stated.get(task_spaces.WHOLE) or ())
    keys = list(stated.get(task_spaces.WHOLE, ()))
    if task_spaces.WHOLE in spaces.observation_keys:  # as in tasks with goals. Then the width says which is meant.
        found = [key if key in columns else find_column(columns, key) for key in keys]
        if sum(columns[key].width for key in found if key) != math.prod(spaces.observation_shape):
            return []
    return keys


def _find_by_name(columns: Columns, spaces: Spaces) -> dict[str, list[str]]:
    return {name: [key] for name in spaces.observation_keys if (key := find_column(columns, name))}


def _choose_one_array(columns: Columns, named: Keys, spaces: Spaces) -> list[str]:
    """Choose among a file's observation keys, for a task whose observation is one array."""
    width, is_image = math.prod(spaces.observation_shape), bool(spaces.images)
    candidates = [keys[0] for keys in named.values() if columns[keys[0]].is_image == is_image]
    fitting = [keys[0] for keys in named.values() if columns[keys[0]].width == width]
    if len(fitting) == 1:
        return fitting
    state = [key for name in _LEROBOT_STATE for key in candidates if key.endswith(name.removeprefix("observation."))]
    if not fitting and len(state) > 1 and sum(columns[key].width for key in dict.fromkeys(state)) == width:
        return list(dict.fromkeys(state))
    if len(candidates) == 1:  # its shape is wrong, which the next step says in full
        return candidates
    raise missing_key(columns, task_spaces.WHOLE, f" of {width} numbers")


def _shaped(values: np.ndarray, name: str, key: ObservationKey, spaces: Spaces) -> np.ndarray:
    what = f"key '{name}'" if key.path else "observations"
    if key.choices:
        return _as_numbers(values, np.shape(_choice_counts(key)), what).astype(int)
    if name not in spaces.images:
        return _as_numbers(_arranged(values, key.shape, name) if len(key.shape) > 2 else values, key.shape, what)
    frames = _arranged(values, key.shape, name)
    if name in spaces.image_ranges:
        black, white = spaces.image_ranges[name]
        has_bytes_for_fractions = frames.dtype == np.uint8 and white <= 1  # a video can hold nothing but bytes
        return black + frames * np.float32((white - black) / 255) if has_bytes_for_fractions else frames
    if frames.dtype == np.uint8:
        return frames
    if not 0 <= frames.min() <= frames.max() <= 255:
        raise ValueError(f"'{name}' has values outside 0 to 255, and the task's are bytes. Convert them with `map`")
    are_fractions = frames.dtype.kind == "f" and frames.max() <= 1
    return np.asarray(np.rint(255 * frames if are_fractions else frames), np.uint8)


def _choice_counts(key: ObservationKey) -> Any:
    """Return the number of choices of a Discrete key, or the list of those of a MultiDiscrete key."""
    assert key.choices
    ((counts, _),) = key.choices.values()
    return counts


def _arranged(frames: np.ndarray, shape: Shape, name: str) -> np.ndarray:
    """Give frames the task's shape, whether the file has their channels first, last, or flattened."""
    if frames.ndim == 2 and frames.shape[1] == math.prod(shape):
        return frames.reshape(-1, *shape)
    moved = (np.moveaxis(frames, -1, -3), np.moveaxis(frames, -3, -1)) if frames.ndim > 3 else ()
    for candidate in (frames, *moved):
        if [length for length in candidate.shape[1:] if length != 1] == [length for length in shape if length != 1]:
            return candidate.reshape(-1, *shape)
    raise ValueError(
        f"'{name}' has frames of shape {list(frames.shape[1:])}, and the task's have {list(shape)}. "
        "Resize them with `map`"
    )


def _as_numbers(values: np.ndarray, shape: Shape, what: str) -> np.ndarray:
    if (width := math.prod(values.shape[1:])) != math.prod(shape):
        raise ValueError(
            f"the file has {width} numbers a step, and the task's {what} {math.prod(shape)}. "
            "Choose other columns with `keys`, or convert them with `map`"
        )
    require_finite(values, what.removeprefix("key ").strip("'"))
    return values.reshape(-1, *shape)
