"""Finds an episode's observations, actions, rewards and flags among the columns of its file."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mtsac.core.spec import Spaces
from mtsac.datasets.readers import Columns

USUAL_KEYS = {
    "actions": ("actions", "action"),
    "rewards": ("rewards", "reward", "next.reward"),
    "terminated": ("terminated", "terminations"),  # `dones` and `next.done` are true at a time limit too
    "success": ("success", "is_success", "next.success", "infos/success", "infos/is_success"),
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
        if len(values) == 1 and role != "rewards":
            return np.append(np.zeros(steps - 1), values)
        if len(values) not in (steps, steps + 1):
            raise ValueError(f"'{keys[0]}' has {len(values)} values for {steps} actions")
        return values[-steps:]

    def observations(self, spaces: Spaces) -> list[Any]:
        if unknown := self._keys.keys() - USUAL_KEYS.keys() - {"observation", *_part_names(spaces.structure)}:
            raise ValueError(f"'keys' names '{min(unknown)}', which is no part of the task's observation")
        width = math.prod(spaces.observation_shape)
        whole = self._keys.get("observation") or [key for key in _WHOLE if key in self._columns][:1]
        if spaces.structure and not whole:
            return self._rows(spaces.structure, "")
        flat = self._joined(whole or self._by_width(width), width, "observations")
        return list(flat.reshape(-1, *spaces.observation_shape))

    def _by_width(self, width: int) -> list[str]:
        widths = {key: math.prod(self._columns[key].shape[1:]) for key in self.observed_keys()}
        lerobots: list[str] = [key for key in ("observation.state", "observation.environment_state") if key in widths]
        fitting = [key for key in widths if widths[key] == width or len(widths) == 1]
        if len(fitting) != 1 and sum(map(widths.__getitem__, lerobots)) != width:
            raise self._missing("observation", f" of {width} numbers")
        return fitting if len(fitting) == 1 else lerobots

    def _rows(self, structure: dict[str, Any], name: str) -> list[Any]:
        ((kind, value),) = structure.items()
        if kind in ("dict", "tuple"):
            parts = dict(value if kind == "dict" else enumerate(value))
            columns = [self._rows(part, f"{name}/{key}".lstrip("/")) for key, part in parts.items()]
            if len(set(map(len, columns))) > 1:
                raise ValueError(f"the parts of its observations have unlike lengths: {list(map(len, columns))}")
            return [dict(zip(parts, row, strict=True)) if kind == "dict" else row for row in zip(*columns, strict=True)]
        usual = [prefix + name for prefix in _PREFIXES if prefix + name in self._columns]
        if not (keys := self._keys.get(name) or usual[:1]):
            raise self._missing(name)
        shape = value if kind == "box" else np.shape(value[0])
        column = self._joined(keys, math.prod(shape), f"part '{name}'").reshape(-1, *shape)
        return list(column if kind == "box" else column.astype(int))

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
        if len(bad := np.argwhere(~np.isfinite(np.atleast_1d(values)))):
            raise ValueError(f"'{key}' is NaN or infinite at step {bad[0][0]}")
        return values

    def _missing(self, role: str, size: str = "") -> ValueError:
        advice = f"Say which, as in keys: {{{role}: KEY}}, or {{{role}: [KEY, KEY]}} to join several"
        return ValueError(f"it has no key for '{role}'{size}. It has {self._listing()}. {advice}")

    def _listing(self) -> str:
        return ", ".join(f"{key} {list(np.shape(column))}" for key, column in self._columns.items())


def _part_names(structure: dict[str, Any] | None, prefix: str = "") -> list[str]:
    parts = (structure or {}).get("dict", ())
    return [name for key, part in parts for name in (prefix + key, *_part_names(part, f"{prefix}{key}/"))]
