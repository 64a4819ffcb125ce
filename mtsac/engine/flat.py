"""A network as a pure function of one vector, so that the optimiser is one operation and not one for each layer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from mtsac.engine.part import State, register_plain_tensors
from mtsac.extensions.logged_values import recording
from mtsac.networks.building import with_auxiliary_loss


class Pass(NamedTuple):
    """One call of a network."""

    outputs: Tensor
    losses: list[Tensor]  # its auxiliary loss, if it has one
    logged: State
    buffers: State  # as a call in training mode has left them


class FlatNetwork:
    """The vector is the state_dict, end to end. Several of them, stacked, are an ensemble."""

    def __init__(self, module: nn.Module) -> None:
        register_plain_tensors(module)
        self.module, self.low_precision = module, False
        claims = vars(type(module))  # not inherited: a subclass has its own forward
        self.vectorisable = bool(claims.get("vectorisable"))
        self.takes_rows_by_task = bool(claims.get("takes_rows_by_task"))
        self._like = module.state_dict(keep_vars=True)

    def named(self, vectors: Tensor) -> State:
        pieces = torch.split(vectors, [like.numel() for like in self._like.values()], -1)
        return {
            name: (piece if like.requires_grad else piece.detach().to(like.dtype)).view(vectors.shape[:-1] + like.shape)
            for (name, like), piece in zip(self._like.items(), pieces, strict=True)
        }

    def untrained(self, vectors: Tensor) -> State:
        """Its buffers and frozen weights."""
        return {name: piece for name, piece in self.named(vectors).items() if not self._like[name].requires_grad}

    def replaced(self, vectors: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        start, members = 0, vectors.shape[:-1]
        for name, like in self._like.items():
            if name in tensors:
                values = tensors[name].float().expand(members + like.shape).reshape(*members, -1)
                vectors = vectors.slice_scatter(values, len(members), start, start + like.numel())
            start += like.numel()
        return vectors

    def __call__(self, vectors: Tensor, inputs: Tensor, task: Tensor, training: bool = False) -> Pass:
        if vectors.ndim > 1 and self.vectorisable:
            # A copy for each, or vmap lays the first layer out transposed, which slows all that follows it.
            copies = inputs.expand(len(vectors), *inputs.shape)
            return self._mapped((0, 0, None), vectors, copies, task, training)
        if vectors.ndim > 1:
            each = (self(vector, inputs, task, training) for vector in vectors)
            stacked: Pass = tree_map(lambda *members: torch.stack(members), *each)
            return stacked
        buffers = {name: piece.clone() for name, piece in self.untrained(vectors).items()} if training else {}
        tensors = self.named(vectors) | buffers
        precision = torch.autocast(vectors.device.type, torch.bfloat16, enabled=self.low_precision, cache_enabled=False)
        with precision, recording() as logged:
            result = torch.func.functional_call(self.module.train(training), tensors, (inputs, task), tie_weights=False)
        outputs, loss = with_auxiliary_loss(result)
        buffers = {name: tensors[name].detach().float() for name in buffers}
        return Pass(outputs.float(), [] if loss is None else [loss.float()], means(logged), buffers)

    def by_task(self, vectors: Tensor, inputs: Tensor, tasks: int, group: int, training: bool) -> Pass:
        """Of an ensemble, on batches end to end that have `group` rows of each task in turn."""
        by_task = inputs.view(-1, tasks, group, inputs.shape[1]).transpose(0, 1).flatten(1, 2)
        call = self(vectors, by_task, torch.arange(tasks), training)

        def in_order(values: Tensor) -> Tensor:
            return torch.unflatten(values, 2, (-1, group)).transpose(1, 2).flatten(1, 3)

        losses = [in_order(loss) if loss.shape == call.outputs.shape[:3] else loss for loss in call.losses]
        return call._replace(outputs=in_order(call.outputs), losses=losses)

    def in_groups(self, copies: Tensor, inputs: Tensor, task: Tensor, training: bool) -> Pass:
        """With a copy of the weights, [..., groups, weights], for each of equal groups of rows."""
        if copies.ndim > 2:
            each = torch.func.vmap(self.in_groups, (0, 0, None, None), randomness="different")
            stacked: Pass = each(copies, inputs.expand(len(copies), -1, -1), task, training)
            return stacked
        groups = len(copies), -1
        call = self._mapped((0, 0, 0), copies, inputs.reshape(*groups, inputs.shape[1]), task.view(groups), training)
        losses = [loss.reshape(groups).expand(call.outputs.shape[:2]).flatten() for loss in call.losses]
        buffers = {name: each.mean(0) for name, each in call.buffers.items()}
        return Pass(call.outputs.flatten(0, 1), losses, call.logged, buffers)

    def _mapped(self, over: tuple[int | None, ...], *arguments: Any) -> Pass:
        stacked: Pass = torch.func.vmap(self, (*over, None), randomness="different")(*arguments)
        return stacked


def vector_of(module: nn.Module) -> Tensor:
    return torch.cat([tensor.float().flatten() for tensor in module.state_dict().values()])


def means(logged: Mapping[str, Tensor | float]) -> State:
    return {key: torch.as_tensor(value).detach().float().mean() for key, value in logged.items()}
