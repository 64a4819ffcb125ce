"""Chooses the device and the engine. One on a GPU has to agree with the eager CPU update first."""

import copy
import logging
import shutil
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from mtsac.agents.sac.adam import mean_gradient_of
from mtsac.agents.sac.compiler import compiler_name
from mtsac.agents.sac.engines import Compiled, CudaGraph, Eager
from mtsac.agents.sac.rehearsal import make_up, rehearse
from mtsac.agents.sac.update import Report, State, Update
from mtsac.core import parts
from mtsac.core.settings import Config, TrainSettings
from mtsac.errors import NOT_FAULTS, InputError, first_line
from mtsac.machine import keep_freed_memory

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
# Below either, compiling costs more than it saves.
MIN_UPDATES, MIN_MINUTES = 8000, 2.0
# Of the relative difference in a round's gradients, by the precision of its products.
TOLERANCE = {False: 0.01, True: 0.2}

Trial = tuple[str, Callable[[], Eager], float]  # a description, its engine, and the difference that it may show


def start_engine(update: Update, config: Config) -> Eager:
    train, device = config.train, choose_device(config.train)
    if device != CPU and (engine := first_that_agrees(update, _gpu_trials(update, train, device))):
        return engine
    log.info("the learner runs on the CPU")
    keep_freed_memory()
    if reason := _reason_not_to_compile(train) or _missing_compiler():
        log.info(f"updates run eagerly: {reason}")
        return Eager(update, CPU)
    native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    low_precision = native if train.precision == "auto" else train.precision == "bfloat16"
    own_parts = any(parts.is_own(kind, name) for _, kind, name in parts.named_parts(config))
    return Compiled(update, low_precision, train.threads, own_parts, wait=train.deterministic)


def choose_device(train: TrainSettings) -> torch.device:
    if train.device == "cpu" or (train.device == "auto" and (train.deterministic or not torch.cuda.is_available())):
        return CPU
    index, count = int(train.device.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"'train.device' is {train.device}, but torch sees {count} CUDA devices. Use 'auto'.")
    return torch.device("cuda", index)


def first_that_agrees(update: Update, trials: Sequence[Trial]) -> Eager | None:
    """Run one round on each engine in turn, and step down from any that fails or differs."""
    expected, again = (_gradients(*_rehearse_from(update, seed)) for seed in range(2))
    # What parts draw for themselves differs between devices, so where that shows, only finiteness can be checked.
    comparable = all(map(torch.equal, expected, again))
    engine: Eager | None
    for description, make, tolerance in trials:
        try:
            make_up((engine := make()).inputs)
            engine.step()
            difference = max(map(_difference, _gradients(engine.state, engine.report()), expected))
            if not difference <= (tolerance if comparable else 1e30):
                raise ArithmeticError(f"its round differs from the CPU's by {difference:.1%}")
            for name, tensor in update.initial_state().items():
                engine.state[name].copy_(tensor)
        except (InputError, *NOT_FAULTS):
            raise
        except Exception as error:
            log.warning(f"not using {description}: {first_line(error)}")
            engine = None  # and with it, its memory
        else:
            log.info(f"the learner runs on {description}")
            return engine
    return None


def _gpu_trials(update: Update, train: TrainSettings, device: torch.device) -> list[Trial]:
    def start(kind: Callable[..., Eager], *options: bool) -> Eager:
        _check_room(update, device)
        return kind(copy.deepcopy(update), device, *options)  # a GPU that has failed may not give tensors back

    low_precision = train.precision == "bfloat16"
    graph = f"{device}, as a graph", partial(start, CudaGraph, low_precision), TOLERANCE[low_precision]
    eager = f"{device}, eagerly", partial(start, Eager), TOLERANCE[False]
    return [eager] if _reason_not_to_compile(train) else [graph, eager]


def _check_room(update: Update, device: torch.device) -> None:
    """On a GPU, replay takes all of its memory at once."""
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    needed = update.empty_inputs(1).stored.rows.nbytes * update.settings.replay_size
    if needed > 0.9 * free:
        raise InputError(
            f"'sac.replay_size' needs {needed / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free. "
            "Lower it, or set 'train.device: cpu'."
        )


def _rehearse_from(update: Update, seed: int) -> tuple[State, Report]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return rehearse(update)


def _gradients(state: State, report: Report) -> list[Tensor]:
    """Adam's first step is the same for any size of gradient, so the weights would say little."""
    means = [mean_gradient_of(state[name]) for name in ("actor", "critics", "log_temperature")]
    return [tensor.cpu() for tensor in (*means, torch.stack(list(report.overall.values())))]


def _difference(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).norm() / (expected.norm() + 1e-12)).nan_to_num(torch.inf, torch.inf))


def _reason_not_to_compile(train: TrainSettings) -> str | None:
    if train.compile is False:
        return "'train.compile' is off"
    short = train.planned_updates < MIN_UPDATES or (train.max_minutes or MIN_MINUTES) < MIN_MINUTES
    if train.compile == "auto" and short:
        return "the run is too short to repay compiling"
    return None


def _missing_compiler() -> str | None:
    name = compiler_name()
    return None if shutil.which(name) else f"there is no C++ compiler (install {name} for updates several times faster)"
