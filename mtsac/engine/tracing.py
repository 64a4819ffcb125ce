"""Traces the update, with its backward passes, into the form that compilers take: one graph over a list of tensors."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from mtsac.engine.fingerprint import fingerprint
from mtsac.engine.plug_in import State


class Program(Protocol):
    """What an engine runs: a pure function from state and inputs to new state and a report.

    The function must not read a tensor's value into Python, or it could not be traced.
    """

    def __call__(self, state: State, inputs: State, low_precision: bool = False) -> tuple[State, Any]: ...

    def start(self, device: torch.device) -> tuple[State, State]:
        """Return the initial state and the inputs. The caller changes the inputs in place between calls."""

    def dummy_inputs(self) -> AbstractContextManager[None]:
        """Return a context in which the inputs hold dummy values that are the same on every device."""

    def tensors_to_compare(self, state: State, report: Any) -> list[Tensor]:
        """Return the tensors on which two devices must agree after a call."""


class Source(NamedTuple):
    """A traced graph as Python code and plain values, which can be sent to the compiler's process.

    Pickling the graph itself would turn its random numbers into constants.
    """

    code: str
    constants: dict[str, Tensor]
    inputs: list[tuple[torch.Size, torch.dtype]]

    def function(self) -> Callable[..., tuple[Tensor, ...]]:
        """Return the graph as a function of its input tensors."""
        scope: dict[str, Any] = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan}
        exec(self.code, scope)
        return lambda *tensors: scope["forward"](SimpleNamespace(**self.constants), *tensors)


def trace(function: Callable[..., Any], example: Sequence[Tensor], decompositions: Any = None) -> torch.fx.GraphModule:
    """Record the function's operations on fake tensors, which have the example's shapes and no values."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    return make_fx(function, decompositions, tracing_mode="fake", _allow_non_fake_inputs=True)(*example)


class FlatUpdate:
    """An update as a function from a list of tensors to a list of tensors: first the new state, and then the report.

    It calls the very objects that the eager update runs, wherever they were defined or patched.
    """

    def __init__(self, update: Program, state: State, inputs: State, low_precision: bool) -> None:
        self.example, self._structure = tree_flatten((state, inputs))
        self._update, self._low_precision = update, low_precision
        self._state_names = list(state)

    def _call(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        old_state, inputs = tree_unflatten(tensors, self._structure)
        new_state, report = self._update(old_state, inputs, self._low_precision)
        reported, self._report_structure = tree_flatten(report)
        return *(new_state[name] for name in self._state_names), *reported

    def fingerprint(self) -> str:
        """Hash what a round does. This runs one on dummy inputs, so the replay buffer must still be empty."""
        with self._update.dummy_inputs():
            return fingerprint(self._call, self.example)

    def graph(self) -> torch.fx.GraphModule:
        graph = trace(lambda *tensors: self._call(*tensors), self.example)  # torch would count a method's `self`
        if any(node.target is torch.ops.aten._local_scalar_dense.default for node in graph.graph.nodes):
            raise RuntimeError("a plug-in reads a tensor's value into Python, as with .item()")
        return graph

    def source(self) -> Source:
        graph = self.graph()
        names = {str(node.target) for node in graph.graph.nodes if node.op == "get_attr"}
        constants = {name: getattr(graph, name).detach() for name in sorted(names)}
        return Source(graph.code, constants, [(tensor.shape, tensor.dtype) for tensor in self.example])

    def state_in(self, outputs: Sequence[Tensor]) -> State:
        """Return the new state from the graph's outputs."""
        return dict(zip(self._state_names, outputs, strict=False))

    def report_in(self, outputs: Sequence[Tensor]) -> Any:
        """Return the report from the graph's outputs."""
        return tree_unflatten(outputs[len(self._state_names) :], self._report_structure)
