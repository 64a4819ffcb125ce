"""Calls a network as a pure function of one vector that holds all its weights.

An optimiser's step is then one operation for the whole network, instead of one for each layer.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from mtsac.engine.plug_in import State, register_plain_tensors
from mtsac.extensions.logged_values import recording
from mtsac.networks.building import with_auxiliary_loss


class ForwardResult(NamedTuple):
    """All that one call of a network gives."""

    outputs: Tensor
    losses: list[Tensor]  # the network's auxiliary loss, or nothing
    logged: State  # what the network gave to `mtsac.log`
    buffers: State  # the buffers after a call in training mode, such as BatchNorm's running statistics


class FlatNetwork:
    """A torch module whose weights are passed to each call, as the tensors of its state_dict end to end.

    `vectors` is [weights] for one network, or [members, weights] for an ensemble, whose outputs are stacked.
    """

    def __init__(self, module: nn.Module) -> None:
        register_plain_tensors(module)
        self.module = module
        self.low_precision = False  # whether matrix products run in bfloat16
        declared = vars(type(module))  # a subclass has its own `forward`, so it does not inherit these promises
        self.vectorisable = bool(declared.get("vectorisable"))
        self.takes_rows_by_task = bool(declared.get("takes_rows_by_task"))
        self._templates = module.state_dict(keep_vars=True)  # for each tensor's shape, type and `requires_grad`

    def named(self, vectors: Tensor) -> State:
        """Split the vectors into the module's tensors, by name."""
        pieces = torch.split(vectors, [template.numel() for template in self._templates.values()], -1)
        tensors = {}
        for (name, template), piece in zip(self._templates.items(), pieces, strict=True):
            values = piece if template.requires_grad else piece.detach().to(template.dtype)
            tensors[name] = values.view(vectors.shape[:-1] + template.shape)
        return tensors

    def untrained(self, vectors: Tensor) -> State:
        """Return the buffers and the frozen weights, by name."""
        return {name: piece for name, piece in self.named(vectors).items() if not self._templates[name].requires_grad}

    def replaced(self, vectors: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        """Return the vectors with these named tensors in place of their own. The arguments are not changed."""
        members = vectors.shape[:-1]
        start = 0
        for name, template in self._templates.items():
            if name in tensors:
                values = tensors[name].float().expand(members + template.shape).reshape(*members, -1)
                vectors = vectors.slice_scatter(values, len(members), start, start + template.numel())
            start += template.numel()
        return vectors

    def __call__(self, vectors: Tensor, inputs: Tensor, task: Tensor, training: bool = False) -> ForwardResult:
        """Run the network, or each member of the ensemble, on the same rows."""
        if vectors.ndim > 1:
            return self._call_ensemble(vectors, inputs, task, training)
        buffers = {name: piece.clone() for name, piece in self.untrained(vectors).items()} if training else {}
        tensors = self.named(vectors) | buffers
        precision = torch.autocast(vectors.device.type, torch.bfloat16, enabled=self.low_precision, cache_enabled=False)
        with precision, recording() as logged:
            result = torch.func.functional_call(self.module.train(training), tensors, (inputs, task), tie_weights=False)
        outputs, loss = with_auxiliary_loss(result)
        buffers = {name: tensors[name].detach().float() for name in buffers}
        return ForwardResult(outputs.float(), [] if loss is None else [loss.float()], mean_values(logged), buffers)

    def call_by_task(
        self, vectors: Tensor, inputs: Tensor, tasks: int, rows_per_task: int, training: bool
    ) -> ForwardResult:
        """Run an ensemble whose class has `takes_rows_by_task` on inputs regrouped to [tasks, rows, inputs].

        `inputs` is one or more batches end to end. A batch has `rows_per_task` rows of each task, in the tasks' order.
        """
        by_task = inputs.view(-1, tasks, rows_per_task, inputs.shape[1]).transpose(0, 1).flatten(1, 2)
        result = self(vectors, by_task, torch.arange(tasks), training)

        def in_batch_order(values: Tensor) -> Tensor:
            return torch.unflatten(values, 2, (-1, rows_per_task)).transpose(1, 2).flatten(1, 3)

        losses = [in_batch_order(loss) if loss.shape == result.outputs.shape[:3] else loss for loss in result.losses]
        return result._replace(outputs=in_batch_order(result.outputs), losses=losses)

    def call_with_task_copies(self, copies: Tensor, inputs: Tensor, task: Tensor, training: bool) -> ForwardResult:
        """Run each task's rows on that task's copy of the weights. `copies` is [..., tasks, weights].

        The batch has equally many rows of each task, in the tasks' order.
        """
        if copies.ndim > 2:  # an ensemble
            call_members = torch.func.vmap(self.call_with_task_copies, (0, 0, None, None), randomness="different")
            stacked: ForwardResult = call_members(copies, inputs.expand(len(copies), -1, -1), task, training)
            return stacked
        by_task = len(copies), -1
        grouped_inputs = inputs.reshape(*by_task, inputs.shape[1])
        result = self._vmap((0, 0, 0), copies, grouped_inputs, task.view(by_task), training)
        losses = [loss.reshape(by_task).expand(result.outputs.shape[:2]).flatten() for loss in result.losses]
        buffers = {name: values.mean(0) for name, values in result.buffers.items()}
        return ForwardResult(result.outputs.flatten(0, 1), losses, result.logged, buffers)

    def _call_ensemble(self, vectors: Tensor, inputs: Tensor, task: Tensor, training: bool) -> ForwardResult:
        if self.vectorisable:
            # With shared inputs, vmap would lay the first layer's outputs out transposed, which slows the later layers.
            member_inputs = inputs.expand(len(vectors), *inputs.shape)
            return self._vmap((0, 0, None), vectors, member_inputs, task, training)
        results = (self(vector, inputs, task, training) for vector in vectors)
        stacked: ForwardResult = tree_map(lambda *members: torch.stack(members), *results)
        return stacked

    def _vmap(self, in_dims: tuple[int | None, ...], *arguments: Any) -> ForwardResult:
        """Call the network under vmap. `in_dims` is for the vectors, the inputs and the task."""
        stacked: ForwardResult = torch.func.vmap(self, (*in_dims, None), randomness="different")(*arguments)
        return stacked


def vector_of(module: nn.Module) -> Tensor:
    """Return the tensors of the module's state_dict end to end, in float32."""
    return torch.cat([tensor.float().flatten() for tensor in module.state_dict().values()])


def mean_values(logged: Mapping[str, Tensor | float]) -> State:
    """Reduce each logged value to its mean, without a gradient."""
    return {key: torch.as_tensor(value).detach().float().mean() for key, value in logged.items()}
