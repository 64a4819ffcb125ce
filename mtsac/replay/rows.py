"""Turns a chunk of trajectories into the n-step rows that replay stores."""

from typing import NamedTuple

import numpy as np

from mtsac.errors import BadMessage
from mtsac.records.experience import Trajectories
from mtsac.records.spec import PolicySpec
from mtsac.replay.stacks import stacks_of, unstacked_size
from mtsac.settings.schema import SacSettings

REWARD_UNKNOWN = -1.0  # stored in place of the discount, in a row whose reward must not be learned from


class Rows(NamedTuple):
    """Transitions as columns, with one row for each decision. The observations are kept in a separate array."""

    at: np.ndarray  # the index of the row's observation
    ahead: np.ndarray  # the index of the observation that the row bootstraps from, up to n decisions later
    steps: np.ndarray  # side by side: the action, a label if there is one, the n-step reward, the bootstrap's discount
    demonstration: np.ndarray  # whether the row is an expert step
    solved: np.ndarray  # whether the row's trajectory ended its episode with a success
    relabelled: np.ndarray  # whether hindsight made the row
    episode: np.ndarray  # a key that all rows of an episode share, or 0

    def only(self, which: np.ndarray | slice) -> "Rows":
        """Return the rows that this mask, index or slice selects."""
        return Rows(*(column[which] for column in self))

    def labelled(self, labels: np.ndarray) -> "Rows":
        """Add a teacher's labels, of which there is one for each observation. An expert's action is its own label."""
        actions, reward_and_discount = np.split(self.steps, [-2], axis=1)
        chosen = np.where(self.demonstration[:, None], actions, labels[self.at])
        return self._replace(steps=np.column_stack([actions, chosen, reward_and_discount]))


def n_step_rows(chunk: Trajectories, n_step: int, discount: float, relabelled: bool = False) -> Rows:
    """Return a row for each decision. A row sums up to `n_step` rewards, and stops at the end of its trajectory."""
    trajectory = np.repeat(np.arange(len(chunk.lengths)), chunk.lengths)  # of each decision
    start = np.arange(len(chunk.rewards))
    trajectory_end = np.cumsum(chunk.lengths)[trajectory]
    end = np.minimum(start + n_step, trajectory_end)
    returns = sum(discount**k * (start + k < end) * chunk.rewards.take(start + k, mode="clip") for k in range(n_step))
    is_terminal = np.array(chunk.terminated)[trajectory] & (end == trajectory_end)
    bootstrap_discount = discount ** (end - start) * ~is_terminal
    return Rows(
        # Each earlier trajectory has one more observation than it has decisions.
        at=start + trajectory,
        ahead=end + trajectory,
        steps=np.column_stack([chunk.actions, returns, bootstrap_discount]).astype(np.float32),
        demonstration=chunk.demonstrated,
        solved=np.array(chunk.solved)[trajectory],
        relabelled=np.full(len(trajectory), relabelled),
        episode=(np.array(chunk.episodes) % 2**31)[trajectory],
    )


def checked_rows(chunk: Trajectories, spec: PolicySpec, settings: SacSettings, relabelled: bool = False) -> Rows:
    """Return the rows of a chunk from the wire. Raise `BadMessage` if the chunk does not fit this run."""
    if not _is_well_formed(chunk, spec):
        raise BadMessage("a trajectory has the wrong shape or type")
    if max(chunk.tasks) >= len(spec.task_names):
        raise BadMessage("a trajectory is of an unknown task")
    with np.errstate(all="ignore"):
        rows = n_step_rows(chunk, settings.n_step, settings.discount, relabelled)
    numbers = chunk.numbers, chunk.lead_numbers, chunk.lead_actions
    is_finite = all(np.isfinite(array).all() for array in (rows.steps, chunk.earlier_returns, *numbers))
    if not is_finite or np.abs(chunk.actions).max() > 1:
        raise BadMessage("a trajectory has a non-finite number, or an action out of range")
    return rows


def _is_well_formed(chunk: Trajectories, spec: PolicySpec) -> bool:
    trajectories = len(chunk.lengths)
    decisions = sum(chunk.lengths)
    observations = decisions + trajectories
    by_trajectory = chunk.tasks, chunk.terminated, chunk.episodes, chunk.solved, chunk.earlier_returns
    leading = sum(chunk.lead_lengths)
    expected = [
        (chunk.numbers, (observations, spec.feature_size - spec.byte_size), np.float32),
        (chunk.pixels, (observations, spec.byte_size), np.uint8),
        (chunk.actions, (decisions, spec.action_size), np.float32),
        (chunk.rewards, (decisions,), np.float32),
        (chunk.demonstrated, (decisions,), np.bool_),
        (chunk.lead_numbers, (leading, spec.feature_size - spec.byte_size), np.float32),
        (chunk.lead_pixels, (leading, spec.byte_size), np.uint8),
        (chunk.lead_actions, (leading, spec.action_size), np.float32),
    ]
    return (
        trajectories > 0
        and all(len(values) == trajectories for values in (*by_trajectory, chunk.lead_lengths))
        and all(array.shape == shape and array.dtype.type is dtype for array, shape, dtype in expected)
    )


def row_bytes(spec: PolicySpec) -> int:
    """Return about how much memory a row of replay takes. A stack counts with the frames that a decision adds."""
    numbers = 4 * (spec.feature_size - spec.byte_size)
    pixels = unstacked_size(spec) + sum(stack.bytes_per_row for stack in stacks_of(spec))
    # Besides the action: the reward, the discount, the next observation's slot and the episode's key, and three flags.
    rest = 4 * (spec.action_size + 4) + 3
    link = 4 if spec.acting.history > 1 else 0
    return numbers + pixels + rest + link
