"""Chooses the device and the engine. One on a GPU has to agree with the eager CPU update first."""

import logging
import shutil
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mtsac.engine.compiler import compiler_name
from mtsac.engine.engines import Compiled, CudaGraph, Eager
from mtsac.engine.part import copied
from mtsac.engine.tracing import Program
from mtsac.errors import NOT_FAULTS, InputError, first_line
from mtsac.machine import keep_freed_memory
from mtsac.settings.schema import TrainSettings

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
# Below either, compiling costs more than it saves.
MIN_UPDATES, MIN_MINUTES = 8000, 2.0
# Of the relative difference in a round's gradients, by the precision of its products.
TOLERANCE = {False: 0.01, True: 0.2}

Trial = tuple[str, Callable[[], Eager], float]  # a description, its engine, and the difference that it may show


def start_engine(make: Callable[[], Program], train: TrainSettings, own_parts: bool) -> Eager:
    """Each trial makes its own program, since a GPU that has failed may not give tensors back."""
    device, update = choose_device(train), make()
    trials = _gpu_trials(make, train, device) if device != CPU else []
    if trials and (engine := first_that_agrees(update, trials, asked_for=train.device != "auto")):
        return engine
    log.info("the learner runs on the CPU")
    keep_freed_memory()
    if reason := _reason_not_to_compile(train) or _missing_compiler():
        log.info(f"updates run eagerly: {reason}")
        return Eager(update, CPU)
    native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    low_precision = native if train.precision == "auto" else train.precision == "bfloat16"
    return Compiled(update, low_precision, train.threads, own_parts, wait=train.deterministic)


def choose_device(train: TrainSettings) -> torch.device:
    if train.device == "cpu" or (train.device == "auto" and (train.deterministic or not torch.cuda.is_available())):
        return CPU
    index, count = int(train.device.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"'train.device' is {train.device}, but torch sees {count} CUDA devices. Use 'auto'.")
    return torch.device("cuda", index)


def first_that_agrees(update: Program, trials: Sequence[Trial], asked_for: bool = False) -> Eager | None:
    """Run one round on each engine in turn, and step down from any that fails or differs.

    Settings that do not fit a device are an error only where it was `asked_for`.
    """
    fatal = (InputError, *NOT_FAULTS) if asked_for else NOT_FAULTS
    expected, again = (_try(Eager(update, CPU), seed) for seed in range(2))
    # What parts draw for themselves differs between devices, so where that shows, only finiteness can be checked.
    comparable = all(map(torch.equal, expected, again))
    engine: Eager | None
    for description, make, tolerance in trials:
        try:
            difference = max(map(_difference, _try(engine := make(), seed=0), expected))
            if not difference <= (tolerance if comparable else 1e30):
                raise ArithmeticError(f"its round differs from the CPU's by {difference:.1%}")
        except fatal:
            raise
        except Exception as error:
            log.warning(f"not using {description}: {first_line(error)}")
            engine = None  # and with it, its memory
        else:
            log.info(f"the learner runs on {description}")
            return engine
    return None


def _gpu_trials(make: Callable[[], Program], train: TrainSettings, device: torch.device) -> list[Trial]:
    rounded = train.precision == "bfloat16"
    graph = f"{device}, as a graph", lambda: CudaGraph(make(), device, rounded), TOLERANCE[rounded]
    eager = f"{device}, eagerly", lambda: Eager(make(), device), TOLERANCE[False]
    return [eager] if _reason_not_to_compile(train) else [graph, eager]


def _try(engine: Eager, seed: int) -> list[Tensor]:
    """One round on made-up numbers, after which the engine is as it was."""
    first = copied(engine.state)
    with engine.update.made_up(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        engine.step()
    found = [tensor.cpu().clone() for tensor in engine.update.witnesses(engine.state, engine.report())]
    engine.rewind(first)
    return found


def _difference(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).norm() / (expected.norm() + 1e-12)).nan_to_num(torch.inf, torch.inf))


def _reason_not_to_compile(train: TrainSettings) -> str | None:
    if train.compile is False:
        return "'train.compile' is off"
    short = (
        train.planned_updates + train.total_steps * train.spare_updates_per_step < MIN_UPDATES
        or (train.max_minutes or MIN_MINUTES) < MIN_MINUTES
    )
    if train.compile == "auto" and short:
        return "the run is too short to repay compiling"
    return None


def _missing_compiler() -> str | None:
    name = compiler_name()
    return None if shutil.which(name) else f"there is no C++ compiler (install {name} for updates several times faster)"
