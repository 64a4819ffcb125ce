"""The rules that a user's network has to keep, checked before the run starts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mtsac.errors import InputError, is_out_of_memory
from mtsac.extensions import plugins
from mtsac.extensions.hooks import check_hooks
from mtsac.machine import usable_memory
from mtsac.networks.building import INTERFACE, Layout, build_all, plain_torch, with_auxiliary_loss

_ROWS = 5
_HOOKS = "forward", "prepare_for_tasks", "admit_tasks", "revise_shared"
# How many float32 copies of each weight, and of each layer's outputs, a round holds at its peak. Lower bounds.
_WEIGHT_COPIES, _OUTPUT_COPIES = 12, 1.5
_SIZE_ADVICE = "Lower 'network.hidden', 'sac.batch_size' or 'sac.replay_size'."


def check_size(layouts: list[Layout], rows: int) -> None:
    """Refuse what cannot fit before it is built: the system would end the process, and say nothing."""
    try:
        with torch.device("meta"):
            tensors = [tensor for layout in layouts for tensor in layout.build().parameters()]
    except InputError:  # it needs real numbers to build, or the next check will say what is wrong
        return
    widths = [tensor.numel() for tensor in tensors if tensor.ndim == 1]  # a bias is as wide as its layer
    for setting, needed in (
        (
            "the network's size ('network.hidden', or its own settings)",
            4 * _WEIGHT_COPIES * sum(map(torch.numel, tensors)),
        ),
        ("'sac.batch_size'", 4 * _OUTPUT_COPIES * rows * sum(widths)),
    ):
        if needed > (available := usable_memory()):
            raise InputError(
                f"{setting} needs at least {needed / 1e9:,.1f} GB of memory, "
                f"and there are {available / 1e9:.1f} GB. Lower it."
            )


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"the learner does not fit in the memory that this process may use. {_SIZE_ADVICE}") from None


def check_network(layout: Layout, acts: bool) -> None:
    """`acts`: workers run it too, and so it has to be the same function of its state_dict everywhere."""
    if not plugins.is_own(layout.kind, layout.family):
        return
    name = f"the {layout.kind} '{layout.family}'"
    with plugins.blamed(f"cannot use {name}", INTERFACE), plain_torch(), torch.random.fork_rng(devices=[]):
        (network,), (rebuilt,) = build_all([layout.build], 0), build_all([layout.build], 0)
        check_hooks(network, nn.Module, _HOOKS, name, needs_one=False)
        rebuilt.load_state_dict(network.state_dict())
        features, task = torch.randn(_ROWS, layout.inputs), torch.arange(_ROWS) % layout.tasks
        outputs, loss = with_auxiliary_loss(network(features, task))
        if outputs.shape != (_ROWS, layout.outputs):
            raise InputError(
                f"{name} must return shape (rows, {layout.outputs}), and gave {tuple(outputs.shape)} for {_ROWS} rows."
            )
        if loss is not None and loss.shape not in ((), (_ROWS,)):
            raise InputError(
                f"the auxiliary loss of {name} must be one number, or one for each row, not {tuple(loss.shape)}."
            )
        if not all(map(_same, network.state_dict().values(), rebuilt.state_dict().values())):
            raise InputError(f"{name} must not change its own state in forward, unless `self.training` is true.")
        if acts and not _same(outputs, with_auxiliary_loss(network(features, task))[0]):
            raise InputError(f"{name} must give the same outputs for the same inputs, or no score would repeat.")
        if acts and not _same(outputs, with_auxiliary_loss(rebuilt(features, task))[0]):
            raise InputError(
                f"{name} must be the same function in every process, and two builds with one state_dict differ. "
                "Draw its random numbers from torch, or keep them in register_buffer."
            )


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)
