"""The default image encoder, `conv`."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from mtsac.networks.layers import Dense
from mtsac.networks.patches import PatchPlan
from mtsac.spaces.task_spaces import Shape


class Convolutions(nn.Module):
    """A small convolutional network for each image. Their embeddings are joined end to end.

    In training mode, each row's image is shifted at random by up to `shift` times its shorter side.
    """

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
    """The network for one image: the convolutions that `patches.py` describes, and then a linear layer."""

    def __init__(self, shape: Shape, outputs: int, channels: Sequence[int], shift: float) -> None:
        super().__init__()
        colours, height, width = shape
        patch, halvings, last_map = plan = PatchPlan.of(height, width)
        self._patch = patch
        self._max_shift = int(shift * min(height, width))
        self.register_buffer("_starts", torch.tensor(plan.line_starts()), persistent=False)

        depths = [channels[min(layer, len(channels) - 1)] for layer in range(halvings + 1)]
        self._layer_inputs = [
            patch**2 * colours,
            *(4 * depth for depth in depths[:-1]),
            math.prod(last_map) * depths[-1],
        ]
        sizes = zip(self._layer_inputs, [*depths, outputs], strict=True)
        self.layers = nn.ModuleList(Dense(fan_in, fan_out, bound=math.sqrt(6 / fan_in)) for fan_in, fan_out in sizes)
        for layer in self.layers:
            nn.init.zeros_(layer.get_parameter("bias"))

    def forward(self, image: Tensor) -> Tensor:
        x = self._patches(image)
        for index, (layer, inputs) in enumerate(zip(self.layers, self._layer_inputs, strict=True)):
            x = layer((x.relu() if index else x).reshape(-1, inputs))
        return torch.layer_norm(x, x.shape[1:]).tanh()

    def _patches(self, image: Tensor) -> Tensor:
        """Return the centred pixels as [rows, lines, numbers], where a line is one row of pixels of one patch."""
        rows, colours, height, width = image.shape
        patch = self._patch
        row = torch.arange(rows, device=image.device)[:, None]
        y, x = self.get_buffer("_starts")
        if self.training and self._max_shift:
            shifts = torch.randint(-self._max_shift, self._max_shift + 1, (2, *row.shape), device=image.device)
            y, x = y + shifts[0], x + shifts[1]
        starts = (row * height + y.clamp(0, height - 1)) * width + x.clamp(0, width - patch)
        pixels = (image.permute(0, 2, 3, 1) - 0.5).contiguous()
        # An overlapping view, whose row i is the line that starts at pixel i.
        lines = pixels.as_strided((rows * height * width - patch + 1, patch * colours), (colours, 1))
        return lines[starts]
