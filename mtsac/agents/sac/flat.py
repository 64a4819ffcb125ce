"""A network as a pure function of one vector, so that the optimiser is one operation and not one for each layer."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from mtsac.agents.sac.part import register_plain_tensors
from mtsac.core.recording import recording
from mtsac.networks.building import with_auxiliary_loss


class Pass(NamedTuple):
    """One call of a network."""

    outputs: Tensor
    losses: list[Tensor]  # its auxiliary loss, if it has one
    logged: dict[str, Tensor]


class FlatNetwork:
    def __init__(self, module: nn.Module) -> None:
        register_plain_tensors(module)
        self.low_precision = False
        self.module = module
        claims = vars(type(module))  # not inherited: a subclass has its own forward
        self.vectorisable = bool(claims.get("vectorisable"))
        self.takes_rows_by_task = bool(claims.get("takes_rows_by_task"))
        self._like = module.state_dict(keep_vars=True)

    def to(self, device: torch.device) -> None:
        self.module.to(device)

    def vector(self) -> Tensor:
        return torch.cat([tensor.detach().float().flatten() for tensor in self._like.values()])

    def named(self, vector: Tensor) -> dict[str, Tensor]:
        parts = torch.split(vector, [like.numel() for like in self._like.values()])
        # Buffers and frozen weights ride along with a gradient of zero.
        return {
            name: part.view(like.shape) if like.requires_grad else part.detach().view(like.shape).to(like.dtype)
            for (name, like), part in zip(self._like.items(), parts, strict=True)
        }

    def replaced(self, vectors: Tensor, tensors: dict[str, Tensor]) -> Tensor:
        """One vector or several, with these of their named tensors replaced."""
        start = 0
        for name, like in self._like.items():
            if name in tensors:
                values = tensors[name].flatten().expand(*vectors.shape[:-1], -1)
                vectors = vectors.slice_scatter(values, vectors.ndim - 1, start, start + like.numel())
            start += like.numel()
        return vectors

    def __call__(self, vector: Tensor, inputs: Tensor, task: Tensor) -> Pass:
        precision = torch.autocast(vector.device.type, torch.bfloat16, enabled=self.low_precision, cache_enabled=False)
        with precision, recording() as logged:
            result = torch.func.functional_call(self.module, self.named(vector), (inputs, task), tie_weights=False)
        outputs, loss = with_auxiliary_loss(result)
        return Pass(outputs.float(), [] if loss is None else [loss.float()], means(logged))

    def each(self, vectors: Tensor, inputs: Tensor, task: Tensor) -> Pass:
        """A call for each of several vectors, stacked."""
        if self.vectorisable:
            # A copy for each, or vmap lays the first layer out transposed, which slows all that follows it.
            copies = inputs.expand(len(vectors), *inputs.shape)
            stacked: Pass = torch.func.vmap(self, in_dims=(0, 0, None))(vectors, copies, task)
        else:
            stacked = tree_map(lambda *each: torch.stack(each), *(self(vector, inputs, task) for vector in vectors))
        return stacked

    def each_by_task(self, vectors: Tensor, inputs: Tensor, tasks: int, group: int) -> Pass:
        """As `each`, for batches end to end that have `group` rows of each task in turn."""
        by_task = inputs.view(-1, tasks, group, inputs.shape[1]).transpose(0, 1).flatten(1, 2)
        call = self.each(vectors, by_task, torch.arange(tasks))

        def in_order(values: Tensor) -> Tensor:
            return torch.unflatten(values, 2, (-1, group)).transpose(1, 2).flatten(1, 3)

        losses = [in_order(loss) if loss.shape == call.outputs.shape[:3] else loss for loss in call.losses]
        return Pass(in_order(call.outputs), losses, call.logged)

    def in_groups(self, copies: Tensor, inputs: Tensor, task: Tensor) -> Pass:
        """As `__call__`, with a copy of the weights, [groups, weights], for each of equal groups of rows."""
        groups = len(copies), -1
        call: Pass = torch.func.vmap(self)(copies, inputs.reshape(*groups, inputs.shape[1]), task.view(groups))
        losses = [loss.reshape(groups).expand(call.outputs.shape[:2]).flatten() for loss in call.losses]
        return Pass(call.outputs.flatten(0, 1), losses, call.logged)

    def each_in_groups(self, copies: Tensor, inputs: Tensor, task: Tensor) -> Pass:
        """As `each`, with copies of shape [vectors, groups, weights]."""
        stacked: Pass = torch.func.vmap(self.in_groups, (0, 0, None))(copies, inputs.expand(len(copies), -1, -1), task)
        return stacked


def means(logged: dict[str, Tensor | float]) -> dict[str, Tensor]:
    return {key: torch.as_tensor(value).detach().float().mean() for key, value in logged.items()}
