"""Finds an episode's observations, actions, rewards and flags among the columns of its file."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mtsac.datasets.readers import Columns
from mtsac.envs.info_keys import OPERATOR_SUCCESS_KEY, SUCCESS_KEYS
from mtsac.spaces.task_spaces import WHOLE_IMAGE, Shape, Spaces

USUAL_KEYS = {
    "actions": ("actions", "action"),
    "rewards": ("rewards", "reward", "next.reward"),
    "terminated": ("terminated", "terminations"),  # `dones` and `next.done` are true at a time limit too
    "expert": ("expert",),  # for each step: a person or a script chose its action
    "success": (*SUCCESS_KEYS, OPERATOR_SUCCESS_KEY, *(f"infos/{key}" for key in SUCCESS_KEYS)),
}
_WHOLE = "observations", "observation", "obs"
_PREFIXES = "observations/", "obs/", "observation.images.", "observation."


class Reading:
    """`keys` maps a role, or a part of the observation, to the file's key, or to several that are joined.

    A ValueError says what cannot be right.
    """

    def __init__(self, columns: Columns, keys: Mapping[str, str | Sequence[str]] = {}) -> None:
        self._columns = columns
        self._keys = {role: [names] if isinstance(names, str) else list(names) for role, names in keys.items()}

    def key_of(self, role: str) -> list[str]:
        return self._keys.get(role) or [key for key in USUAL_KEYS[role] if key in self._columns][:1]

    def observed_keys(self) -> list[str]:
        return [key for key in self._columns if key in _WHOLE or key.startswith(_PREFIXES)]

    def actions(self, width: int | None) -> np.ndarray:
        if not (keys := self.key_of("actions")):
            raise self._missing("actions")
        actions = self._joined(keys, width, "actions")
        if not len(actions):
            raise ValueError("it has no steps")
        return actions.astype(float)

    def by_step(self, role: str, steps: int) -> np.ndarray | None:
        """One flag for the whole episode is that of its last step. One that starts with the reset's is cut."""
        if not (keys := self.key_of(role)):
            return None
        values = self._numbers(keys[0]).astype(float).ravel()
        if len(values) == 1 and role == "expert":
            return values.repeat(steps)
        if len(values) == 1 and role != "rewards":
            return np.append(np.zeros(steps - 1), values)
        if len(values) not in (steps, steps + 1):
            raise ValueError(f"'{keys[0]}' has {len(values)} values for {steps} actions")
        return values[-steps:]

    def observations(self, spaces: Spaces) -> list[Any]:
        if unknown := self._keys.keys() - USUAL_KEYS.keys() - {"observation", *spaces.leaves}:
            raise ValueError(f"'keys' names '{min(unknown)}', which is no part of the task's observation")
        width = math.prod(spaces.observation_shape)
        whole = self._keys.get("observation") or [key for key in _WHOLE if key in self._columns][:1]
        if spaces.structure and not whole:
            return self._rows(spaces.structure, "", spaces.images)
        if spaces.images and not spaces.structure:
            frames = [key for key in self.observed_keys() if len(self._columns[key].shape) > 2]
            if len(keys := self._keys.get(WHOLE_IMAGE) or whole or frames) != 1:
                raise self._missing("observation")
            return self._frames(keys[0], spaces.observation_shape)
        flat = self._joined(whole or self._by_width(width), width, "observations")
        return list(flat.reshape(-1, *spaces.observation_shape))

    def _by_width(self, width: int) -> list[str]:
        widths = {key: math.prod(self._columns[key].shape[1:]) for key in self.observed_keys()}
        lerobots: list[str] = [key for key in ("observation.state", "observation.environment_state") if key in widths]
        fitting = [key for key in widths if widths[key] == width or len(widths) == 1]
        if len(fitting) != 1 and sum(map(widths.__getitem__, lerobots)) != width:
            raise self._missing("observation", f" of {width} numbers")
        return fitting if len(fitting) == 1 else lerobots

    def _rows(self, structure: dict[str, Any], name: str, images: Sequence[str]) -> list[Any]:
        ((kind, value),) = structure.items()
        if kind in ("dict", "tuple"):
            parts = dict(value if kind == "dict" else enumerate(value))
            columns = [self._rows(part, f"{name}/{key}".lstrip("/"), images) for key, part in parts.items()]
            if len(set(map(len, columns))) > 1:
                raise ValueError(f"the parts of its observations have unlike lengths: {list(map(len, columns))}")
            return [dict(zip(parts, row, strict=True)) if kind == "dict" else row for row in zip(*columns, strict=True)]
        usual = [prefix + name for prefix in _PREFIXES if prefix + name in self._columns]
        if not (keys := self._keys.get(name) or usual[:1]):
            raise self._missing(name)
        if name in images and len(keys) == 1:
            return self._frames(keys[0], tuple(value))
        shape = value if kind == "box" else np.shape(value[0])
        column = self._joined(keys, math.prod(shape), f"part '{name}'").reshape(-1, *shape)
        return list(column if kind == "box" else column.astype(int))

    def _frames(self, key: str, shape: Shape) -> list[np.ndarray]:
        """As the task has them, whether the file's channels come first or last, and are bytes or run from 0 to 1."""
        frames = self._numbers(key)
        if frames.dtype != np.uint8:
            if frames.min() < 0 or frames.max() > 255:
                raise ValueError(f"'{key}' has values outside 0 to 255, so it holds no images")
            frames = np.rint(frames * (255 if frames.dtype.kind == "f" and frames.max() <= 1 else 1)).astype(np.uint8)
        if frames.ndim == 2 and frames.shape[1] == math.prod(shape):
            return list(frames.reshape(-1, *shape))
        for turned in (frames, np.moveaxis(frames, -1, -3), np.moveaxis(frames, -3, -1)) if frames.ndim > 2 else ():
            if turned.shape[1:] == shape:
                return list(turned)
        raise ValueError(f"'{key}' has frames of shape {list(frames.shape[1:])}, and the task's have {list(shape)}")

    def _joined(self, keys: list[str], width: int | None, what: str) -> np.ndarray:
        columns = [np.atleast_1d(self._numbers(key)) for key in keys]
        joined = np.concatenate([one.reshape(len(one), math.prod(one.shape[1:])) for one in columns], axis=1)
        if width not in (None, joined.shape[1]):
            raise ValueError(
                f"{' and '.join(keys)} has {joined.shape[1]} numbers a step, and the task's {what} {width}"
            )
        return joined

    def _numbers(self, key: str) -> np.ndarray:
        if key not in self._columns:
            key = next((prefix + key for prefix in _PREFIXES if prefix + key in self._columns), key)
        if key not in self._columns:
            raise ValueError(f"it has no key '{key}'. It has {self._listing()}")
        if (values := np.asarray(self._columns[key])).dtype.kind not in "biuf":
            raise ValueError(f"'{key}' holds no numbers")
        if key.startswith("obs/") and f"next_{key}" in self._columns:  # robomimic's last observation
            values = np.concatenate([values, self._columns[f"next_{key}"][-1:]])
        if values.dtype.kind == "f" and len(bad := np.argwhere(~np.isfinite(np.atleast_1d(values)))):
            raise ValueError(f"'{key}' is NaN or infinite at step {bad[0][0]}")
        return values

    def _missing(self, role: str, size: str = "") -> ValueError:
        advice = f"Say which, as in keys: {{{role}: KEY}}, or {{{role}: [KEY, KEY]}} to join several"
        return ValueError(f"it has no key for '{role}'{size}. It has {self._listing()}. {advice}")

    def _listing(self) -> str:
        return ", ".join(f"{key} {list(np.shape(column))}" for key, column in self._columns.items())
