"""A network as a pure function of one vector, so that the optimiser is one operation and not one for each layer."""

import torch
from torch import Tensor, nn


class FlatNetwork:
    def __init__(self, module: nn.Module, low_precision: bool = False) -> None:
        self._module = module
        self._low_precision = low_precision
        self._like = module.state_dict(keep_vars=True)

    def vector(self) -> Tensor:
        return torch.cat([tensor.detach().float().flatten() for tensor in self._like.values()])

    def named(self, vector: Tensor) -> dict[str, Tensor]:
        parts = torch.split(vector, [like.numel() for like in self._like.values()])
        # Buffers and frozen weights ride along with a gradient of zero.
        return {
            name: part.view(like.shape) if like.requires_grad else part.detach().view(like.shape).to(like.dtype)
            for (name, like), part in zip(self._like.items(), parts, strict=True)
        }

    def __call__(self, vector: Tensor, inputs: Tensor, task: Tensor) -> Tensor:
        with torch.autocast(vector.device.type, torch.bfloat16, enabled=self._low_precision, cache_enabled=False):
            outputs: Tensor = torch.func.functional_call(self._module, self.named(vector), (inputs, task))
        return outputs.float()
