"""What objectives and gradient rules share: sizes, settings, state and logging."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn

from mtsac.core import recording
from mtsac.core.settings import SacSettings


class Part(nn.Module):
    """Its state is the tensors that `__init__` keeps as attributes or buffers. They are saved and resumed."""

    settings: SacSettings
    tasks: int

    def __init__(self) -> None:
        """There is no need to call this: the module is set up, with its sizes, before a subclass's `__init__` runs."""

    @classmethod
    def create(cls, kwargs: dict[str, Any], **attributes: Any) -> Self:
        part = cls.__new__(cls)
        nn.Module.__init__(part)
        vars(part).update(attributes)
        cls.__init__(part, **copy.deepcopy(kwargs))
        register_plain_tensors(part)
        return part

    def log(self, key: str, value: Tensor | float) -> None:
        """Send the mean of `value` to the run's metrics."""
        recording.log(key, value)


def register_plain_tensors(module: nn.Module) -> None:
    """Make them buffers outside the state_dict, so that they are found, and move with the module."""
    for owner in module.modules():
        for name, value in list(vars(owner).items()):
            if isinstance(value, Tensor):
                delattr(owner, name)
                owner.register_buffer(name, value, persistent=False)


def state_of(parts: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in parts.named_buffers(remove_duplicate=False)}


def load_state(parts: nn.Module, state: Mapping[str, Tensor]) -> None:
    """As copies, which the parts may change in place."""
    for name, _ in list(parts.named_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(parts.get_submodule(owner), attribute, state[name].clone())
