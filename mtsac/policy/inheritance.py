"""Starting a new run from a saved policy, with tasks matched by name."""

import logging

import msgspec

from mtsac.core.snapshot import Snapshot, Tensors
from mtsac.core.spec import PolicySpec
from mtsac.errors import InputError

log = logging.getLogger(__name__)


def check_inheritable(old: PolicySpec, new: PolicySpec, source: str) -> None:
    before, after = _outline(old), _outline(new)
    if changes := [
        f"{key} is {before[key]} there and {after[key]} here" for key in before if before[key] != after[key]
    ]:
        raise InputError(
            f"cannot start from {source}: {'; '.join(changes)}. Use the settings that it was trained with."
        )


def inherit(parent: Snapshot, spec: PolicySpec, fresh: Tensors) -> Tensors:
    """The parent's tensors. A new task keeps its rows of `fresh` in those whose name starts with `task_`."""
    old_names = parent.spec.task_names
    matched = {row: old_names.index(name) for row, name in enumerate(spec.task_names) if name in old_names}
    tensors = {}
    for name, array in fresh.items():
        old = parent.tensors.get(name)
        by_task = name.rpartition(".")[2].startswith("task_")
        if old is None or old.shape[by_task:] != array.shape[by_task:]:
            raise InputError(f"cannot start from that policy: '{name}' has another shape there, or is missing.")
        tensors[name] = array.copy() if by_task else old.copy()
        if by_task:
            tensors[name][list(matched)] = old[list(matched.values())]
    new = [name for name in spec.task_names if name not in old_names]
    log.info(f"starting from a saved policy: tasks matched by name: {len(matched)}; new: {', '.join(new) or 'none'}")
    return tensors


def _outline(spec: PolicySpec) -> dict[str, object]:
    settings = msgspec.structs.asdict(spec.network)
    network = {
        f"network.{key}": value if spec.value_head or not key.startswith("critic_") else None
        for key, value in settings.items()
    }
    return {
        "algorithm": "a3c" if spec.value_head else "sac",
        "the observation shape": spec.spaces.observation_shape,
        "the actor's output size": spec.actor_outputs,
        **{f"policy.{key}": value for key, value in msgspec.structs.asdict(spec.acting).items()},
        **network,
    }
