"""What the trainer needs of a learner, and the one place that chooses between them."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mtsac.catalog import ACT_IN_NUMPY
from mtsac.core.experience import Experience, Gradients, Role, Transitions
from mtsac.core.settings import Config
from mtsac.core.snapshot import Tensors
from mtsac.core.spec import PolicySpec, Spaces
from mtsac.errors import InputError
from mtsac.machine import usable_memory


class Learner(Protocol):
    updates: int

    def __init__(self, config: Config, spec: PolicySpec, reserved_keys: frozenset[str]) -> None:
        """`reserved_keys` are the metrics that the service logs itself."""

    def take(self, experience: Any, lag: int) -> None:
        """Use experience from the weights of `lag` updates ago, or raise `BadMessage` and change nothing."""

    def forget(self, tasks: Sequence[int], only_relabelled: bool = False) -> None:
        """Drop what these tasks have given so far."""

    def schedule(self, task_weights: Sequence[float], progress: float) -> None:
        """Called at the start, and after each `take`. `progress` is the share of the budget that is spent."""

    def learn(self, debt: float) -> int:
        """Make a few of the updates that are owed, and return how many."""

    def can_learn(self, debt: float) -> bool: ...

    def is_finite(self) -> bool: ...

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


class Algorithm(NamedTuple):
    learner: str  # an import path, so that bad input is refused, and workers start, before torch loads
    role: Role  # of its collectors
    experience: type[Experience]
    off_policy: bool


ALGORITHMS = {
    "sac": Algorithm("mtsac.agents.sac.learner:Sac", "collect", Transitions, off_policy=True),
    "a3c": Algorithm("mtsac.agents.a3c.learner:A3c", "gradients", Gradients, off_policy=False),
}


def make_learner(config: Config, spec: PolicySpec, reserved_keys: frozenset[str] = frozenset()) -> Learner:
    kind: type[Learner] = pkgutil.resolve_name(ALGORITHMS[config.algorithm].learner)
    return kind(config, spec, reserved_keys)


def policy_spec(config: Config, spaces: Spaces) -> PolicySpec:
    """Also refuses what the algorithm cannot do with these spaces."""
    a3c, in_numpy = config.algorithm == "a3c", config.network.family in ACT_IN_NUMPY
    spec = PolicySpec(spaces, config.policy, config.network, squashed=not a3c, value_head=a3c, acts_in_numpy=in_numpy)
    if a3c:
        return spec
    if spaces.choices:
        raise InputError(
            f"task '{config.task_names[0]}' has Discrete actions, which SAC cannot take. Set 'algorithm: a3c'."
        )
    row_bytes = 4 * (2 * spec.feature_size + spec.action_size + 2)
    needed, available = len(config.tasks) * config.sac.replay_size * row_bytes, usable_memory()
    if needed > 0.8 * available:
        fits = int(0.5 * available / row_bytes / len(config.tasks))
        raise InputError(
            f"'sac.replay_size' of {config.sac.replay_size:,} for each task needs {needed / 1e9:,.1f} GB of memory, "
            f"and there are {available / 1e9:.1f} GB. Try {fits:_} or less."
        )
    return spec
