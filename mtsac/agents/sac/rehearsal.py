"""A round on made-up data before the run: it holds the parts to their rules, and is what a GPU is compared with."""

import pickle
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtsac.agents.sac.update import Inputs, Rates, Report, State, Update
from mtsac.core import parts
from mtsac.errors import InputError

ROWS = 16  # made up for each task

_STATE_RULE = "A part keeps its state in tensors that __init__ makes, and their shapes and types stay."


def make_up(inputs: Inputs) -> None:
    """Fill in the same numbers on any device."""
    generator, stored = torch.Generator().manual_seed(0), inputs.stored
    rows = stored.rows[:, :ROWS]
    for tensor in (rows, inputs.uniform):
        tensor.copy_(torch.rand(tensor.shape, generator=generator))
    inputs.normal.copy_(torch.randn(inputs.normal.shape, generator=generator))
    stored.sizes.fill_(rows.shape[1])
    stored.cumulative_shares.copy_(torch.arange(1, len(rows) + 1) / len(rows))
    inputs.rates.copy_(torch.tensor(Rates(1e-4, 1e-4, 1e-4, tau=0.01, target_entropy=-1.0, progress=0.5)))


def rehearse(update: Update) -> tuple[State, Report]:
    inputs = update.empty_inputs(min(ROWS, update.settings.replay_size))
    make_up(inputs)
    with torch.random.fork_rng(devices=[]):
        return update(update.initial_state(), inputs)


def check_parts(update: Update, reserved_keys: frozenset[str]) -> None:
    """Also leaves the update knowing how many normal numbers a round takes."""
    sac = update.settings
    names = f"the objective '{sac.objective}' or the gradient rule '{sac.gradient_rule}'"
    if trainable := [name for name, weights in update.parts.named_parameters() if weights.requires_grad]:
        raise InputError(
            f"{names} has trainable weights ({trainable[0]}), which nothing trains. Put them in a network."
        )
    first, attributes, streams = update.initial_state(), _attributes(update.parts), _foreign_streams()
    with parts.blamed(f"the first update fails in {names}, or in a network"):
        state, report = rehearse(update)
    changed = [name for name, value in _attributes(update.parts).items() if attributes.get(name) != value]
    changed += [name for name in state | first if _outline(state.get(name)) != _outline(first.get(name))]
    if changed:
        raise InputError(f"{names} changes '{changed[0]}', which could be neither compiled nor resumed. {_STATE_RULE}")
    if _foreign_streams() != streams:
        raise InputError(
            f"{names} draws from `random` or numpy. A part draws its random numbers from torch, as in "
            "torch.randperm(n), so that they follow the seed."
        )
    if taken := [key for key in report.logged if not isinstance(key, str) or key in reserved_keys]:
        raise InputError(f"{names} logs {taken[0]!r}. A part's keys are text, and not among those of docs/metrics.md.")


def _outline(tensor: Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.dtype)


def _attributes(modules: nn.Module) -> dict[str, Any]:
    """The plain Python attributes, in a form that shows a change in place too."""
    torchs = vars(nn.Module())
    return {
        f"{path}.{name}": _frozen(value)
        for path, module in modules.named_modules()
        for name, value in vars(module).items()
        if name not in torchs
    }


def _frozen(value: object) -> object:
    try:
        return pickle.dumps(value)
    except Exception:  # a lambda, say
        return id(value)


def _foreign_streams() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
