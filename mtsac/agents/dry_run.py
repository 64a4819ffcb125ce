"""Runs one round on dummy inputs before training starts, to check that the plug-ins keep their rules."""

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

_STATE_RULE = "A plug-in keeps its state in tensors that __init__ makes, and their shapes and types stay the same."


def checked_update(config: Config, spec: PolicySpec, reserved_keys: frozenset[str]) -> Update:
    """Make the update, and refuse it if a plug-in breaks a rule. Plug-ins may not log any of the `reserved_keys`.

    The dry run also tells the update how many normal numbers a round takes.
    """
    update = Update(Assembly(config, spec))
    modules = nn.ModuleDict({**update.assembly.plug_ins, "sampler": update.assembly.sampler})
    culprit = _name_user_plug_ins(config)
    if trainable := [name for name, weights in modules.named_parameters() if weights.requires_grad]:
        raise InputError(
            f"{culprit} has trainable weights ({trainable[0]}), which nothing trains. Put them in a network."
        )

    attributes_before = _plain_attributes(modules)
    generators_before = _python_and_numpy_generators()
    with plugins.blamed(f"the first update fails in {culprit}"), torch.random.fork_rng(devices=[]):
        before, inputs = update.start(torch.device("cpu"))
        with update.dummy_inputs():
            after, report = update(before, inputs)

    changed = [name for name, value in _plain_attributes(modules).items() if attributes_before.get(name) != value]
    changed += [
        name for name in after | before if _shape_and_type(after.get(name)) != _shape_and_type(before.get(name))
    ]
    if changed:
        raise InputError(
            f"{culprit} changes '{changed[0]}', which could be neither compiled nor resumed. {_STATE_RULE}"
        )
    if _python_and_numpy_generators() != generators_before:
        raise InputError(
            f"{culprit} draws from `random` or numpy. A plug-in draws its random numbers from torch, as in "
            "torch.randperm(n), so that they follow the seed."
        )
    if bad_keys := [key for key in report.logged if not isinstance(key, str) or key in reserved_keys]:
        raise InputError(
            f"{culprit} logs {bad_keys[0]!r}. Log it under a string that is not among mtsac's own keys, "
            "which docs/reference/metrics.md lists."
        )
    return update


def _name_user_plug_ins(config: Config) -> str:
    """Name the user's plug-ins for an error message. The dry run cannot tell which of them broke a rule."""
    names = [f"the {kind} '{name}'" for _, kind, name in plugins.named_plugins(config) if plugins.is_own(kind, name)]
    return " or ".join(dict.fromkeys(names)) or "a built-in plug-in"


def _shape_and_type(tensor: Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.dtype)


def _plain_attributes(modules: nn.Module) -> dict[str, Any]:
    """Return a fingerprint of each attribute that is not a tensor, a module or a method, by its dotted name."""
    torch_attributes = vars(nn.Module())
    return {
        f"{path}.{name}": _fingerprint(value)
        for path, module in modules.named_modules()
        for name, value in vars(module).items()
        if name not in torch_attributes and not isinstance(value, nn.Module | MethodType)
    }


def _fingerprint(value: object) -> object:
    """Return something that differs once the value is replaced or, if it can be pickled, changed in place."""
    try:
        return pickle.dumps(value)
    except Exception:  # a lambda, say
        return id(value)


def _python_and_numpy_generators() -> bytes:
    """Return the state of the two global random generators that do not follow the run's seed."""
    return pickle.dumps((random.getstate(), np.random.get_state()))
