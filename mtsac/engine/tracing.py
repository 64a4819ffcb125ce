"""Traces the update, with its backward passes, into the form that compilers take: one graph over a list of tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from mtsac.engine.plug_in import State
from mtsac.engine.recording import Recording, record


class Program(Protocol):
    """What an engine runs: a pure function from state and inputs to new state and a report.

    The function must not read a tensor's value into Python, or it could not be traced.
    """

    def __call__(self, state: State, inputs: State, low_precision: bool = False) -> tuple[State, Any]: ...

    @property
    def is_small(self) -> bool:
        """Whether its matrix products are so small that the cost of starting one matters as much as its arithmetic."""

    def start(self, device: torch.device) -> tuple[State, State]:
        """Return the initial state and the inputs. The caller changes the inputs in place between calls."""

    def dummy_inputs(self) -> AbstractContextManager[None]:
        """Return a context in which the inputs hold dummy values that are the same on every device."""

    def tensors_to_compare(self, state: State, report: Any) -> list[Tensor]:
        """Return the tensors on which two devices must agree after a call."""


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

    def record(self) -> Recording:
        """Return what a round does. This runs one on dummy inputs, so the replay buffer must still be empty."""
        with self._update.dummy_inputs():
            return record(self._call, self.example)

    def graph(self) -> torch.fx.GraphModule:
        """Trace a round. Unlike recording, this fails if what a round does depends on the values of its inputs."""
        graph = trace(lambda *tensors: self._call(*tensors), self.example)  # torch would count a method's `self`
        if any(node.target is torch.ops.aten._local_scalar_dense.default for node in graph.graph.nodes):
            raise RuntimeError("a plug-in reads a tensor's value into Python, as with .item()")
        return graph

    def state_in(self, outputs: Sequence[Tensor]) -> State:
        """Return the new state from the graph's outputs."""
        return dict(zip(self._state_names, outputs, strict=False))

    def report_in(self, outputs: Sequence[Tensor]) -> Any:
        """Return the report from the graph's outputs."""
        return tree_unflatten(outputs[len(self._state_names) :], self._report_structure)
