"""From a chunk of trajectories to n-step rows."""

from typing import NamedTuple

import numpy as np

from mtsac.errors import BadMessage
from mtsac.records.experience import Trajectories
from mtsac.records.spec import PolicySpec
from mtsac.settings.schema import SacSettings

REWARD_UNKNOWN = -1.0  # in the place of a row's discount


class Rows(NamedTuple):
    """One for each decision. `at` and `ahead` are indices into observations that are kept beside them."""

    at: np.ndarray
    ahead: np.ndarray  # where it bootstraps
    steps: (
        np.ndarray
    )  # the action, a teacher's label if there is one, the sum of rewards, and the discount of the bootstrap
    demonstration: np.ndarray
    solved: np.ndarray
    relabelled: np.ndarray
    episode: np.ndarray

    def only(self, which: np.ndarray | slice) -> "Rows":
        return Rows(*(column[which] for column in self))

    def labelled(self, labels: np.ndarray) -> "Rows":
        """`labels` has a row for each observation. What was demonstrated stands."""
        actions, rest = np.split(self.steps, [-2], axis=1)
        chosen = np.where(self.demonstration[:, None], actions, labels[self.at])
        return self._replace(steps=np.column_stack([actions, chosen, rest]))


def n_step_rows(chunk: Trajectories, n_step: int, discount: float, relabelled: bool = False) -> Rows:
    """None looks past the end of its trajectory."""
    rewards, piece = chunk.rewards, np.repeat(np.arange(len(chunk.lengths)), chunk.lengths)
    start, last = np.arange(len(rewards)), np.cumsum(chunk.lengths)[piece]
    end = np.minimum(start + n_step, last)
    returns = sum(discount**k * (start + k < end) * rewards.take(start + k, mode="clip") for k in range(n_step))
    terminal = np.array(chunk.terminated)[piece] & (end == last)
    steps = np.column_stack([chunk.actions, returns, discount ** (end - start) * ~terminal]).astype(np.float32)
    solved, episode = np.array(chunk.solved)[piece], (np.array(chunk.episodes) % 2**31)[piece]
    # Each trajectory has one more observation than it has decisions.
    return Rows(start + piece, end + piece, steps, chunk.demonstrated, solved, np.full(len(piece), relabelled), episode)


def checked_rows(chunk: Trajectories, spec: PolicySpec, settings: SacSettings, relabelled: bool = False) -> Rows:
    n, pieces, bytes_ = sum(chunk.lengths), len(chunk.lengths), spec.byte_size
    arrays = chunk.numbers, chunk.pixels, chunk.actions, chunk.rewards, chunk.demonstrated
    shapes = (n + pieces, spec.feature_size - bytes_), (n + pieces, bytes_), (n, spec.action_size), (n,), (n,)
    if (
        {*map(len, (chunk.tasks, chunk.terminated, chunk.episodes, chunk.solved, chunk.earlier_returns))} != {pieces}
        or not pieces
        or tuple(array.shape for array in arrays) != shapes
        or "".join(array.dtype.char for array in arrays) != "fBff?"
    ):
        raise BadMessage("a trajectory has the wrong shape or type")
    if max(chunk.tasks) >= len(spec.task_names):
        raise BadMessage("a trajectory is of an unknown task")
    with np.errstate(all="ignore"):
        rows = n_step_rows(chunk, settings.n_step, settings.discount, relabelled)
    numbers = rows.steps, chunk.numbers, chunk.earlier_returns
    if not all(np.isfinite(some).all() for some in numbers) or np.abs(chunk.actions).max() > 1:
        raise BadMessage("a trajectory has a non-finite number, or an action out of range")
    return rows


def row_bytes(spec: PolicySpec) -> int:
    return 4 * (spec.feature_size + spec.action_size + 4) - 3 * spec.byte_size + 3
