"""Lean stepping for DeepMind Control: less time in Python around the physics, with results that are equal to the bit.

A stock task spends most of its Python time on two things. It looks up the names of bodies and joints again at each
step, and it calls array code on single numbers. `make_lean` replaces both in one environment. Other environments in the
same process stay as they are.
"""

from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from dm_control.utils import rewards

COVERED_VERSION = "1.0.28"  # the only version of dm_control that gets lean stepping, which uses its private names


def make_lean(env: Any) -> None:
    """Give one dm_control environment cached name lookups, and a faster `rewards.tolerance`."""
    physics = env.physics
    physics._named = SimpleNamespace(data=_CachedFields(physics.named.data), model=_CachedFields(physics.named.model))
    fast_globals = {"rewards": SimpleNamespace(tolerance=_tolerance)}
    for name in ("get_reward", "_get_reward"):
        if method := getattr(type(env.task), name, None):
            # The task's own code runs unchanged. Only the global name `rewards` leads elsewhere.
            scope = method.__globals__ | fast_globals
            function = FunctionType(method.__code__, scope, name, method.__defaults__, method.__closure__)
            setattr(env.task, name, MethodType(function, env.task))


class _CachedFields:
    """Stands in for `physics.named.data` or `physics.named.model`."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        field = _CachedField(getattr(self._stock, name))
        vars(self)[name] = field  # so that the next access does not come here
        return field


class _CachedField:
    """Stands in for an array with named rows and columns, and remembers the index that each name stands for."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self._array = stock._field
        self._indices: dict[str, Any] = {}

    def __getitem__(self, key: Any) -> Any:
        text = repr(key)  # a key may hold lists and slices, which cannot be hashed
        if (index := self._indices.get(text)) is None:
            index = self._indices[text] = self._stock._convert_key(key)
        return self._array[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._stock[key] = value

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)


def _tolerance(
    x: Any, bounds: Any = (0.0, 0.0), margin: float = 0.0, sigmoid: str = "gaussian", value_at_margin: float = 0.1
) -> Any:
    """Compute `rewards.tolerance` for one float. Pass any other case on to the original."""
    lower, upper = bounds
    if not (isinstance(x, float) and margin >= 0 and lower <= upper):
        return rewards.tolerance(x, bounds, margin, sigmoid, value_at_margin)
    is_inside = lower <= x <= upper
    if is_inside or not margin:
        return float(is_inside)
    distance = (lower - x if x < lower else x - upper) / margin
    return float(rewards._sigmoids(distance, value_at_margin, sigmoid))
