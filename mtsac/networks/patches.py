"""Plans the default image encoder's layers. This needs no torch, so that an actor in numpy can follow the same plan.

The encoder's convolutions have a stride that equals their kernel's side. The first kernel covers a patch of pixels, and
each later kernel is 2 by 2. Since kernels never overlap, the pixels can be put in an order that makes every convolution
a reshape and one matrix product.
"""

import math
from typing import NamedTuple

import numpy as np

_LAST_SIDE = 6  # layers are added until the feature map's longer side is at most this
# Pairs of an image's least shorter side, and the side of the first layer's kernel for such an image.
_PATCH_SIDES = (32, 4), (12, 2), (0, 1)


class PatchPlan(NamedTuple):
    """How an image is cut up."""

    patch: int  # the side of the first kernel
    halvings: int  # how many 2 by 2 layers follow
    last_map: tuple[int, int]  # the height and the width of the last feature map

    @classmethod
    def of(cls, height: int, width: int) -> "PatchPlan":
        patch = next(side for least, side in _PATCH_SIDES if min(height, width) >= least)
        halvings = max(math.ceil(math.log2(max(height, width) / patch / _LAST_SIDE)), 0)
        cell = patch * 2**halvings
        return cls(patch, halvings, (math.ceil(height / cell), math.ceil(width / cell)))

    def line_starts(self) -> np.ndarray:
        """Return the y and the x at which each line of each patch starts, [2, lines]. They may lie past the image.

        The order puts the four inputs of every 2 by 2 kernel next to each other, in every layer.
        """
        patch, halvings = self.patch, self.halvings
        tops, lefts = (patch * np.arange(side * 2**halvings) for side in self.last_map)
        y = (tops[:, None] + np.arange(patch)).reshape(-1, 1, *[2, 1] * halvings, patch)
        x = lefts.reshape(1, -1, *[1, 2] * halvings, 1)
        return np.stack([grid.ravel() for grid in np.broadcast_arrays(y, x)])
