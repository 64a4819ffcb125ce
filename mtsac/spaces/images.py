"""Turns an image as a camera gives it into one as a policy sees it. This works on numpy arrays and torch tensors."""

import math
from typing import Any, NamedTuple

from mtsac.spaces.task_spaces import Shape

_SMALLEST_GREY = 32  # a table of bytes with a shorter side, and no axis for channels, is taken for numbers
_SMALLEST_SIDE = 16  # a block of floats with a shorter side is taken for numbers


def is_image(shape: Shape, dtype: object) -> bool:
    """Return whether an array is an 8-bit image, or a stack of them."""
    return dtype == "uint8" and (len(shape) in (3, 4) or (len(shape) == 2 and min(shape) >= _SMALLEST_GREY))


def has_image_shape(shape: Shape) -> bool:
    """Return whether an array is large enough to be taken for an image, whatever its dtype."""
    if len(shape) == 2:
        return min(shape) >= _SMALLEST_GREY
    return len(shape) in (3, 4) and min(ImageFormat.of(shape, max(shape)).shape[:2]) >= _SMALLEST_SIDE


def as_bytes(images: Any, black: Any, white: Any) -> Any:
    """Map float images to whole numbers from 0 to 255. NaN, which a depth camera gives for no reading, is black."""
    levels = ((images - black) * (255 / (white - black))).clip(0, 255).round()
    levels[levels != levels] = 0
    return levels


class ImageFormat(NamedTuple):
    """How an array holds its frames, and by which factor they are scaled down."""

    frames: int
    height: int
    width: int
    channels: int
    channels_first: bool
    factor: int

    @classmethod
    def of(cls, shape: Shape, longest_side: int) -> "ImageFormat":
        """Read the format from an array's shape. The shorter of the two outer axes is taken for the channels."""
        *stack, first, middle, last = (*shape, 1) if len(shape) == 2 else shape
        channels_first = first < last or first != middle == last
        height, width, channels = (middle, last, first) if channels_first else (first, middle, last)
        factor = min(math.ceil(max(height, width) / longest_side), height, width)
        return cls(math.prod(stack), height, width, channels, channels_first, factor)

    @property
    def shape(self) -> Shape:
        """The shape that the policy sees: height, width, and the channels of all frames."""
        return self.height // self.factor, self.width // self.factor, self.frames * self.channels

    def seen(self, images: Any) -> Any:
        """Scale images down, and flatten each to a row. Each value is the rounded mean of a square of pixels."""
        (height, width, _), factor, channels = self.shape, self.factor, self.channels
        if self.channels_first:
            images = images.reshape(-1, channels, self.height, self.width).swapaxes(1, 2).swapaxes(2, 3)
        images = images.reshape(-1, self.height, self.width, channels)
        if factor > 1:
            bands = images[:, : height * factor, : width * factor].reshape(-1, factor, width * factor * channels).sum(1)
            images = (bands.reshape(-1, factor, channels).sum(1) / factor**2).round()
        by_frame = images.reshape(-1, self.frames, height * width, channels)
        return by_frame.swapaxes(1, 2).reshape(-1, math.prod(self.shape))
