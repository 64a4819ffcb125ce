"""A user's class whose state is tensors, so that it can be traced, saved and resumed."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, Self, TypeVar

from torch import Tensor, nn

from mtsac.extensions import logged_values
from mtsac.settings.schema import SacSettings

State = dict[str, Tensor]
Method = TypeVar("Method", bound=Callable[..., Any])


class Part(nn.Module):
    """Its state is the tensors that `__init__` keeps as attributes or buffers."""

    settings: SacSettings
    tasks: int
    hooks: ClassVar[tuple[str, ...]]  # what a subclass is meant to override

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
        logged_values.log(key, value)


def optional(method: Method) -> Method:
    """Marks a hook that costs nothing unless it is overridden, or patched."""
    vars(method)["is_optional"] = True
    return method


def overrides(part: Part, method: str) -> bool:
    return not hasattr(getattr(part, method), "is_optional")


def shaped(value: object, shape: tuple[int, ...], method: str, meaning: str) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{method} must return {meaning}, a tensor of shape {list(shape)}, not {found}")
    return value.float()


def register_plain_tensors(module: nn.Module) -> None:
    """Make them buffers outside the state_dict, so that they are found, and move with the module."""
    for owner in module.modules():
        for name, value in list(vars(owner).items()):
            if isinstance(value, Tensor):
                delattr(owner, name)
                owner.register_buffer(name, value, persistent=False)


def state_of(parts: nn.Module, prefix: str = "") -> State:
    return {name: tensor.detach() for name, tensor in parts.named_buffers(prefix, remove_duplicate=False)}


def beside(tensor: Tensor) -> AbstractContextManager[object]:
    """Inside, tensors that are made without naming a device go where this one is."""
    return nullcontext() if tensor.is_cpu else tensor.device


def copied(state: Mapping[str, Tensor]) -> State:
    return {name: tensor.clone() for name, tensor in state.items()}


def load_state(parts: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> None:
    for name, _ in list(parts.named_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(parts.get_submodule(owner), attribute, state[f"{prefix}.{name}" if prefix else name])


@contextmanager
def holding(parts: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> Iterator[None]:
    """Inside, these tensors are the parts' state. Afterwards the earlier ones are again."""
    # Not `state_of`: in a trace, detaching gives fake tensors, which are slow at every later use.
    earlier = dict(parts.named_buffers(remove_duplicate=False))
    load_state(parts, state, prefix)
    try:
        yield
    finally:
        load_state(parts, earlier)


@contextmanager
def writing_to(parts: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> Iterator[None]:
    """As `holding`, and what the parts assign is copied into `state`, whose tensors keep their addresses."""
    with holding(parts, state, prefix), beside(next(iter(state.values()))):
        yield
        for name, tensor in state_of(parts, prefix).items():
            state[name].copy_(tensor)
