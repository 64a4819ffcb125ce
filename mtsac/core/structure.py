"""Dict, Tuple and Discrete spaces as plain values, so that a policy can flatten them with no task at hand."""

from typing import Any

from gymnasium import Space, spaces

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
