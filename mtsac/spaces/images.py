"""From an image as a camera gives it to one as a policy sees it. These work on numpy's arrays and torch's tensors."""

import math
from typing import Any, NamedTuple

from mtsac.spaces.task_spaces import Shape

_SMALLEST_GREY = 32  # a table of bytes with shorter sides, and no axis for channels, is taken for numbers


def is_image(shape: Shape, dtype: object) -> bool:
    return dtype == "uint8" and (len(shape) in (3, 4) or (len(shape) == 2 and min(shape) >= _SMALLEST_GREY))


class ImageFormat(NamedTuple):
    """How an array holds its frames, and by how much they are scaled down."""

    frames: int
    height: int
    width: int
    channels: int
    channels_first: bool
    factor: int

    @classmethod
    def of(cls, shape: Shape, longest_side: int) -> "ImageFormat":
        *stack, a, b, c = (*shape, 1) if len(shape) == 2 else shape
        first = a < c or a != b == c
        height, width, channels = (b, c, a) if first else (a, b, c)
        factor = min(math.ceil(max(height, width) / longest_side), height, width)
        return cls(math.prod(stack), height, width, channels, first, factor)

    @property
    def shape(self) -> Shape:
        """As it is seen: height, width, and the channels of all frames."""
        return self.height // self.factor, self.width // self.factor, self.frames * self.channels

    def seen(self, images: Any) -> Any:
        """[rows, numbers] from 0 to 255. Each is the rounded mean of a square of pixels."""
        (height, width, _), factor, channels = self.shape, self.factor, self.channels
        if self.channels_first:
            images = images.reshape(-1, channels, self.height, self.width).swapaxes(1, 2).swapaxes(2, 3)
        images = images.reshape(-1, self.height, self.width, channels)
        if factor > 1:
            bands = images[:, : height * factor, : width * factor].reshape(-1, factor, width * factor * channels).sum(1)
            images = (bands.reshape(-1, factor, channels).sum(1) / factor**2).round()
        by_frame = images.reshape(-1, self.frames, height * width, channels)
        return by_frame.swapaxes(1, 2).reshape(-1, math.prod(self.shape))
