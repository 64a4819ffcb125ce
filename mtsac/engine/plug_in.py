"""The base class of the plug-ins that run inside the update, and functions that read and swap their state."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, Self, TypeVar

from torch import Tensor, nn

from mtsac.extensions import logged_values
from mtsac.settings.schema import SacSettings

State = dict[str, Tensor]
Method = TypeVar("Method", bound=Callable[..., Any])


class PlugIn(nn.Module):
    """A plug-in that runs inside the update: an algorithm, objective, gradient rule, optimiser or sampler.

    Its state is the tensors that `__init__` keeps as attributes or buffers. That state is compiled, saved and resumed.
    """

    settings: SacSettings
    tasks: int  # how many tasks the run has
    hooks: ClassVar[tuple[str, ...]]  # the names that a subclass is meant to override

    def __init__(self) -> None:
        """Do nothing. A subclass need not call this, because `create` sets the module up first."""

    @classmethod
    def create(cls, kwargs: dict[str, Any], **attributes: Any) -> Self:
        """Make an instance. The `attributes` are set first, so that `__init__(**kwargs)` can already use them."""
        plug_in = cls.__new__(cls)
        nn.Module.__init__(plug_in)
        vars(plug_in).update(attributes)
        cls.__init__(plug_in, **copy.deepcopy(kwargs))
        register_plain_tensors(plug_in)
        return plug_in

    def log(self, key: str, value: Tensor | float) -> None:
        """Send the mean of `value` to the run's metrics."""
        logged_values.log(key, value)


def optional(method: Method) -> Method:
    """Mark a method that the update skips unless a subclass overrides it or a program patches it."""
    vars(method)["is_optional"] = True
    return method


def overrides(plug_in: PlugIn, method: str) -> bool:
    """Return whether the plug-in has its own version of an `optional` method."""
    return not hasattr(getattr(plug_in, method), "is_optional")


def checked_shape(value: object, shape: tuple[int, ...], method: str, meaning: str) -> Tensor:
    """Check the shape of what a plug-in's `method` returned, and return it in float32. `meaning` is for the error."""
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{method} must return {meaning}, a tensor of shape {list(shape)}, not {found}")
    return value.float()


def register_plain_tensors(module: nn.Module) -> None:
    """Turn tensor attributes into buffers outside the state_dict, so that they can be listed and moved to a device."""
    for owner in module.modules():
        for name, value in list(vars(owner).items()):
            if isinstance(value, Tensor):
                delattr(owner, name)
                owner.register_buffer(name, value, persistent=False)


def on_device_of(tensor: Tensor) -> AbstractContextManager[object]:
    """Return a context in which new tensors go to this tensor's device by default."""
    return nullcontext() if tensor.is_cpu else tensor.device


def state_of(module: nn.Module, prefix: str = "") -> State:
    """Return the detached state of a plug-in, or of a module that holds plug-ins, by dotted name."""
    return {name: tensor.detach() for name, tensor in module.named_buffers(prefix, remove_duplicate=False)}


def copied(state: Mapping[str, Tensor]) -> State:
    return {name: tensor.clone() for name, tensor in state.items()}


def load_state(module: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> None:
    """Make the module's buffers be these very tensors. Nothing is copied."""
    for name, _ in list(module.named_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, state[f"{prefix}.{name}" if prefix else name])


@contextmanager
def using_state(module: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> Iterator[None]:
    """Give the module this state for the length of the block, and then its earlier state again."""
    # `state_of` would detach. During tracing that gives fake tensors, which are slow at every later use.
    earlier = dict(module.named_buffers(remove_duplicate=False))
    load_state(module, state, prefix)
    try:
        yield
    finally:
        load_state(module, earlier)


@contextmanager
def updating_state(module: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> Iterator[None]:
    """Give the module this state for the length of the block, and copy the module's changes back into `state`.

    The tensors of `state` keep their addresses, which a CUDA graph relies on.
    """
    with using_state(module, state, prefix), on_device_of(next(iter(state.values()))):
        yield
        for name, tensor in state_of(module, prefix).items():
            state[name].copy_(tensor)
