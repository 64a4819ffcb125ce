"""The default encoder of images."""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from mtsac.networks.layers import Dense
from mtsac.spaces.task_spaces import Shape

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
        self._patch = patch = next(patch for side, patch in _PATCHES if min(height, width) >= side)
        halvings = max(math.ceil(math.log2(max(height, width) / patch / _LAST_SIDE)), 0)
        self._reach = int(shift * min(height, width))
        blocks = [math.ceil(side / patch / 2**halvings) for side in (height, width)]
        self.register_buffer("_starts", _line_starts(blocks, patch, halvings), persistent=False)
        widths = [channels[min(layer, len(channels) - 1)] for layer in range(halvings + 1)]
        sizes = [(patch**2 * colours, widths[0]), *((4 * a, b) for a, b in itertools.pairwise(widths))]
        sizes.append((math.prod(blocks) * widths[-1], outputs))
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
        (rows, colours, height, width), patch = image.shape, self._patch
        (y, x), row = self.get_buffer("_starts"), torch.arange(rows, device=image.device)[:, None]
        if self.training and self._reach:
            moves = torch.randint(-self._reach, self._reach + 1, (2, *row.shape), device=image.device)
            y, x = y + moves[0], x + moves[1]
        starts = (row * height + y.clamp(0, height - 1)) * width + x.clamp(0, width - patch)
        pixels = (image.permute(0, 2, 3, 1) - 0.5).contiguous()
        lines = pixels.as_strided((rows * height * width - patch + 1, patch * colours), (colours, 1))  # all there are
        return lines[starts]


def _line_starts(blocks: Sequence[int], patch: int, halvings: int) -> Tensor:
    """[2, lines]: the y and x of each line of each patch. Four neighbouring patches at each scale lie together."""
    down, across = (patch * torch.arange(count * 2**halvings) for count in blocks)
    y = (down[:, None] + torch.arange(patch)).view(-1, 1, *[2, 1] * halvings, patch)
    x = across.view(1, -1, *[1, 2] * halvings, 1)
    return torch.stack([one.flatten() for one in torch.broadcast_tensors(y, x)])  # type: ignore[no-untyped-call]
