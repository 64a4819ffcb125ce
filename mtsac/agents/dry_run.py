"""A round on made-up data before the run, which holds the parts to their rules."""

import pickle
import random
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtsac.agents.assembly import Assembly
from mtsac.agents.update import Update
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.records.spec import PolicySpec
from mtsac.settings.schema import Config

_STATE_RULE = "A part keeps its state in tensors that __init__ makes, and their shapes and types stay."


def checked_update(config: Config, spec: PolicySpec, reserved_keys: frozenset[str]) -> Update:
    """It then also knows how many normal numbers a round takes."""
    update = Update(Assembly(config, spec))
    modules = nn.ModuleDict({**update.assembly.parts, "sampler": update.assembly.sampler})
    own = [f"the {kind} '{name}'" for _, kind, name in plugins.named_parts(config) if plugins.is_own(kind, name)]
    names = " or ".join(dict.fromkeys(own)) or "a built-in part"
    if trainable := [name for name, weights in modules.named_parameters() if weights.requires_grad]:
        raise InputError(
            f"{names} has trainable weights ({trainable[0]}), which nothing trains. Put them in a network."
        )
    attributes, streams = _attributes(modules), _foreign_streams()
    with plugins.blamed(f"the first update fails in {names}"), torch.random.fork_rng(devices=[]):
        first, inputs = update.start(torch.device("cpu"))
        with update.made_up():
            state, report = update(first, inputs)
    changed = [name for name, value in _attributes(modules).items() if attributes.get(name) != value]
    changed += [name for name in state | first if _outline(state.get(name)) != _outline(first.get(name))]
    if changed:
        raise InputError(f"{names} changes '{changed[0]}', which could be neither compiled nor resumed. {_STATE_RULE}")
    if _foreign_streams() != streams:
        raise InputError(
            f"{names} draws from `random` or numpy. A part draws its random numbers from torch, as in "
            "torch.randperm(n), so that they follow the seed."
        )
    if taken := [key for key in report.logged if not isinstance(key, str) or key in reserved_keys]:
        raise InputError(
            f"{names} logs {taken[0]!r}. A part's keys are text, and not among those of docs/reference/metrics.md."
        )
    return update


def _outline(tensor: Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.dtype)


def _attributes(modules: nn.Module) -> dict[str, Any]:
    """The plain Python attributes, in a form that shows a change in place too."""
    torchs = vars(nn.Module())
    return {
        f"{path}.{name}": _frozen(value)
        for path, module in modules.named_modules()
        for name, value in vars(module).items()
        if name not in torchs and not isinstance(value, nn.Module | MethodType)
    }


def _frozen(value: object) -> object:
    try:
        return pickle.dumps(value)
    except Exception:  # a lambda, say
        return id(value)


def _foreign_streams() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
