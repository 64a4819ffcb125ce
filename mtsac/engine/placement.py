"""Chooses the learner's device and engine. A GPU engine is used only if a trial round agrees with the CPU."""

import logging
import shutil
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mtsac.engine.compiler import compiler_name
from mtsac.engine.engines import Compiled, CudaGraph, Eager
from mtsac.engine.plug_in import copied
from mtsac.engine.tracing import Program
from mtsac.errors import NOT_FAULTS, InputError, first_line
from mtsac.machine import keep_freed_memory
from mtsac.settings.schema import TrainSettings

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
# In a run that is shorter than either of these, compiling costs more time than it saves.
MIN_UPDATES = 8000
MIN_MINUTES = 2.0
# How far a GPU's gradients may be from the CPU's, relative to their norm.
_FLOAT32_TOLERANCE = 0.01
_BFLOAT16_TOLERANCE = 0.2


class Candidate(NamedTuple):
    """An engine to try."""

    description: str
    make: Callable[[], Eager]
    tolerance: float


def start_engine(make_update: Callable[[], Program], train: TrainSettings, has_user_plug_ins: bool) -> Eager:
    """Return the fastest engine that the settings allow and that works on this machine.

    Each GPU engine gets an update of its own, because a GPU that has failed may not give its tensors back.
    """
    device = choose_device(train)
    update = make_update()
    if device != CPU:
        candidates = _gpu_candidates(make_update, train, device)
        if engine := first_that_agrees(update, candidates, asked_for=train.device != "auto"):
            return engine
    log.info("the learner runs on the CPU")
    keep_freed_memory()
    if reason := _reason_not_to_compile(train) or _missing_compiler():
        log.info(f"updates run eagerly: {reason}")
        return Eager(update, CPU)
    cpu_has_bfloat16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    low_precision = cpu_has_bfloat16 if train.precision == "auto" else train.precision == "bfloat16"
    return Compiled(update, low_precision, train.threads, has_user_plug_ins, wait=train.deterministic)


def choose_device(train: TrainSettings) -> torch.device:
    """Resolve `train.device`. `auto` is a GPU if there is one, unless the run must be deterministic."""
    if train.device == "cpu" or (train.device == "auto" and (train.deterministic or not torch.cuda.is_available())):
        return CPU
    index = int(train.device.partition(":")[2] or 0)
    count = torch.cuda.device_count()
    if index >= count:
        raise InputError(f"'train.device' is {train.device}, but torch sees {count} CUDA devices. Use 'auto'.")
    return torch.device("cuda", index)


def first_that_agrees(update: Program, candidates: Sequence[Candidate], asked_for: bool = False) -> Eager | None:
    """Return the first candidate engine whose trial round agrees with the eager round on the CPU, if any does.

    If the user `asked_for` the device, settings that do not fit on it are an error. Otherwise they only rule it out.
    """
    fatal = (InputError, *NOT_FAULTS) if asked_for else NOT_FAULTS
    expected = _trial_round(Eager(update, CPU), seed=0)
    with_other_seed = _trial_round(Eager(update, CPU), seed=1)
    # Devices draw different random numbers. If a plug-in's draws change the result, only finiteness can be checked.
    comparable = all(map(torch.equal, expected, with_other_seed))
    engine: Eager | None
    for description, make, tolerance in candidates:
        try:
            engine = make()
            difference = max(map(_relative_difference, _trial_round(engine, seed=0), expected))
            if not difference <= (tolerance if comparable else 1e30):
                raise ArithmeticError(f"its round differs from the CPU's by {difference:.1%}")
        except fatal:
            raise
        except Exception as error:
            log.warning(f"not using {description}: {first_line(error)}")
            engine = None  # free its memory before the next engine is made
        else:
            log.info(f"the learner runs on {description}")
            return engine
    return None


def _gpu_candidates(make_update: Callable[[], Program], train: TrainSettings, device: torch.device) -> list[Candidate]:
    low_precision = train.precision == "bfloat16"
    tolerance = _BFLOAT16_TOLERANCE if low_precision else _FLOAT32_TOLERANCE
    graph = Candidate(f"{device}, as a graph", lambda: CudaGraph(make_update(), device, low_precision), tolerance)
    eager = Candidate(f"{device}, eagerly", lambda: Eager(make_update(), device), _FLOAT32_TOLERANCE)
    return [eager] if _reason_not_to_compile(train) else [graph, eager]


def _trial_round(engine: Eager, seed: int) -> list[Tensor]:
    """Run one round on dummy inputs, undo it, and return the tensors to compare."""
    before = copied(engine.state)
    with engine.update.dummy_inputs(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        engine.step()
    results = [tensor.cpu().clone() for tensor in engine.update.tensors_to_compare(engine.state, engine.report())]
    engine.rewind(before)
    return results


def _relative_difference(found: Tensor, expected: Tensor) -> float:
    """Return |found - expected| / |expected|, or infinity if that is not finite."""
    return float(((found - expected).norm() / (expected.norm() + 1e-12)).nan_to_num(torch.inf, torch.inf))


def _reason_not_to_compile(train: TrainSettings) -> str | None:
    if train.compile is False:
        return "'train.compile' is off"
    most_updates = train.planned_updates + train.total_steps * train.spare_updates_per_step
    is_short = most_updates < MIN_UPDATES or (train.max_minutes or MIN_MINUTES) < MIN_MINUTES
    if train.compile == "auto" and is_short:
        return "the run is too short to repay compiling"
    return None


def _missing_compiler() -> str | None:
    name = compiler_name()
    return None if shutil.which(name) else f"there is no C++ compiler (install {name} for updates several times faster)"
