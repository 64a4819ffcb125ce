"""What the trainer needs of a learner, and the one place that chooses between them."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from mtsac.core import parts
from mtsac.core.experience import Trajectories
from mtsac.core.settings import Config
from mtsac.core.snapshot import Tensors
from mtsac.core.spec import PolicySpec, Spaces
from mtsac.errors import InputError
from mtsac.machine import usable_memory
from mtsac.replay import rows


class Learner(Protocol):
    updates: int

    def __init__(self, config: Config, spec: PolicySpec, reserved_keys: frozenset[str]) -> None:
        """`reserved_keys` are the metrics that the service logs itself."""

    def take(self, experience: Any, lag: int) -> None:
        """Use experience from the weights of `lag` updates ago, or raise `BadMessage` and change nothing."""

    def demonstrate(self, chunks: list[tuple[Trajectories, Trajectories | None]]) -> None:
        """Before any other experience. They are kept for good, and the list is emptied."""

    def forget(self, tasks: Sequence[int], only_relabelled: bool = False) -> None:
        """Drop what these tasks have given so far."""

    def schedule(self, task_weights: Sequence[float], progress: float) -> None:
        """Called at the start, and after each `take`. `progress` is the share of the budget that is spent."""

    def learn(self, debt: float) -> int:
        """Make a few of the updates that are owed, and return how many."""

    def can_learn(self, debt: float) -> bool: ...

    def not_finite(self) -> str | None:
        """What was first found not to be, if anything."""

    def tensors(self) -> Tensors:
        """A snapshot's tensors, possibly as live views."""

    def start_from(self, tensors: Tensors) -> None: ...

    def take_critics(self, state: Mapping[str, np.ndarray], matched: Mapping[int, int]) -> None:
        """From another run's `state`. `matched` maps our tasks to its."""

    def metrics(self) -> dict[str, Any]:
        """Those of each task are under "tasks", by its name."""

    def state(self) -> dict[str, np.ndarray]: ...

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None: ...

    def close(self) -> None: ...


def make_learner(config: Config, spec: PolicySpec, reserved_keys: frozenset[str] = frozenset()) -> Learner:
    """It is imported only now, so that bad input is refused, and workers start, before torch loads."""
    path = "mtsac.agents.off_policy:OffPolicy" if config.off_policy else "mtsac.agents.a3c.learner:A3c"
    kind: type[Learner] = pkgutil.resolve_name(path)
    return kind(config, spec, reserved_keys)


def policy_spec(config: Config, spaces: Spaces) -> PolicySpec:
    """Also refuses what the algorithm cannot do with these spaces."""
    if not config.off_policy:
        return PolicySpec(spaces, config.policy, config.network, "gaussian", value_head=True)
    spec = PolicySpec(spaces, config.policy, config.network, parts.declared(config.algorithm, "head", "tanh_gaussian"))
    if spec.head not in ("tanh_gaussian", "deterministic"):
        raise InputError(f"the head of '{config.algorithm}' must be 'tanh_gaussian' or 'deterministic'.")
    if spaces.choices and spec.head == "deterministic":
        raise InputError(
            f"task '{config.task_names[0]}' has Discrete actions, which {config.algorithm} cannot take. Use sac or a3c."
        )
    row_bytes = rows.row_bytes(spec)
    needed, available = len(config.tasks) * config.sac.replay_size * row_bytes, usable_memory()
    if needed > 0.8 * available:
        fits = int(0.5 * available / row_bytes / len(config.tasks))
        raise InputError(
            f"'sac.replay_size' of {config.sac.replay_size:,} for each task needs {needed / 1e9:,.1f} GB of memory, "
            f"and there are {available / 1e9:.1f} GB. Try {fits:_} or less."
        )
    return spec
