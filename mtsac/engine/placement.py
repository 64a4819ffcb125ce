"""Chooses the learner's device and engine. A GPU engine is used only if a trial round agrees with the CPU."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from mtsac.engine.building import compiler_name
from mtsac.engine.compiler import has_libraries
from mtsac.engine.engines import Compiled, CompileOptions, CudaGraph, Eager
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
_TF32_TOLERANCE = 0.05
_BFLOAT16_TOLERANCE = 0.2
_SPREADS = 3  # a round that draws random numbers may also differ by this many times what another seed changes
_GAIN_FROM_COMPILING = 5  # on a CPU, for small networks. Larger ones gain less, but there a GPU wins by far anyway.
_TIMED_ROUNDS = 3


class Candidate(NamedTuple):
    """An engine to try."""

    description: str
    make: Callable[[], Eager]
    tolerance: float


def start_engine(
    make_update: Callable[[], Program],
    train: TrainSettings,
    has_user_plug_ins: bool,
    free_sizes: Sequence[tuple[int, Callable[[], Program]]] = (),
) -> Eager:
    """Return the fastest engine that the settings allow and that works on this machine.

    Each GPU engine gets an update of its own, because a GPU that has failed may not give its tensors back.
    """
    device = choose_device(train)
    update = make_update()
    reason = _reason_not_to_compile(train) or _missing_compiler()
    if device != CPU:
        asked_for = train.device != "auto"
        if engine := first_that_agrees(update, _gpu_candidates(make_update, train, device), asked_for):
            if asked_for or is_faster(engine, Eager(update, CPU), by=1 if reason else _GAIN_FROM_COMPILING):
                log.info(f"the learner runs on {device} ({engine.name})")
                return engine
            log.info(f"not using {device}: the CPU is faster for so small an update")
            del engine
            torch.cuda.empty_cache()
    log.info("the learner runs on the CPU")
    keep_freed_memory()
    may_use_the_cache = train.compile is not False and not train.deterministic  # a repeatable run must not depend on it
    if reason and not (may_use_the_cache and has_libraries()):
        log.info(f"updates run eagerly: {reason}")
        return Eager(update, CPU)
    bfloat16_is_faster = bool(torch.cpu.get_capabilities().get("avx512_bf16")) and not update.is_small
    low_precision = bfloat16_is_faster if train.precision == "auto" else train.precision == "bfloat16"
    threads = train.most_threads(update.is_small)
    options = CompileOptions(low_precision, threads, has_user_plug_ins, train.deterministic, reason, free_sizes)
    return Compiled(update, options)


def choose_device(train: TrainSettings) -> torch.device:
    """Resolve `train.device`. `auto` is a GPU if there is one, unless the run must be deterministic."""
    if train.device == "cpu" or (train.device == "auto" and (train.deterministic or not torch.cuda.is_available())):
        return CPU
    count = torch.cuda.device_count()
    slot = int(os.environ.get("MTSAC_SLOT") or 0)  # a sweep numbers the runs that train at the same time
    index = int(train.device.partition(":")[2] or slot % max(count, 1))
    if index >= count:
        raise InputError(f"'train.device' is {train.device}, but torch sees {count} CUDA devices. Use 'auto'.")
    return torch.device("cuda", index)


def free_gpu_memory(train: TrainSettings) -> int | None:
    """Return the free bytes of the GPU that the learner will try. Return None if there is none that works."""
    if (device := choose_device(train)) != CPU:
        with suppress(AssertionError, RuntimeError):  # trying the engines will say what is wrong
            return torch.cuda.mem_get_info(device)[0]
    return None


def is_faster(engine: Eager, other: Eager, by: float) -> bool:
    """Return whether a round of the first engine is at least `by` times as fast as a round of the other."""
    return by * _seconds_a_round(engine) <= _seconds_a_round(other)


def first_that_agrees(update: Program, candidates: Sequence[Candidate], asked_for: bool = False) -> Eager | None:
    """Return the first candidate engine whose trial round agrees with the eager round on the CPU, if any does.

    If the user `asked_for` the device, settings that do not fit on it are an error. Otherwise they only rule it out.
    """
    fatal = (InputError, *NOT_FAULTS) if asked_for else NOT_FAULTS
    expected = _trial_round(Eager(update, CPU), seed=0)
    # Devices draw different random numbers, as TD3, PCGrad and the image encoder do. Other seeds show the effect.
    other_seeds = [_trial_round(Eager(update, CPU), seed) for seed in (1, 2)]
    spreads = [
        max(_relative_difference(other, own) for other in others)
        for own, *others in zip(expected, *other_seeds, strict=True)
    ]
    engine: Eager | None
    for description, make, tolerance in candidates:
        try:
            engine = make()
            for found, wanted, spread in zip(_trial_round(engine, seed=0), expected, spreads, strict=True):
                if not (difference := _relative_difference(found, wanted)) <= min(tolerance + _SPREADS * spread, 1e30):
                    raise ArithmeticError(f"its round differs from the CPU's by {difference:.1%}")
        except fatal:
            raise
        except Exception as error:
            log.warning(f"not using {description}: {first_line(error)}")
            engine = None  # free its memory before the next engine is made
        else:
            return engine
    return None


def _gpu_candidates(make_update: Callable[[], Program], train: TrainSettings, device: torch.device) -> list[Candidate]:
    tolerance = {"float32": _FLOAT32_TOLERANCE, "auto": _TF32_TOLERANCE, "bfloat16": _BFLOAT16_TOLERANCE}[
        train.precision
    ]
    graph = Candidate(f"{device}, as a graph", lambda: CudaGraph(make_update(), device, train.precision), tolerance)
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


def _seconds_a_round(engine: Eager) -> float:
    """Time a few rounds on dummy inputs, and undo them. Return the shortest time."""
    before, times = copied(engine.state), []
    with engine.update.dummy_inputs(), torch.random.fork_rng(devices=[]):
        for _ in range(_TIMED_ROUNDS):
            began = time.perf_counter()
            engine.step()
            next(iter(engine.state.values())).cpu()  # waits for a GPU
            times.append(time.perf_counter() - began)
    engine.rewind(before)
    return min(times)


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
