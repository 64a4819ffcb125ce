"""The three engines that can run the update: eager, a compiled library on the CPU, and a CUDA graph."""

import logging
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtsac.engine.building import Job
from mtsac.engine.compiler import Build, Library
from mtsac.engine.plug_in import State
from mtsac.engine.template import Template
from mtsac.engine.tracing import FlatUpdate, Program
from mtsac.errors import NOT_FAULTS, first_line

log = logging.getLogger(__name__)


class Eager:
    """The engine that calls the update as plain PyTorch, and the base class of the other engines.

    An engine keeps the update's `state` and `inputs` on its device.
    """

    name = "eager"

    def __init__(self, update: Program, device: torch.device) -> None:
        self.update = update
        self.device = device
        self.state, self.inputs = update.start(device)
        self._report: Any = None

    def ready(self) -> bool:
        """Return whether `step` may be called now."""
        return True

    def await_build(self) -> None:
        """Wait until compiling has ended. This engine compiles nothing."""

    def step(self) -> None:
        """Run one round, and keep the new state."""
        state, self._report = self.update(self.state, self.inputs)
        self.state = {name: state[name] for name in self.state}  # keep the order, which a library relies on

    def report(self) -> Any:
        """Return the latest round's report, or None before the first round."""
        return self._report

    def rewind(self, state: State) -> None:
        """Go back to a state that was saved before any round, and forget the report."""
        self._report = None
        for name, tensor in state.items():
            self.state[name].copy_(tensor)

    def close(self) -> None:
        """Stop any compiling that is still in progress."""


class CompileOptions(NamedTuple):
    low_precision: bool  # whether matrix products run in bfloat16
    threads: int
    check_indices: bool  # built-in plug-ins need no checks: their indices come from checked tasks and replay's size
    wait: bool  # for the library. That makes a run repeatable, since eager and compiled rounds differ in rounding.
    why_only_cached: str | None = None  # a reason not to start a compiler
    # The sizes that the library should leave free, each with what makes the same update with that size larger by 1.
    free_sizes: Sequence[tuple[int, Callable[[], Program]]] = ()


def job_for(update: FlatUpdate, options: CompileOptions) -> tuple[Job, Tensor]:
    """Return what to compile for an update, and the tensor whose shape gives that library the update's free sizes."""
    recording = update.record()
    sizes = [size for size, _ in options.free_sizes]
    programs = (make() for _, make in options.free_sizes)
    larger = [
        FlatUpdate(other, *other.start(torch.device("cpu")), options.low_precision).record() for other in programs
    ]
    if any(other.outline != recording.outline for other in larger):
        sizes, larger = [], []
    job = Job(Template.of(recording, sizes, larger), len(sizes), options.threads, options.check_indices)
    return job, torch.empty(sizes)


class Compiled(Eager):
    """The engine that runs the update as a compiled library on the CPU.

    Another process builds the library. Until then this engine runs eagerly or, with `options.wait`, is not ready.
    """

    def __init__(self, update: Program, options: CompileOptions) -> None:
        super().__init__(update, torch.device("cpu"))
        self._options = options
        self._library: Library | None = None
        self._outputs: Sequence[Tensor] = ()
        self._build: Build | None = None
        self._flat = FlatUpdate(update, self.state, self.inputs, options.low_precision)
        try:
            job, self._sizes = job_for(self._flat, options)
            self._build = Build(job)
            if not self._build.library:
                self._start_compiler(self._build)
        except NOT_FAULTS:
            self.close()
            raise
        except Exception as error:
            self.close()
            log.warning(f"updates run eagerly: {_why_untraceable(error)}")

    def _start_compiler(self, build: Build) -> None:
        if reason := self._options.why_only_cached:
            self.close()
            log.info(f"updates run eagerly: {reason}")
            return
        build.start()
        self._flat.graph()  # only as a check
        meanwhile = "the learner waits" if self._options.wait else "updates run eagerly"
        log.info(f"compiling the update, which is kept for later runs; until then {meanwhile}")

    def ready(self) -> bool:
        """Switch to the library if it has just been built. Return whether `step` may be called now."""
        if self._build and self._build.done():
            try:
                self._library = self._build.finish()
                self.name = "compiled"
                precision = "bfloat16" if self._options.low_precision else "float32"
                log.info(f"the update is compiled ({precision} products)")
            except (RuntimeError, OSError) as error:
                log.warning(f"updates run eagerly: compiling failed ({first_line(error)})")
            self.close()
        return not (self._build and self._options.wait)

    def await_build(self) -> None:
        while self._build and not self._build.done():
            time.sleep(0.1)
        self.ready()

    def step(self) -> None:
        if self._library is None:
            super().step()
        else:
            self._outputs = self._library([self._sizes, *self.state.values(), *self.inputs.values()])
            self.state = self._flat.state_in(self._outputs)

    def report(self) -> Any:
        return self._flat.report_in(self._outputs) if self._outputs else self._report

    def close(self) -> None:
        if self._build:
            self._build.close()
            self._build = None


class CudaGraph(Eager):
    """The engine that captures one round as a CUDA graph, and replays the graph at each step.

    The graph writes the new state over the old, so the tensors of `state` and `inputs` must keep their addresses.
    """

    name = "cuda graph"

    def __init__(self, update: Program, device: torch.device, precision: str) -> None:
        super().__init__(update, device)
        self._precision = precision  # as `train.precision` gives it
        self._graph: torch.cuda.CUDAGraph | None = None

    def step(self) -> None:
        with torch.cuda.device(self.device):
            if self._graph is None:
                with _tensor_cores(self._precision != "float32"):
                    self._graph = self._capture()
            self._graph.replay()
        self._report = self._captured_report

    def _capture(self) -> torch.cuda.CUDAGraph:
        log.info("compiling the update for CUDA")
        flat = FlatUpdate(self.update, self.state, self.inputs, self._precision == "bfloat16")
        # The function must stay alive, because the graph holds only the addresses of its kernels and constants.
        self._function = torch.compile(flat.graph(), fullgraph=True, dynamic=False)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            self._function(*flat.example)  # capturing needs a warm-up call, which changes no state
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = self._function(*flat.example)
            for name, new in flat.state_in(outputs).items():
                self.state[name].copy_(new)
        self._captured_report = flat.report_in(outputs)
        return graph


@contextmanager
def _tensor_cores(allowed: bool) -> Iterator[None]:
    """Say whether float32 products inside the block may use TF32. A CUDA graph keeps what it was captured with."""
    earlier = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # Inductor's advice to allow it
            yield
    finally:
        torch.set_float32_matmul_precision(earlier)


def _why_untraceable(error: Exception) -> str:
    if "data-dependent" in str(error) or "DataDependent" in type(error).__name__:
        return "a plug-in branches on a tensor's value, or makes a shape that depends on a value. Try torch.where"
    return f"the update cannot be compiled ({first_line(error)})"
