"""Identifies an update by the operations that one round of it runs. That is the key of its compiled library.

Tracing would identify it too, but takes seconds where this takes a tenth of one. Unlike a hash of source files, either
covers patches, globals and a notebook's classes.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


def fingerprint(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> str:
    """Call the function, and hash what it does. The inputs' values do not count, and the values of constants do."""
    with _Recorder(inputs) as recorder, torch.random.fork_rng(devices=[]):
        outputs = function(*inputs)
    steps = [(tensor.shape, tensor.dtype) for tensor in inputs], recorder.operations, recorder.describe(outputs)
    return hashlib.sha256(repr(steps).encode()).hexdigest()


class _Recorder(TorchDispatchMode):
    """Lists torch's operations as they run, those of backward passes included. A tensor is named by a number."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Any] = []
        self._tensors: list[Tensor] = []  # kept alive, so that no id is used twice
        self._number_of: dict[int, int] = {}  # by id
        self._number(inputs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes a second

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        self.operations.append((str(operation), self.describe(arguments), self.describe(list(options.items()))))
        return self._number(operation(*arguments, **options))

    def describe(self, value: Any) -> Any:
        """Replace each tensor by its number. A tensor that has none is a constant, and is replaced by its values."""
        if isinstance(value, list | tuple):
            return [self.describe(inner) for inner in value]
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._number_of:
            return "tensor", self._number_of[id(value)]
        return "constant", value.dtype, value.shape, value.tolist()

    def _number(self, result: Any) -> Any:
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, Tensor):
                self._number_of[id(tensor)] = len(self._tensors)
                self._tensors.append(tensor)
        return result
