"""Which images of an observation may be stacks of frames, and how much memory those are expected to take.

A shape does not say where one frame ends and the next begins: 12 channels may be 4 colour frames or 12 grey ones.
So replay cuts a stack into *planes*. A plane is one channel of one frame. `plane_pool.py` stores each distinct plane
once. What this module expects of a shape decides only how much memory is planned, and never which pixels are stored.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtsac.records.spec import PolicySpec
from mtsac.spaces.images import ImageFormat

_SMALLEST_PLANE = 16 * 16  # pixels. The bookkeeping for a smaller plane would cost about as much as sharing saves.
_BOOKKEEPING_BYTES = 230  # for each entry of a pool: its digest, in two dicts
_INDEX_BYTES = 4


class Stack(NamedTuple):
    """An image that may be a stack of frames. A row of pixels holds it as [height, width, planes]."""

    name: str  # of its pool in `Replay.tensors`
    start: int  # its first column in a row of pixels
    plane_size: int  # height times width
    planes: int
    new_planes: int  # how many planes each decision is expected to add. This only sizes the memory.

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.planes * self.plane_size)

    @property
    def index_name(self) -> str:
        """The name of the column that holds each observation's indices into the pool."""
        return f"{self.name}_planes"

    @property
    def bytes_per_row(self) -> int:
        """The memory that one more row takes if the frames overlap as expected."""
        return self.new_planes * (self.plane_size + _BOOKKEEPING_BYTES) + self.planes * _INDEX_BYTES


def stacks_of(spec: PolicySpec) -> list[Stack]:
    """Return the images whose consecutive observations may share frames, in the order of their columns."""
    first_pixel = spec.feature_size - spec.byte_size
    stacks: list[Stack] = []
    for field in spec.layout.fields:
        image = field.image_format
        if image is None or field.start < first_pixel:
            continue
        height, width, planes = image.shape
        new_planes = _planes_per_frame(image) * spec.acting.action_repeat
        if new_planes < planes and height * width >= _SMALLEST_PLANE:
            stacks.append(Stack(f"stack{len(stacks)}", field.start - first_pixel, height * width, planes, new_planes))
    return stacks


def _planes_per_frame(image: ImageFormat) -> int:
    if image.frames > 1:
        return image.channels
    # The task may have put its frames on the channel axis. Expect colour frames if the number allows, or else grey.
    return 3 if image.channels % 3 == 0 else 1


def unstacked_size(spec: PolicySpec) -> int:
    """Return how many bytes of an observation belong to no stack."""
    return spec.byte_size - sum(stack.planes * stack.plane_size for stack in stacks_of(spec))


def without_stacks(pixels: np.ndarray, stacks: Sequence[Stack]) -> np.ndarray:
    """Return these rows of pixels without the columns of the stacks."""
    edges = [edge for stack in stacks for edge in (stack.columns.start, stack.columns.stop)]
    return np.concatenate(np.split(pixels, edges, axis=1)[::2], axis=1)
