"""Converts between a task's own actions and *flat actions*, which are what rollouts and stored episodes hold.

An action may have several *parts*, as a Dict or a Tuple has. A part is either continuous, or made of *choices*, as
a Discrete, a MultiDiscrete or a MultiBinary is. A flat action has one number for each continuous dimension and for each
choice. A Dict's parts come in the order of their names, so the order in which a task declares them never matters.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from gymnasium import Space

Structure = dict[str, Any]  # plain values that describe the parts, and how they are nested
Path = tuple[str | int, ...]


class ActionPart(NamedTuple):
    """One array of an action."""

    path: Path  # the dict keys and tuple indices that lead to the array
    shape: tuple[int, ...]
    dtype: str
    is_choice: bool
    start: int  # its first column in a flat action

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))


class ActionTree:
    """The parts of one task's actions, with the bounds of each column of a flat action."""

    def __init__(self, structure: Structure, low: Sequence[float], high: Sequence[float]) -> None:
        self.structure, self.low, self.high = structure, np.array(low, float), np.array(high, float)
        self.parts = parts_of(structure)
        self.is_choice = np.concatenate([np.full(math.prod(part.shape), part.is_choice) for part in self.parts])
        first = self.parts[0]
        # A Box or a Discrete is not mixed. Its flat actions keep the space's own shape and type.
        self.is_mixed = bool(first.path or (first.is_choice and first.shape))
        self._is_box = not (first.path or first.is_choice)
        self.flat_shape = (len(self.low),) if self.is_mixed else first.shape

    @classmethod
    def of(cls, space: "Space[Any]") -> "ActionTree":
        """Describe a Gymnasium space. A TypeError names a part that a policy cannot have."""
        bounds: list[NDArray[Any]] = []
        structure = _describe(space, bounds)
        low, high = np.concatenate(bounds, axis=1)
        return cls(structure, low, high)

    @property
    def option_counts(self) -> tuple[int, ...]:
        """The number of options that each choice has."""
        return tuple(int(count) for count in (self.high - self.low + 1)[self.is_choice])

    @property
    def resting_action(self) -> NDArray[np.float64]:
        """The flat action that is as near to zero as the bounds allow."""
        return np.asarray(np.clip(0.0, self.low, self.high))

    def flatten(self, actions: Any, rows: int | None = None) -> NDArray[np.float64]:
        """Flatten one action, or a batch of so many `rows`. A ValueError says which part is wrong."""
        batch = () if rows is None else (rows,)
        columns = []
        for part in self.parts:
            values = _take(actions, part)
            if values.size != math.prod((*batch, *part.shape)) or values.shape[: len(batch)] != batch:
                raise ValueError(f"{_describe_part(part)} has shape {values.shape}, and needs {(*batch, *part.shape)}")
            columns.append(values.reshape(*batch, -1))
        return np.concatenate(columns, axis=-1)

    def checked(self, actions: Any, rows: int | None = None) -> NDArray[np.float64]:
        """Flatten actions that a user gave, and clip them to the bounds. Refuse NaN, and unknown parts or options."""
        _check_nesting(self.structure, actions)
        flat = self.flatten(actions, rows)
        if not np.isfinite(flat).all():
            raise ValueError(f"the action must be finite, not {actions!r}")
        clipped: NDArray[np.float64] = flat.clip(self.low, self.high)
        if len(wrong := np.nonzero(self.is_choice & (np.rint(clipped) != flat))[-1]):
            part = next(part for part in self.parts if wrong[0] < part.columns.stop)
            low, high = self.low[wrong[0]], self.high[wrong[0]]
            given = _take(actions, part).tolist()
            raise ValueError(f"{_describe_part(part)} must be a whole number from {low:g} to {high:g}, not {given}")
        return clipped

    def unflatten(self, flat: NDArray[Any]) -> Any:
        """Return a flat action, or a batch of them, in the task's own structure. A lone choice becomes an int."""
        if self._is_box:  # the usual case, in a tenth of the time
            return flat.reshape(flat.shape[:-1] + self.flat_shape).astype(self.parts[0].dtype)
        arrays = (flat[..., part.columns].reshape((*flat.shape[:-1], *part.shape)) for part in self.parts)
        typed = (
            int(array) if part.is_choice and not array.ndim else array.astype(part.dtype)
            for part, array in zip(self.parts, arrays, strict=True)
        )
        return _nest(self.structure, typed)


