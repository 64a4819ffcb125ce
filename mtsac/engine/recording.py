"""Records the operations that one round of an update runs. The compiler builds a library from such a recording.

A hash of the recording is that library's key in the cache. Unlike a hash of source files, it covers patches, globals
and a notebook's classes. Recording takes a tenth of a second, where torch's tracing takes seconds.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


@dataclass(frozen=True)
class _Earlier:
    """Stands for an input, or for a tensor that an earlier operation returned. They are numbered in that order."""

    number: int


@dataclass(frozen=True)
class _Integer:
    """Stands for an entry of `Recording.integers`."""

    index: int


@dataclass(frozen=True)
class _Constant:
    """Stands for a tensor that is neither an input nor computed from one."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    values: Any


class Outline(NamedTuple):
    """What a function does, with a gap for each integer. Updates that differ only in their sizes have one outline."""

    inputs: list[Any]  # the shape and the type of each
    operations: list[Any]  # the name, the arguments and the keyword arguments of each
    outputs: list[Any]


class Recording(NamedTuple):
    """What a function does to inputs of certain shapes. The inputs' values do not count, and constants' values do."""

    outline: Outline
    integers: Sequence[Any]  # what fills the outline's gaps. For the compiler, these may be torch's symbolic integers.

    def empty_inputs(self) -> list[Tensor]:
        return [torch.empty(shape, dtype=dtype) for shape, dtype in self._filled(self.outline.inputs, [])]

    def play(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Run the recorded operations on these inputs, and return the outputs."""
        tensors = list(inputs)
        for name, *arguments in self.outline.operations:
            positional, by_keyword = self._filled(arguments, tensors)
            tensors += _tensors_in(operator.attrgetter(name)(torch.ops)(*positional, **dict(by_keyword)))
        return tuple(self._filled(self.outline.outputs, tensors))

    def _filled(self, value: Any, tensors: Sequence[Tensor]) -> Any:
        match value:
            case list():
                return [self._filled(inner, tensors) for inner in value]
            case _Earlier(number):
                return tensors[number]
            case _Integer(index):
                return self.integers[index]
            case _Constant(dtype, shape, values):
                return torch.tensor(values, dtype=dtype).view(shape)
        return value


def record(function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> Recording:
    """Call the function on the inputs, and return what it does. Torch's random generator is left as it was."""
    with _Recorder(inputs) as recorder, torch.random.fork_rng(devices=[]):
        outputs = function(*inputs)
    shapes = recorder.describe([(tensor.shape, tensor.dtype) for tensor in inputs])
    return Recording(Outline(shapes, recorder.operations, recorder.describe(outputs)), recorder.integers)


class _Recorder(TorchDispatchMode):
    """Lists torch's operations as they run, those of backward passes included."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Any] = []
        self.integers: list[int] = []
        self._tensors: list[Tensor] = []  # kept alive, so that no id is used twice
        self._number_of: dict[int, int] = {}  # by id
        self._note(inputs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes a second

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        self.operations.append(self.describe([str(operation), arguments, list(options.items())]))
        result = operation(*arguments, **options)
        self._note(_tensors_in(result))
        return result

    def describe(self, value: Any) -> Any:
        """Replace each tensor and each integer in nested lists by what stands for it."""
        if isinstance(value, list | tuple):
            return [self.describe(inner) for inner in value]
        if type(value) is int:
            self.integers.append(value)
            return _Integer(len(self.integers) - 1)
        if not isinstance(value, Tensor):
            return value
        if id(value) in self._number_of:
            return _Earlier(self._number_of[id(value)])
        return _Constant(value.dtype, tuple(value.shape), value.tolist())

    def _note(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self._number_of[id(tensor)] = len(self._tensors)
            self._tensors.append(tensor)


def _tensors_in(result: Any) -> list[Tensor]:
    return [value for value in (result if isinstance(result, list | tuple) else [result]) if isinstance(value, Tensor)]
