"""Ways to run the update: eagerly, as a compiled library on a CPU, or as a CUDA graph."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mtsac.engine.compiler import Build, Library
from mtsac.engine.part import State
from mtsac.engine.tracing import Program, Traced
from mtsac.errors import NOT_FAULTS, first_line

log = logging.getLogger(__name__)


class Eager:
    """An engine holds the update's `state` and `inputs` on its device, and `step` moves the state on by a round."""

    name = "eager"

    def __init__(self, update: Program, device: torch.device) -> None:
        self.update, self.device = update, device
        self.state, self.inputs = update.start(device)
        self._report: Any = None

    def ready(self) -> bool:
        return True

    def await_build(self) -> None:
        pass

    def step(self) -> None:
        state, self._report = self.update(self.state, self.inputs)
        self.state = {name: state[name] for name in self.state}  # a library takes them in this order

    def report(self) -> Any:
        return self._report

    def rewind(self, state: State) -> None:
        """To a state from before any round."""
        self._report = None
        for name, tensor in state.items():
            self.state[name].copy_(tensor)

    def close(self) -> None:
        pass


class Compiled(Eager):
    """Runs eagerly, or waits if results must repeat, until another process has built the library."""

    def __init__(self, update: Program, low_precision: bool, threads: int, own_parts: bool, wait: bool) -> None:
        super().__init__(update, torch.device("cpu"))
        self._low_precision, self._wait = low_precision, wait
        self._library: Library | None = None
        self._outputs: Sequence[Tensor] = ()
        self._build: Build | None = None
        try:
            self._traced = Traced(update, self.state, self.inputs, low_precision)
            # In built-in parts, every index comes from a checked task or a ring's size.
            self._build = Build(self._traced.source(), threads, check_indices=own_parts)
        except NOT_FAULTS:
            raise
        except Exception as error:
            log.warning(f"updates run eagerly: {_why_untraceable(error)}")
        if self._build and not self._build.done():
            meanwhile = "the learner waits" if wait else "updates run eagerly"
            log.info(f"compiling the update, which is kept for later runs; until then {meanwhile}")

    def ready(self) -> bool:
        if self._build and self._build.done():
            try:
                self._library, self.name = self._build.finish(), "compiled"
                log.info(f"the update is compiled ({'bfloat16' if self._low_precision else 'float32'} products)")
            except (RuntimeError, OSError) as error:
                log.warning(f"updates run eagerly: compiling failed ({first_line(error)})")
            self.close()
        return not (self._build and self._wait)

    def await_build(self) -> None:
        while self._build and not self._build.done():
            time.sleep(0.1)
        self.ready()

    def step(self) -> None:
        if self._library is None:
            super().step()
        else:
            self._outputs = self._library([*self.state.values(), *self.inputs.values()])
            self.state = self._traced.state_in(self._outputs)

    def report(self) -> Any:
        return self._traced.report_in(self._outputs) if self._outputs else self._report

    def close(self) -> None:
        if self._build:
            self._build.close()
            self._build = None


class CudaGraph(Eager):
    """Replays one captured round, which writes the new state over the old. Its tensors keep their addresses."""

    name = "cuda graph"

    def __init__(self, update: Program, device: torch.device, low_precision: bool) -> None:
        super().__init__(update, device)
        self._low_precision = low_precision
        self._graph: torch.cuda.CUDAGraph | None = None

    def step(self) -> None:
        with torch.cuda.device(self.device):
            self._graph = self._graph or self._capture()
            self._graph.replay()
        self._report = self._captured_report

    def _capture(self) -> torch.cuda.CUDAGraph:
        log.info("compiling the update for CUDA")
        traced = Traced(self.update, self.state, self.inputs, self._low_precision)
        # Kept, since the graph has only the addresses of its kernels and constants.
        self._function = torch.compile(traced.graph, fullgraph=True, dynamic=False)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            self._function(*traced.example)  # the warm-up that capturing needs; being pure, it changes nothing
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = self._function(*traced.example)
            for name, new in traced.state_in(outputs).items():
                self.state[name].copy_(new)
        self._captured_report = traced.report_in(outputs)
        return graph


def _why_untraceable(error: Exception) -> str:
    if "data-dependent" in str(error) or "DataDependent" in type(error).__name__:
        return "a part branches on a tensor's value, or gives a tensor a shape that depends on it. Try torch.where"
    return f"the update cannot be compiled ({first_line(error)})"