def mixed_tree(space: "Space[Any]") -> ActionTree | None:
    """Return the tree of a space that has mixed actions, or None for a Box or a Discrete."""
    from gymnasium import spaces

    return None if isinstance(space, spaces.Box | spaces.Discrete) else ActionTree.of(space)


def single_part(shape: Sequence[int], dtype: object, is_choice: bool) -> Structure:
    """Describe an action that is one array."""
    return {"choices" if is_choice else "box": {"shape": list(map(int, shape)), "dtype": str(dtype)}}


def parts_of(structure: Structure) -> list[ActionPart]:
    """List an action's parts in the order of their columns."""
    parts: list[ActionPart] = []

    def visit(node: Structure, path: Path) -> None:
        ((kind, value),) = node.items()
        if kind in ("dict", "tuple"):
            for key, inner in value if kind == "dict" else enumerate(value):
                visit(inner, (*path, key))
        else:
            start = parts[-1].columns.stop if parts else 0
            parts.append(ActionPart(path, tuple(value["shape"]), value["dtype"], kind == "choices", start))

    visit(structure, ())
    return parts


def join_parts(actions: Any) -> NDArray[Any]:
    """Flatten an episode's actions with no task at hand. Actions that are one array stay as they are."""
    if isinstance(actions, Mapping):
        actions = tuple(actions[key] for key in sorted(actions))
    if not isinstance(actions, tuple):
        return np.asarray(actions)
    return np.concatenate([array.reshape(len(array), -1) for array in map(join_parts, actions)], 1, dtype=float)


def _describe(space: "Space[Any]", bounds: list[NDArray[Any]]) -> Structure:
    """Describe a space, and append the low and the high row of each of its parts to `bounds`."""
    from gymnasium import spaces  # which takes 40 ms that a reader of files need not spend

    low: Any
    high: Any
    match space:
        case spaces.Dict() if len(space):
            return {"dict": [[key, _describe(space[key], bounds)] for key in sorted(space)]}
        case spaces.Tuple() if len(space):
            return {"tuple": [_describe(inner, bounds) for inner in space]}
        case spaces.Discrete():
            low, high = space.start, space.start + space.n - 1
        case spaces.MultiDiscrete():
            low, high = space.start, space.start + space.nvec - 1
        case spaces.MultiBinary():
            low, high = np.zeros(space.shape), np.ones(space.shape)
        case spaces.Box() if space.low.dtype.kind == "f":
            low, high = space.low, space.high
        case _:
            raise TypeError(
                f"actions in {space} are not supported, only a float Box, Discrete, MultiDiscrete and MultiBinary, "
                "or a Dict or a Tuple of those"
            )
    bounds.append(np.array([np.ravel(low), np.ravel(high)], float))
    return single_part(np.shape(low), space.dtype, is_choice=not isinstance(space, spaces.Box))


def _nest(structure: Structure, arrays: Iterator[Any]) -> Any:
    ((kind, value),) = structure.items()
    if kind == "dict":
        return {key: _nest(inner, arrays) for key, inner in value}
    return tuple([_nest(inner, arrays) for inner in value]) if kind == "tuple" else next(arrays)


def _check_nesting(structure: Structure, actions: Any) -> None:
    """Refuse a dict or a tuple that has other parts than the structure has."""
    ((kind, value),) = structure.items()
    if kind == "dict":
        parts = dict(value)
        if not isinstance(actions, Mapping) or set(actions) != set(parts):
            raise ValueError(f"expected a dict with the parts {', '.join(parts)}, not {actions!r:.200}")
        for key, inner in parts.items():
            _check_nesting(inner, actions[key])
    elif kind == "tuple":
        if not isinstance(actions, tuple | list) or len(actions) != len(value):
            raise ValueError(f"expected a tuple of {len(value)} parts, not {actions!r:.200}")
        for inner, part in zip(value, actions, strict=True):
            _check_nesting(inner, part)


def _take(actions: Any, part: ActionPart) -> NDArray[np.float64]:
    values = actions
    try:
        for step in part.path:
            if not isinstance(values, Mapping if isinstance(step, str) else tuple | list):
                raise LookupError
            values = values[step]  # type: ignore[index]
        return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values, float)
    except LookupError:
        raise ValueError(f"{_describe_part(part)} is missing from {actions!r:.200}") from None
    except (TypeError, ValueError):
        raise ValueError(f"{_describe_part(part)} must be numbers, not {values!r:.200}") from None


def _describe_part(part: ActionPart) -> str:
    return f"the action's part '{part.name}'" if part.path else "the action"
