"""Describes Gymnasium's spaces as plain values, so that a policy can read observations with no task at hand."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from mtsac.spaces.action_tree import Path
from mtsac.spaces.images import is_image
from mtsac.spaces.task_spaces import key_name

Structure = dict[str, Any]


def describe(space: Space[Any]) -> Structure:
    """Describe a space. A TypeError names a space that has no fixed size."""
    match space:
        case spaces.Dict():
            return {"dict": [[key, describe(inner)] for key, inner in space.items()]}  # pairs keep their order in JSON
        case spaces.Tuple():
            return {"tuple": [describe(inner) for inner in space]}
        case spaces.Discrete():
            return {"discrete": [int(space.n), int(space.start)]}
        case spaces.MultiDiscrete():
            return {"multi_discrete": [space.nvec.tolist(), space.start.tolist()]}
        case spaces.Box() | spaces.MultiBinary():
            return {"box": list(space.shape or ())}
    raise TypeError(f"{type(space).__name__} observations are not supported")


def rebuild(structure: Structure, in_bytes: Collection[str] = (), path: Path = ()) -> Space[Any]:
    """Make a space from its description. Each Box is unbounded and of float64, but for the keys `in_bytes`."""
    ((kind, value),) = structure.items()
    match kind:
        case "dict":
            return spaces.Dict([(key, rebuild(inner, in_bytes, (*path, key))) for key, inner in value], sort_keys=False)
        case "tuple":
            return spaces.Tuple([rebuild(inner, in_bytes, (*path, index)) for index, inner in enumerate(value)])
        case "discrete":
            return spaces.Discrete(value[0], start=value[1])
        case "multi_discrete":
            return spaces.MultiDiscrete(value[0], start=value[1])
    if key_name(path, is_image=True) in in_bytes:
        return spaces.Box(0, 255, value, np.uint8)
    return spaces.Box(-float("inf"), float("inf"), value, float)


def unflatten(structure: Any, in_bytes: Collection[str], rows: Iterable[Any]) -> list[Any]:
    """Undo Gymnasium's `flatten` for each row. The keys `in_bytes` are uint8 images."""
    space = rebuild(structure, in_bytes)
    return [spaces.unflatten(space, row) for row in rows]


def boxes_in(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, spaces.Box]]:
    """Yield each Box of a space, with the dict keys and tuple indices that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, inner in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from boxes_in(inner, (*path, key))
    elif isinstance(space, spaces.Box):
        yield path, space


def images_in(space: Space[Any]) -> list[str]:
    """List the observation keys that are 8-bit images."""
    return [key_name(path, is_image=True) for path, box in boxes_in(space) if is_image(box.shape, box.dtype)]
