"""Builds and calls a network of any family: features [rows, inputs] and task indices [rows] to [rows, outputs]."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import Tensor, nn

from mtsac.extensions import plugins
from mtsac.extensions.catalog import Kind
from mtsac.settings.schema import NetworkSettings
from mtsac.spaces.layout import Field

INTERFACE = (
    "A network is a torch module with __init__(inputs, outputs, tasks, **kwargs) and forward(features, task), "
    "which returns [rows, outputs], or that and an auxiliary loss. If __init__ takes `parts`, as an encoder's does, "
    "it gets their shapes by name, and `features` are their tensors by name."
)


class Layout(NamedTuple):
    """All that building one network takes."""

    family: str
    inputs: int
    outputs: int
    tasks: int
    kwargs: dict[str, Any]
    slots: tuple[Field, ...] = ()  # its inputs, end to end, where it takes them by name
    kind: Kind = "network"

    @classmethod
    def of(
        cls, settings: NetworkSettings, inputs: int, outputs: int, tasks: int, critic: bool = False, actions: int = 0
    ) -> "Layout":
        """The last `actions` of the inputs are an action."""
        family, kwargs = settings.family, settings.kwargs
        if critic and settings.critic_family:
            family, kwargs = settings.critic_family, {}
        if critic and settings.critic_kwargs is not None:
            kwargs = settings.critic_kwargs
        offered = structs.asdict(settings) | {"actions": actions}
        taken = {
            name: offered[name] for name in getattr(plugins.resolve("network", family, nn.Module), "takes_settings", ())
        }
        if critic and settings.critic_hidden and "hidden" in taken:
            taken["hidden"] = settings.critic_hidden
        return cls(family, inputs, outputs, tasks, taken | kwargs)

    @property
    def takes_parts(self) -> bool:
        return "parts" in inspect.signature(plugins.resolve(self.kind, self.family, nn.Module).__init__).parameters

    def build(self) -> nn.Module:
        with plugins.blamed(f"cannot build the {self.kind} '{self.family}'", INTERFACE), plain_torch():
            kind, kwargs = plugins.resolve(self.kind, self.family, nn.Module), copy.deepcopy(self.kwargs)
            if self.slots:
                kwargs["parts"] = {
                    name: tuple(one.shape[1:]) for name, one in self._named(torch.empty(1, self.inputs)).items()
                }
            network: nn.Module = kind(self.inputs, self.outputs, self.tasks, **kwargs).eval()
        if self.slots:
            network.register_forward_pre_hook(lambda _, arguments: (self._named(arguments[0]), arguments[1]))
        return network

    def _named(self, inputs: Tensor) -> dict[str, Tensor]:
        """An image is [rows, channels, height, width]."""
        pieces = zip(self.slots, torch.split(inputs, [slot.size for slot in self.slots], 1), strict=True)
        return {
            slot.name: torch.unflatten(piece, 1, slot.image_format.shape).permute(0, 3, 1, 2)
            if slot.image_format
            else piece
            for slot, piece in pieces
        }


def build_all(builders: Sequence[Callable[[], nn.Module]], seed: int) -> list[nn.Module]:
    """`seed` draws the state_dicts. What a network keeps outside of its own is drawn alike in every process."""
    networks = _drawn(builders, 0)
    if seed:
        for network, seeded in zip(networks, _drawn(builders, seed), strict=True):
            network.load_state_dict(seeded.state_dict())
    return networks


def prepare(networks: Iterable[nn.Module], task_names: tuple[str, ...]) -> None:
    """For the learner's networks alone: what this puts into a state_dict travels with the weights."""
    for network in networks:
        if method := getattr(network, "prepare_for_tasks", None):
            with plugins.blamed(f"cannot prepare the network {type(network).__name__}"), torch.no_grad():
                method(task_names)


def with_auxiliary_loss(result: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor | None]:
    """What `forward` returned, as outputs and a loss."""
    return result if isinstance(result, tuple) else (result, None)


@contextmanager
def plain_torch(threads: int | None = None) -> Iterator[None]:
    """Torch as we need it, whatever a task or the calling program has set, and then as they left it."""
    dtype, before = torch.get_default_dtype(), torch.get_num_threads()
    if dtype is torch.float32 and threads in (None, before):
        yield
        return
    torch.set_default_dtype(torch.float32)
    torch.set_num_threads(threads or before)
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(before)


def _drawn(builders: Sequence[Callable[[], nn.Module]], seed: int) -> list[nn.Module]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return [build() for build in builders]
