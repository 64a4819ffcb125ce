"""Ways to run the update: eagerly, as a compiled library on a CPU, or as a CUDA graph."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence

import msgspec
import torch
from torch import Tensor

from mtsac.agents.sac.compiler import Build
from mtsac.agents.sac.update import SacUpdate
from mtsac.core.settings import Train
from mtsac.errors import InputError

log = logging.getLogger(__name__)

# Below either, compiling costs more than it saves.
MIN_UPDATES, MIN_MINUTES = 8000, 2.0


class Eager:
    def __init__(self, update: SacUpdate) -> None:
        self.name = "eager"
        self._update = update

    def ready(self) -> bool:
        return True

    def await_build(self) -> None:
        pass

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        return self._update(*tensors)

    def close(self) -> None:
        pass


class Compiled(Eager):
    """Runs eagerly, or waits if results must repeat, until another process has built the library."""

    def __init__(self, update: SacUpdate, build: Build, wait: bool) -> None:
        super().__init__(update)
        self._build: Build | None = build
        self._wait = wait
        self._library: Callable[[list[Tensor]], Sequence[Tensor]] | None = None
        if not build.done():
            meanwhile = "the learner waits" if wait else "updates run eagerly"
            log.info(
                f"compiling the update, which takes about a minute and is kept for later runs; until then {meanwhile}"
            )

    def ready(self) -> bool:
        if self._build and self._build.done():
            try:
                self._library, self.name = self._build.load(), "compiled"
                precision = "bfloat16" if self._build.blueprint.low_precision else "float32"
                log.info(f"the update is compiled ({precision} products)")
            except RuntimeError as error:
                log.warning(f"updates run eagerly: compiling failed ({error})")
            self.close()
        return not (self._build and self._wait)

    def await_build(self) -> None:
        while self._build and not self._build.done():
            time.sleep(0.1)
        self.ready()

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        return self._library(tensors) if self._library else self._update(*tensors)

    def close(self) -> None:
        if self._build:
            self._build.close()
            self._build = None


class CudaGraph(Eager):
    """Replays one captured round, which writes the new state over the old. Inputs must keep their addresses."""

    def __init__(self, update: SacUpdate) -> None:
        super().__init__(update)
        self.name = "cuda graph"
        self._graph: torch.cuda.CUDAGraph | None = None
        self._state: list[Tensor] = []

    def __call__(self, tensors: list[Tensor]) -> Sequence[Tensor]:
        with torch.cuda.device(tensors[0].device):
            self._graph = self._graph or self._capture(tensors)
            self._graph.replay()
        return self._state

    def _capture(self, tensors: list[Tensor]) -> torch.cuda.CUDAGraph:
        log.info("compiling the update for CUDA, which takes about a minute")
        function: Callable[..., Sequence[Tensor]]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            try:
                function = torch.compile(self._update.traced(tensors), fullgraph=True, dynamic=False)
                function(*tensors)  # the warm-up that capturing needs; being pure, it changes nothing
            except Exception as error:
                log.warning(f"the CUDA graph holds eager kernels: compiling failed ({str(error).splitlines()[0]})")
                function = self._update
            self._state = tensors[: len(function(*tensors))]
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for old, new in zip(self._state, function(*tensors), strict=True):
                old.copy_(new)
        return graph


def choose_device(setting: str) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if setting == "auto" else setting)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"'train.device' is {setting}, but torch sees {torch.cuda.device_count()} CUDA devices. Use 'auto'."
        )
    return device


def choose_engine(update: SacUpdate, train: Train, device: torch.device) -> Eager:
    if reason := _reason_not_to_compile(train, device):
        log.info(f"updates run eagerly: {reason}")
        return Eager(update)
    native = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    low_precision = native if train.precision == "auto" else train.precision == "bfloat16"
    blueprint = msgspec.structs.replace(update.blueprint, low_precision=low_precision)
    if device.type == "cuda":
        return CudaGraph(SacUpdate(blueprint))
    return Compiled(update, Build(blueprint, train.threads), wait=train.deterministic)


def _reason_not_to_compile(train: Train, device: torch.device) -> str | None:
    updates = (train.total_steps - train.warmup_steps) * train.updates_per_step
    if train.compile is False:
        return "'train.compile' is off"
    if train.compile == "auto" and (updates < MIN_UPDATES or (train.max_minutes or MIN_MINUTES) < MIN_MINUTES):
        return "the run is too short to repay compiling"
    if device.type == "cpu" and not shutil.which(os.environ.get("CXX", "g++")):
        return "there is no C++ compiler (install g++ for updates several times faster)"
    return None
