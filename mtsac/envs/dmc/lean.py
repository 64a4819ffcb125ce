"""Cuts the Python around one environment's physics, and keeps every bit of its results.

Most of it goes on looking names up anew at each step, and on array code that is given single numbers. Only that
environment is changed, so stock ones in the same process stay stock.
"""

from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from dm_control.utils import rewards

COVERED_VERSION = "1.0.28"  # this uses private names of dm_control


def make_lean(env: Any) -> None:
    physics, task = env.physics, env.task
    physics._named = SimpleNamespace(data=_Fields(physics.named.data), model=_Fields(physics.named.model))
    quick = {"rewards": SimpleNamespace(tolerance=_tolerance)}
    for name in ("get_reward", "_get_reward"):
        if method := getattr(type(task), name, None):
            scope = method.__globals__ | quick
            rebound = FunctionType(method.__code__, scope, name, method.__defaults__, method.__closure__)
            setattr(task, name, MethodType(rebound, task))


class _Fields:
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __getattr__(self, name: str) -> Any:
        field = vars(self)[name] = _Field(getattr(self._stock, name))
        return field


class _Field:
    """An array with named rows and columns, which remembers where each name leads."""

    def __init__(self, stock: Any) -> None:
        self._stock, self._array, self._places = stock, stock._field, dict[str, Any]()

    def __getitem__(self, key: Any) -> Any:
        if (place := self._places.get(text := repr(key))) is None:
            place = self._places[text] = self._stock._convert_key(key)
        return self._array[place]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._stock[key] = value

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)


def _tolerance(
    x: Any, bounds: Any = (0.0, 0.0), margin: float = 0.0, sigmoid: str = "gaussian", value_at_margin: float = 0.1
) -> Any:
    lower, upper = bounds
    if not (isinstance(x, float) and margin >= 0 and lower <= upper):
        return rewards.tolerance(x, bounds, margin, sigmoid, value_at_margin)
    if (inside := lower <= x <= upper) or not margin:
        return float(inside)
    return float(rewards._sigmoids((lower - x if x < lower else x - upper) / margin, value_at_margin, sigmoid))
