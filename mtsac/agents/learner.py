"""What the trainer needs of a learner, and the one place that chooses between them."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from mtsac.acting.teacher import Teacher
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.machine import usable_memory
from mtsac.records.experience import Trajectories
from mtsac.records.snapshot import Tensors
from mtsac.records.spec import PolicySpec
from mtsac.replay import rows
from mtsac.settings import keys
from mtsac.settings.schema import Config
from mtsac.spaces.task_spaces import Spaces

_USUAL_SHARE, _LARGEST_SHARE = 0.25, 0.8  # of the memory, for replay


class Learner(Protocol):
    updates: int

    def __init__(self, config: Config, spec: PolicySpec, reserved_keys: frozenset[str]) -> None:
        """`reserved_keys` are the metrics that the service logs itself."""

    def take(self, experience: Any, lag: int) -> None:
        """Use experience from the weights of `lag` updates ago, or raise `BadMessage` and change nothing."""

    def demonstrate(self, chunks: list[tuple[Trajectories, Trajectories | None]]) -> None:
        """Put these in the place of all that their tasks have in replay. They are kept for good. Empty the list."""

    def learn_from(self, teacher: Teacher) -> None:
        """Before any experience."""

    def forget(self, tasks: Sequence[int], only_relabelled: bool = False) -> None:
        """Drop what these tasks have given so far."""

    def retain(self, are_over: Sequence[bool]) -> None:
        """Keep what has been learned of each task whose turn is over."""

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

    def take_critics(
        self, state: Mapping[str, np.ndarray], matched: Mapping[int, int], same_rewards: Mapping[int, int]
    ) -> None:
        """From another run's `state`. `matched` maps our tasks to its, and `same_rewards` those that are unchanged."""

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
    head: Any = plugins.declared(config.algorithm, "head", "tanh_gaussian") if config.off_policy else "gaussian"
    names = config.task_names
    stand_ins = {
        task.name: task.acts_as for task in config.tasks if task.acts_as in names and task.acts_as != task.name
    }
    spec = PolicySpec(
        spaces, config.policy, config.network, head, not config.off_policy,
        critics_see=config.sac.critics_see, stand_ins=stand_ins,
    )  # fmt: skip
    for name, other in stand_ins.items():
        if not spaces.of(names.index(name)).fit(spaces.of(names.index(other))):
            raise InputError(f"task '{name}' cannot act as '{other}': their observations or actions differ.")
    if not spec.layout.size:
        raise InputError("the tasks' observations are empty.")
    if not config.off_policy:
        return spec
    if spec.head not in ("tanh_gaussian", "deterministic"):
        raise InputError(f"the head of '{config.algorithm}' must be 'tanh_gaussian' or 'deterministic'.")
    if spaces.choices and spec.head == "deterministic":
        raise InputError(
            f"task '{config.task_names[0]}' has Discrete actions, which {config.algorithm} cannot take. Use sac or a3c."
        )
    return spec


def fitted_replay(config: Config, spec: PolicySpec, is_default: bool, kept_rows: int = 0) -> Config:
    """With a replay that fits the machine, and of which rows that are never evicted take at most half."""
    size, available, all_tasks = config.sac.replay_size, usable_memory(), len(config.tasks) * rows.row_bytes(spec)
    if is_default:
        size = max(min(size, int(_USUAL_SHARE * available / all_tasks)), 2 * kept_rows, 1)
    if size < 2 * kept_rows:
        raise InputError(
            f"'sac.replay_size' must be at least {2 * kept_rows:_}, twice the rows of a task's demonstrations."
        )
    if config.off_policy and size * all_tasks > _LARGEST_SHARE * available:
        raise InputError(
            f"'sac.replay_size' of {size:,} for each task needs {size * all_tasks / 1e9:,.1f} GB of memory, "
            f"and there are {available / 1e9:.1f} GB. Try {int(0.5 * available / all_tasks):_} or less."
        )
    return keys.amended(config, {"sac.replay_size": size}) if config.off_policy else config
