"""The default encoder of images."""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from mtsac.core.spaces import Shape
from mtsac.networks.layers import Dense

_LAST_SIDE = 6  # convolutions go on until the longer side is no more than this
_PATCHES = (32, 4), (12, 2), (0, 1)  # from an image's shorter side on, the side of the first kernel


class Convolutions(nn.Module):
    """`conv`: a tower for each image. In training, each row's image is moved by up to `shift` of its side."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        tasks: int,
        parts: Mapping[str, Shape],
        channels: Sequence[int] = (16, 32, 48, 64),
        shift: float = 0.1,
    ) -> None:
        super().__init__()
        if not 0 <= shift <= 0.5:
            raise ValueError(f"shift is a share of the image's side, from 0 to 0.5, not {shift}")
        self.towers = nn.ModuleList(_Tower(shape, outputs // len(parts), channels, shift) for shape in parts.values())

    def forward(self, parts: Mapping[str, Tensor], task: Tensor) -> Tensor:
        return torch.cat([tower(image) for tower, image in zip(self.towers, parts.values(), strict=True)], 1)


class _Tower(nn.Module):
    """Each stride is its kernel's side. Once the pixels are in the right order, a convolution is one matrix product."""

    def __init__(self, shape: Shape, outputs: int, channels: Sequence[int], shift: float) -> None:
        super().__init__()
        colours, height, width = shape
        self._patch = next(patch for side, patch in _PATCHES if min(height, width) >= side)
        self._halvings = max(math.ceil(math.log2(max(height, width) / self._patch / _LAST_SIDE)), 0)
        self._reach = int(shift * min(height, width))
        block = self._patch * 2**self._halvings
        self._blocks = math.ceil(height / block), math.ceil(width / block)
        widths = [channels[min(layer, len(channels) - 1)] for layer in range(self._halvings + 1)]
        sizes = [(self._patch**2 * colours, widths[0]), *((4 * a, b) for a, b in itertools.pairwise(widths))]
        sizes.append((math.prod(self._blocks) * widths[-1], outputs))
        self._inputs = [a for a, _ in sizes]
        self.layers = nn.ModuleList(Dense(a, b, bound=math.sqrt(6 / a)) for a, b in sizes)
        for layer in self.layers:
            nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, image: Tensor) -> Tensor:
        x = self._patches(image)
        for depth, (layer, width) in enumerate(zip(self.layers, self._inputs, strict=True)):
            x = layer((x.relu() if depth else x).reshape(-1, width))
        return torch.layer_norm(x, x.shape[1:]).tanh()

    def _patches(self, image: Tensor) -> Tensor:
        """Lines of a patch's width, so that those of a patch, and four neighbours at each scale, lie together."""
        (rows, colours, height, width), patch, halvings = image.shape, self._patch, self._halvings
        down, across = (torch.arange(blocks * 2**halvings, device=image.device) for blocks in self._blocks)
        y = (patch * down[:, None] + torch.arange(patch, device=image.device)).view(-1, 1, *[2, 1] * halvings, patch)
        x = (patch * across).view(1, -1, *[1, 2] * halvings, 1)
        row = torch.arange(rows, device=image.device).view(-1, *[1] * y.ndim)
        if self.training and self._reach:
            moves = torch.randint(-self._reach, self._reach + 1, (2, *row.shape), device=image.device)
            y, x = y + moves[0], x + moves[1]
        starts = (row * height + y.clamp(0, height - 1)) * width + x.clamp(0, width - patch)
        pixels = (image.permute(0, 2, 3, 1) - 0.5).contiguous()
        lines = pixels.as_strided((rows * height * width - patch + 1, patch * colours), (colours, 1))  # all there are
        return lines[starts]
