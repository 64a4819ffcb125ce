"""The update as one graph over a flat list of tensors, gradients included, which is what compilers take."""

import hashlib
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from mtsac.agents.sac.part import load_state
from mtsac.agents.sac.update import Inputs, Report, State, Update


def flattened(state: State, inputs: Inputs) -> list[Tensor]:
    return [*state.values(), *inputs.stored, inputs.uniform, inputs.normal, inputs.rates]


class Source(NamedTuple):
    """A graph as plain values, for another process. Pickling the graph itself would freeze its random numbers."""

    code: str
    constants: dict[str, Tensor]
    inputs: list[tuple[torch.Size, torch.dtype]]

    def digest(self) -> str:
        constants = [(name, tensor.dtype, tensor.tolist()) for name, tensor in self.constants.items()]
        return hashlib.sha256(repr((self.code, constants, self.inputs)).encode()).hexdigest()

    def function(self) -> Callable[..., tuple[Tensor, ...]]:
        scope: dict[str, Any] = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan}
        exec(self.code, scope)
        return lambda *tensors: scope["forward"](SimpleNamespace(**self.constants), *tensors)


def trace(function: Callable[..., Any], example: Sequence[Tensor], decompositions: Any = None) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    return make_fx(function, decompositions, tracing_mode="fake", _allow_non_fake_inputs=True)(*example)


class Traced:
    """It is made from the very objects that the eager update runs, wherever they were defined or patched."""

    def __init__(self, update: Update, state: State, inputs: Inputs, low_precision: bool) -> None:
        self.example, layout = tree_flatten((state, inputs))
        self._names = list(state)

        def flat_update(*tensors: Tensor) -> tuple[Tensor, ...]:
            old, given = tree_unflatten(tensors, layout)
            new, report = update(old, given, low_precision)
            reported, self._report_layout = tree_flatten(report)
            return *(new[name] for name in self._names), *reported

        try:
            self.graph = trace(flat_update, self.example)
        finally:
            load_state(update.parts, state)  # real tensors again
        if any(node.target is torch.ops.aten._local_scalar_dense.default for node in self.graph.graph.nodes):
            raise RuntimeError("a part reads a tensor's value into Python, as with .item()")

    def source(self) -> Source:
        names = {str(node.target) for node in self.graph.graph.nodes if node.op == "get_attr"}
        constants = {name: getattr(self.graph, name).detach() for name in sorted(names)}
        return Source(self.graph.code, constants, [(tensor.shape, tensor.dtype) for tensor in self.example])

    def state_in(self, outputs: Sequence[Tensor]) -> State:
        return dict(zip(self._names, outputs, strict=False))

    def report_in(self, outputs: Sequence[Tensor]) -> Report:
        report: Report = tree_unflatten(outputs[len(self._names) :], self._report_layout)
        return report
