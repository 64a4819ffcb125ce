"""What the trainer needs of a learner, and the functions that set a learner up for a config.

`A3c` is a `Learner`. `OffPolicy` is a `ReplayLearner`, which can do more.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from msgspec.structs import replace

from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.machine import usable_memory
from mtsac.records.controller_id import ControllerId
from mtsac.records.experience import Trajectories
from mtsac.records.snapshot import Tensors
from mtsac.records.spec import PolicySpec
from mtsac.replay import rows
from mtsac.replay.teacher import Teacher
from mtsac.settings import keys
from mtsac.settings.schema import Config
from mtsac.spaces.task_spaces import Spaces

_DEFAULT_MEMORY_SHARE = 0.25  # a replay buffer of the default size is shrunk to this share of the machine's memory
_LARGEST_MEMORY_SHARE = 0.8  # a replay buffer that needs more is refused
_FITS_ANY_GPU = 0.5e9  # bytes of replay


class Learner(Protocol):
    """Owns the weights that are being trained, and improves them from the workers' experience."""

    updates: int  # made so far

    def __init__(self, config: Config, spec: PolicySpec, reserved_keys: frozenset[str]) -> None:
        """Build the networks. `reserved_keys` are the names of the metrics that the service logs itself."""

    def take(self, experience: Any, lag: int) -> None:
        """Use experience from the weights of `lag` updates ago, or raise `BadMessage` and change nothing."""

    def schedule(self, task_weights: Sequence[float], progress: float) -> None:
        """Set each task's weight in a batch, and the share of the budget that is spent.

        The trainer calls this at the start, and after each `take`.
        """

    def not_finite(self) -> str | None:
        """Name the first value that was found to be NaN or infinite, or return None if all are finite."""

    def tensors(self) -> Tensors:
        """Return the policy's tensors for a snapshot. They may be views that the next update changes."""

    def start_from(self, tensors: Tensors) -> None:
        """Replace the initial policy with the tensors of a snapshot."""

    def metrics(self) -> dict[str, Any]:
        """Return the learner's metrics. A task's own metrics are under "tasks", by the task's name."""

    def state(self) -> dict[str, np.ndarray]:
        """Return all that a resumed run needs of the learner, apart from rows that stored episodes can give again."""

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Load what `state` returned. The run may have gained tasks since."""


@runtime_checkable
class ReplayLearner(Learner, Protocol):
    """A learner that stores experience in a replay buffer, and makes its updates when the trainer calls `learn`."""

    def can_learn(self, debt: float) -> bool:
        """Return whether there is data to sample, and whether `debt` updates are enough for one round."""

    def learn(self, debt: float, workers_wait: bool = False) -> int:
        """Make a few of the `debt` updates that are owed, and return how many were made.

        `workers_wait` allows the use of `train.spare_threads`.
        """

    def demonstrate(self, chunks: list[tuple[Trajectories, Trajectories | None]]) -> None:
        """Replace their tasks' rows with these demonstrations, which are never evicted. Empty `chunks` on the way.

        Each chunk is a pair: the real trajectories, and their copies with goals relabelled in hindsight.
        """

    def add_demonstrations(self, episodes: Trajectories) -> None:
        """Add to the demonstrations. Call this before any experience is taken."""

    def learn_from(self, teacher: Teacher) -> None:
        """Label each new row with the teacher's action. Call this before any experience is taken."""

    def forget(self, tasks: Sequence[int], only_relabelled: bool = False) -> None:
        """Drop these tasks' rows from the replay buffer, or only their rows with goals relabelled in hindsight."""

    def forget_collected(self, task: int, rescale: bool) -> None:
        """Drop a task's rows, but leave its demonstrations as they are. With `rescale`, reset its reward scale."""

    def refill(self, trajectories: Trajectories, has_rewards: bool) -> None:
        """Store one task's steps that were taken before. Without `has_rewards`, keep only expert steps, to imitate."""

    def retain(self, are_over: Sequence[bool]) -> None:
        """Record how the policy acts in each task whose phase has ended, so that later updates keep that behaviour."""

    def lengthen_horizons(self, factors: Sequence[float]) -> None:
        """Make each task's horizon so many times as long as `sac.discount` gives, from the next `schedule` on."""

    def take_critics(
        self, state: Mapping[str, np.ndarray], matched: Mapping[int, int], same_rewards: Mapping[int, int]
    ) -> None:
        """Replace the initial critics with those in another run's saved `state`.

        `matched` maps this run's task indices to the other run's. `same_rewards` is the subset of `matched` whose
        tasks are unchanged.
        """

    def close(self) -> None:
        """Stop any compiler that is still running."""


