"""Builds a network of any family.

A network maps features, [rows, inputs], and task indices, [rows], to outputs, [rows, outputs].
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from msgspec import structs
from torch import Tensor, nn

from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.extensions.catalog import Kind
from mtsac.settings.schema import EARLIER_SIZES, NetworkSettings
from mtsac.spaces.layout import Field

INTERFACE = (
    "A network is a torch module with __init__(inputs, outputs, tasks, **kwargs) and forward(features, task), "
    "which returns [rows, outputs], or that and an auxiliary loss. If __init__ takes `parts`, as an encoder's does, "
    "that is the shape of each observation key, and `features` is then a dict with the same keys."
)


class Blueprint(NamedTuple):
    """All that is needed to build one network."""

    family: str  # a built-in name, or "module:Class"
    inputs: int
    outputs: int
    tasks: int
    kwargs: dict[str, Any]
    fields: tuple[Field, ...] = ()  # if the network takes its inputs by name: the inputs' fields, in order
    kind: Kind = "network"  # or "encoder"

    @classmethod
    def of(
        cls, settings: NetworkSettings, inputs: int, outputs: int, tasks: int, critic: bool = False, actions: int = 0
    ) -> "Blueprint":
        """Describe the actor or a critic by the `network` settings. The last `actions` of the inputs are an action."""
        family, kwargs = settings.family, settings.kwargs
        if critic and settings.critic_family:
            family, kwargs = settings.critic_family, {}
        if critic and settings.critic_kwargs is not None:
            kwargs = settings.critic_kwargs
        offered = structs.asdict(settings) | {"actions": actions}
        if critic and settings.critic_hidden:
            offered["hidden"] = settings.critic_hidden
        network_class = plugins.resolve("network", family, nn.Module)
        wanted = getattr(network_class, "takes_settings", ())
        if unknown := [name for name in wanted if name not in offered]:
            raise InputError(
                f"the network '{family}' lists '{unknown[0]}' in `takes_settings`, and 'network.{unknown[0]}' is not "
                f"a setting. Remove it there, give the argument a default, and set 'network.kwargs.{unknown[0]}'."
            )
        kwargs = _with_earlier_sizes(network_class, kwargs)
        return cls(family, inputs, outputs, tasks, {name: offered[name] for name in wanted} | kwargs)

    @property
    def takes_inputs_by_name(self) -> bool:
        """Whether the class asks for a dict of observation keys, by having an argument `parts` in its `__init__`."""
        return "parts" in inspect.signature(plugins.resolve(self.kind, self.family, nn.Module).__init__).parameters

    def build(self) -> nn.Module:
        """Build the network with fresh weights, in evaluation mode. It is always called on flat inputs."""
        with plugins.blamed(f"cannot build the {self.kind} '{self.family}'", INTERFACE), plain_torch():
            network_class = plugins.resolve(self.kind, self.family, nn.Module)
            kwargs = copy.deepcopy(self.kwargs)
            if self.fields:
                example = self._split_by_name(torch.empty(1, self.inputs))
                kwargs["parts"] = {name: tuple(tensor.shape[1:]) for name, tensor in example.items()}
            network: nn.Module = network_class(self.inputs, self.outputs, self.tasks, **kwargs).eval()
        if self.fields:
            network.register_forward_pre_hook(lambda _, arguments: (self._split_by_name(arguments[0]), arguments[1]))
        return network

    def _split_by_name(self, inputs: Tensor) -> dict[str, Tensor]:
        """Split flat inputs into a tensor for each field. An image becomes [rows, channels, height, width]."""
        pieces = torch.split(inputs, [field.size for field in self.fields], 1)
        tensors = {}
        for field, piece in zip(self.fields, pieces, strict=True):
            image = field.image_format
            tensors[field.name] = torch.unflatten(piece, 1, image.shape).permute(0, 3, 1, 2) if image else piece
        return tensors


def _with_earlier_sizes(network_class: type[nn.Module], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Unpack the soft-module sizes that a run from before format 4 stored, as far as the class takes them."""
    if EARLIER_SIZES not in kwargs:
        return kwargs
    others = dict(kwargs)
    sizes = others.pop(EARLIER_SIZES)
    taken = {name for base in network_class.__mro__ for name in inspect.signature(base.__init__).parameters}  # type: ignore[misc]
    return {name: value for name, value in sizes.items() if name in taken} | others


def build_all(builders: Sequence[Callable[[], nn.Module]], seed: int) -> list[nn.Module]:
    """Build one network with each builder. `seed` decides the tensors of their state_dicts.

    Any other random tensor that a network keeps is drawn with seed 0. Workers get only the state_dict, and this way
    their networks still equal the learner's.
    """
    networks = _build_with_seed(builders, 0)
    if seed:
        for network, seeded in zip(networks, _build_with_seed(builders, seed), strict=True):
            network.load_state_dict(seeded.state_dict())
    return networks


def prepare(networks: Iterable[nn.Module], task_names: tuple[str, ...]) -> None:
    """Call the networks' `prepare_for_tasks`. Only the learner does this: workers get the result with the weights."""
    for network in networks:
        if method := getattr(network, "prepare_for_tasks", None):
            with plugins.blamed(f"cannot prepare the network {type(network).__name__}"), torch.no_grad():
                method(task_names)


def with_auxiliary_loss(result: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor | None]:
    """Split what a network's `forward` returned into its outputs and its auxiliary loss, which may be None."""
    return result if isinstance(result, tuple) else (result, None)


@contextmanager
def plain_torch(threads: int | None = None) -> Iterator[None]:
    """Inside the block, use float32 by default and this many threads, whatever a task or a caller has set."""
    earlier_dtype = torch.get_default_dtype()
    earlier_threads = torch.get_num_threads()
    if earlier_dtype is torch.float32 and threads in (None, earlier_threads):
        yield
        return
    torch.set_default_dtype(torch.float32)
    torch.set_num_threads(threads or earlier_threads)
    try:
        yield
    finally:
        torch.set_default_dtype(earlier_dtype)
        torch.set_num_threads(earlier_threads)


def _build_with_seed(builders: Sequence[Callable[[], nn.Module]], seed: int) -> list[nn.Module]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return [build() for build in builders]
