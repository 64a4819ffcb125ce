"""Dict, Tuple and Discrete spaces as plain values, so that a policy can flatten them with no task at hand."""

from collections.abc import Iterator, Mapping
from typing import Any

from gymnasium import Space, spaces

from mtsac.spaces.images import is_image
from mtsac.spaces.task_spaces import Path, part_name

Structure = dict[str, Any]


def describe(space: Space[Any]) -> Structure:
    """A TypeError names a space that has no fixed size."""
    match space:
        case spaces.Dict():
            return {"dict": [[key, describe(part)] for key, part in space.items()]}  # pairs keep their order in JSON
        case spaces.Tuple():
            return {"tuple": [describe(part) for part in space]}
        case spaces.Discrete():
            return {"discrete": [int(space.n), int(space.start)]}
        case spaces.MultiDiscrete():
            return {"multi_discrete": [space.nvec.tolist(), space.start.tolist()]}
        case spaces.Box() | spaces.MultiBinary():
            return {"box": list(space.shape or ())}
    raise TypeError(f"{type(space).__name__} observations are not supported")


def images_in(space: Space[Any], path: Path = ()) -> Iterator[str]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from images_in(part, (*path, key))
    elif isinstance(space, spaces.Box) and is_image(space.shape, space.dtype):
        yield part_name(path, is_image=True)


def rebuild(structure: Structure) -> Space[Any]:
    ((kind, value),) = structure.items()
    match kind:
        case "dict":
            return spaces.Dict([(key, rebuild(part)) for key, part in value], sort_keys=False)
        case "tuple":
            return spaces.Tuple(map(rebuild, value))
        case "discrete":
            return spaces.Discrete(value[0], start=value[1])
        case "multi_discrete":
            return spaces.MultiDiscrete(value[0], start=value[1])
    return spaces.Box(-float("inf"), float("inf"), value, float)


def members(structure: Structure | None, batch: Any) -> Any:
    """Each member's observation. A vector environment batches a Dict or a Tuple part by part, and not by member."""
    ((kind, value),) = (structure or {"box": None}).items()
    if kind == "dict" and isinstance(batch, Mapping):
        given = {key: members(part, batch[key]) for key, part in value if key in batch}  # a policy may not need all
        return [dict(zip(given, row, strict=True)) for row in zip(*given.values(), strict=True)]
    if kind == "tuple" and _is_by_part(structure or {}, batch):
        return list(zip(*map(members, value, batch), strict=True))
    return batch


def _is_by_part(structure: Structure, batch: Any) -> bool:
    ((kind, value),) = structure.items()
    match kind:
        case "dict":
            return isinstance(batch, Mapping) and all(_is_by_part(part, batch.get(key)) for key, part in value)
        case "tuple":
            return isinstance(batch, tuple) and len(batch) == len(value) and all(map(_is_by_part, value, batch))
    return hasattr(batch, "shape") and len(batch.shape) == len(rebuild(structure).shape or ()) + 1
