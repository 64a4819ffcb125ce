"""Checks, before a run starts, that the networks fit in memory and that a user's network keeps the rules."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mtsac.errors import InputError, is_out_of_memory
from mtsac.extensions import plugins
from mtsac.extensions.hooks import check_hooks
from mtsac.machine import usable_memory
from mtsac.networks.building import INTERFACE, Blueprint, build_all, plain_torch, with_auxiliary_loss

_DUMMY_ROWS = 5
_HOOKS = "forward", "prepare_for_tasks", "admit_tasks", "revise_shared"
# At its peak, a round holds at least this many float32 copies of each weight, and of each layer's outputs.
_WEIGHT_COPIES = 12
_OUTPUT_COPIES = 1.5
_SIZE_ADVICE = "Lower 'network.hidden', 'sac.batch_size' or 'sac.replay_size'."


def check_size(blueprints: list[Blueprint], rows: int) -> None:
    """Refuse networks that cannot fit in memory when they train on `rows` rows at once.

    This runs before they are built, because the system would otherwise kill the process without a message.
    """
    try:
        with torch.device("meta"):
            tensors = [tensor for blueprint in blueprints for tensor in blueprint.build().parameters()]
    except InputError:  # the class cannot be built without real tensors, or has a fault that `check_network` reports
        return
    widths = [tensor.numel() for tensor in tensors if tensor.ndim == 1]  # a bias is as wide as its layer
    weights = sum(tensor.numel() for tensor in tensors)
    bytes_needed = {
        "the network's size ('network.hidden', or its own settings)": 4 * _WEIGHT_COPIES * weights,
        "'sac.batch_size'": 4 * _OUTPUT_COPIES * rows * sum(widths),
    }
    for setting, needed in bytes_needed.items():
        if needed > (available := usable_memory()):
            raise InputError(
                f"{setting} needs at least {needed / 1e9:,.1f} GB of memory, "
                f"and there are {available / 1e9:.1f} GB. Lower it."
            )


@contextmanager
def within_memory() -> Iterator[None]:
    """Turn running out of memory inside the block into an error that names the settings to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"the learner does not fit in the memory that this process may use. {_SIZE_ADVICE}") from None


def check_network(blueprint: Blueprint, acts: bool) -> None:
    """Refuse a user's network that breaks a rule, by calling it on dummy inputs.

    With `acts`, workers run the network too. Its outputs must then depend only on its inputs and its state_dict.
    """
    if not plugins.is_own(blueprint.kind, blueprint.family):
        return
    name = f"the {blueprint.kind} '{blueprint.family}'"
    with plugins.blamed(f"cannot use {name}", INTERFACE), plain_torch(), torch.random.fork_rng(devices=[]):
        (network,) = build_all([blueprint.build], seed=0)
        (rebuilt,) = build_all([blueprint.build], seed=0)  # as a worker would build it
        check_hooks(network, nn.Module, _HOOKS, name, needs_one=False)
        rebuilt.load_state_dict(network.state_dict())
        features = torch.randn(_DUMMY_ROWS, blueprint.inputs)
        task = torch.arange(_DUMMY_ROWS) % blueprint.tasks
        outputs, loss = with_auxiliary_loss(network(features, task))
        if outputs.shape != (_DUMMY_ROWS, blueprint.outputs):
            raise InputError(
                f"{name} must return shape (rows, {blueprint.outputs}), "
                f"and gave {tuple(outputs.shape)} for {_DUMMY_ROWS} rows."
            )
        if loss is not None and loss.shape not in ((), (_DUMMY_ROWS,)):
            raise InputError(
                f"the auxiliary loss of {name} must be one number, or one for each row, not {tuple(loss.shape)}."
            )
        if not all(map(_identical, network.state_dict().values(), rebuilt.state_dict().values())):
            raise InputError(f"{name} must not change its own state in forward, unless `self.training` is true.")
        if acts and not _identical(outputs, with_auxiliary_loss(network(features, task))[0]):
            raise InputError(f"{name} must give the same outputs for the same inputs, or no score would repeat.")
        if acts and not _identical(outputs, with_auxiliary_loss(rebuilt(features, task))[0]):
            raise InputError(
                f"{name} must be the same function in every process, and two builds with one state_dict differ. "
                "Draw its random numbers from torch, or keep them in register_buffer."
            )


def _identical(tensor: Tensor, other: Tensor) -> bool:
    return torch.allclose(tensor, other, rtol=0, atol=0, equal_nan=True)
