"""The update as one graph over a flat list of tensors, gradients included, which is what compilers take."""

import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from mtsac.engine.part import State


class Program(Protocol):
    """A pure function from state and inputs to new state and a report, with no host synchronisation."""

    def __call__(self, state: State, inputs: State, low_precision: bool = False) -> tuple[State, Any]: ...

    def start(self, device: torch.device) -> tuple[State, State]:
        """The first state, and the inputs, which their owner changes in place between calls."""

    def made_up(self) -> AbstractContextManager[None]:
        """Inside, the inputs hold numbers that are the same on any device."""

    def witnesses(self, state: State, report: Any) -> list[Tensor]:
        """What two devices have to agree on after a call."""


class Source(NamedTuple):
    """A graph as plain values, for another process. Pickling the graph itself would freeze its random numbers."""

    code: str
    constants: dict[str, Tensor]
    inputs: list[tuple[torch.Size, torch.dtype]]

    def digest(self) -> str:
        """Unlike a hash of source files, it covers a patch, a global and a class in a notebook."""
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

    def __init__(self, update: Program, state: State, inputs: State, low_precision: bool) -> None:
        self.example, layout = tree_flatten((state, inputs))
        self._names = list(state)

        def flat_update(*tensors: Tensor) -> tuple[Tensor, ...]:
            old, given = tree_unflatten(tensors, layout)
            new, report = update(old, given, low_precision)
            reported, self._report_layout = tree_flatten(report)
            return *(new[name] for name in self._names), *reported

        self.graph = trace(flat_update, self.example)
        if any(node.target is torch.ops.aten._local_scalar_dense.default for node in self.graph.graph.nodes):
            raise RuntimeError("a part reads a tensor's value into Python, as with .item()")

    def source(self) -> Source:
        names = {str(node.target) for node in self.graph.graph.nodes if node.op == "get_attr"}
        constants = {name: getattr(self.graph, name).detach() for name in sorted(names)}
        return Source(self.graph.code, constants, [(tensor.shape, tensor.dtype) for tensor in self.example])

    def state_in(self, outputs: Sequence[Tensor]) -> State:
        return dict(zip(self._names, outputs, strict=False))

    def report_in(self, outputs: Sequence[Tensor]) -> Any:
        return tree_unflatten(outputs[len(self._names) :], self._report_layout)
