"""Faster versions, for single values, of the array functions that Meta-World's tasks call.

Each function keeps the original's order of operations, so its result is equal to the bit. It passes the cases that it
does not cover on to the original.
"""

import math
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from metaworld.utils import reward_utils as stock_reward_utils
from numpy.typing import NDArray

_LONG_TAIL_SCALE = math.sqrt(1 / 0.1 - 1)
_GAUSSIAN_SCALE = float(np.sqrt(-2 * np.log(0.1)))
_DOUBLE = np.dtype(np.float64)


def tolerance(
    x: Any, bounds: tuple[float, float] = (0.0, 0.0), margin: Any = 0.0, sigmoid: str = "gaussian", **rest: Any
) -> Any:
    """Compute `reward_utils.tolerance`: 1 within the bounds, and falling to 0.1 at `margin` outside of them."""
    lower, upper = bounds
    if rest or not (isinstance(x, float) and margin > 0 and lower <= upper and sigmoid in ("long_tail", "gaussian")):
        return stock_reward_utils.tolerance(x, bounds, margin, sigmoid, **rest)
    if lower <= x <= upper:
        return 1.0
    distance = (lower - x if x < lower else x - upper) / margin
    if sigmoid == "long_tail":
        return float(1 / ((distance * _LONG_TAIL_SCALE) ** 2 + 1))
    return float(np.exp(-0.5 * (distance * _GAUSSIAN_SCALE) ** 2))


def norm(x: Any, ord: Any = None) -> Any:
    """Compute `np.linalg.norm`."""
    if type(x) is np.ndarray and x.ndim == 1 and x.dtype is _DOUBLE and ord in (None, 2):
        return np.float64(math.sqrt(x.dot(x)))
    return np.linalg.norm(x, ord)


class Rotation:
    """Stands in for scipy's `Rotation.from_matrix(matrix).as_quat()`, for one orthogonal matrix."""

    def __init__(self, matrix: NDArray[np.float64]) -> None:
        self._matrix = matrix.tolist()

    @classmethod
    def from_matrix(cls, matrix: NDArray[np.float64]) -> "Rotation":
        return cls(matrix)

    def as_quat(self) -> NDArray[np.float64]:
        (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = self._matrix
        trace = xx + yy + zz
        largest = max(xx, yy, zz, trace)
        if xx == largest:
            x, y, z, w = 1 - trace + 2 * xx, yx + xy, zx + xz, zy - yz
        elif yy == largest:
            x, y, z, w = xy + yx, 1 - trace + 2 * yy, zy + yz, xz - zx
        elif zz == largest:
            x, y, z, w = xz + zx, yz + zy, 1 - trace + 2 * zz, yx - xy
        else:
            x, y, z, w = zy - yz, xz - zx, yx - xy, 1 + trace
        length = math.sqrt(x * x + y * y + z * z + w * w)
        return np.array((x / length, y / length, z / length, w / length))


def _module_with(module: ModuleType, **replaced: Any) -> SimpleNamespace:
    """Return a stand-in for a module, with some of its names replaced."""
    return SimpleNamespace(**{**vars(module), **replaced})


# The global names in the tasks' code, and what lean tasks find under them instead.
REPLACEMENTS = {
    "np": _module_with(np, linalg=_module_with(np.linalg, norm=norm)),
    "reward_utils": _module_with(stock_reward_utils, tolerance=tolerance),
    "tolerance": tolerance,
    "Rotation": Rotation,
}