def make_learner(config: Config, spec: PolicySpec, reserved_keys: frozenset[str] = frozenset()) -> Learner:
    """Build the config's learner.

    Its module is imported only now, so that bad input is refused, and workers start, before torch loads.
    """
    path = "mtsac.agents.off_policy:OffPolicy" if config.off_policy else "mtsac.agents.a3c.learner:A3c"
    learner_class: type[Learner] = pkgutil.resolve_name(path)
    return learner_class(config, spec, reserved_keys)


def policy_spec(
    config: Config, spaces: Spaces, base: ControllerId | None = None, teacher: ControllerId | None = None
) -> PolicySpec:
    """Describe the policy that this config trains. Raise `InputError` if its algorithm cannot use these spaces."""
    head: Any = plugins.declared(config.algorithm, "head", "tanh_gaussian") if config.off_policy else "gaussian"
    names = config.task_names
    stand_ins = {
        task.name: task.acts_as for task in config.tasks if task.acts_as in names and task.acts_as != task.name
    }
    acting = replace(config.policy, base=base.name) if base else config.policy  # a spec holds no path
    spec = PolicySpec(
        spaces, acting, config.network, head, not config.off_policy,
        critics_see=config.sac.critics_see, stand_ins=stand_ins, base=base, teacher=teacher,
    )  # fmt: skip
    for name, stand_in in stand_ins.items():
        if not spaces.of(names.index(name)).fit(spaces.of(names.index(stand_in))):
            raise InputError(f"task '{name}' cannot act as '{stand_in}': their observations or actions differ.")
    if not any(field.size for field in spec.layout.fields):
        raise InputError("the tasks' observations are empty.")
    if not config.off_policy:
        return spec
    if spec.head not in ("tanh_gaussian", "deterministic"):
        raise InputError(f"the head of '{config.algorithm}' must be 'tanh_gaussian' or 'deterministic'.")
    if spaces.option_counts and spec.head == "deterministic":
        raise InputError(
            f"task '{config.task_names[0]}' has Discrete actions, which {config.algorithm} cannot take. Use sac or a3c."
        )
    return spec


def fitted_replay(config: Config, spec: PolicySpec, is_default: bool, kept_rows: int = 0) -> Config:
    """Return the config with a `sac.replay_size` that fits in memory, or refuse a size that the user chose.

    `is_default` says that the size may be changed. `kept_rows` is the most rows of demonstrations that any task has.
    Those rows are never evicted, so they may take at most half of a task's buffer.
    """
    size = config.sac.replay_size
    available = usable_memory()
    bytes_per_slot = len(config.tasks) * rows.row_bytes(spec)  # one row for each task
    if is_default:
        size = min(size, int(_DEFAULT_MEMORY_SHARE * available / bytes_per_slot))
        if config.off_policy and size * bytes_per_slot > _FITS_ANY_GPU:
            size = min(size, _rows_that_fit_the_gpu(config, spec) or size)
        size = max(size, 2 * kept_rows, 1)
    if size < 2 * kept_rows:
        raise InputError(
            f"'sac.replay_size' must be at least {2 * kept_rows:_}, twice the rows of a task's demonstrations."
        )
    if config.off_policy and size * bytes_per_slot > _LARGEST_MEMORY_SHARE * available:
        raise InputError(
            f"'sac.replay_size' of {size:,} for each task needs {size * bytes_per_slot / 1e9:,.1f} GB of memory, "
            f"and there are {available / 1e9:.1f} GB. Try {int(0.5 * available / bytes_per_slot):_} or less."
        )
    return keys.amended(config, {"sac.replay_size": size}) if config.off_policy else config


def _rows_that_fit_the_gpu(config: Config, spec: PolicySpec) -> int | None:
    """Return the `sac.replay_size` that takes half of the free memory of the learner's GPU, if there is such a GPU."""
    from mtsac.engine.placement import free_gpu_memory  # these load torch
    from mtsac.replay.ring import count_slots

    if (free := free_gpu_memory(config.train)) is None:
        return None
    needed = len(config.tasks) * count_slots(spec, config.sac) * rows.row_bytes(spec)  # a GPU gives all slots at once
    return int(config.sac.replay_size * free / 2 / needed)
