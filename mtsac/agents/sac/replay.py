"""A replay ring for each task, with the statistics that sampling uses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from mtsac.agents.sac.sampling import Stored
from mtsac.agents.sac.successes import Successes
from mtsac.agents.sac.units import Units
from mtsac.core.experience import Trajectories
from mtsac.core.features import Floats
from mtsac.core.migration import migrated_statistics
from mtsac.core.settings import SacSettings
from mtsac.core.spec import PolicySpec
from mtsac.core.statistics import FeatureStatistics, moments_of
from mtsac.errors import BadMessage


def n_step_rows(chunk: Trajectories, n_step: int, discount: float) -> Floats:
    """One row for each decision. None looks past its episode's end."""
    features, rewards, lengths = chunk.features, chunk.rewards, chunk.lengths
    episode = np.repeat(np.arange(len(lengths)), lengths)
    start, last = np.arange(len(rewards)), np.cumsum(lengths)[episode]
    end = np.minimum(start + n_step, last)
    returns = sum(discount**k * (start + k < end) * rewards.take(start + k, mode="clip") for k in range(n_step))
    terminal = np.array(chunk.terminated)[episode] & (end == last)
    scalars = np.stack([returns, discount ** (end - start) * ~terminal], axis=1)
    # Each episode has one more row of features than it has decisions.
    columns = (features.take(start + episode, 0), chunk.actions, scalars, features.take(end + episode, 0))
    return np.concatenate(columns, axis=1, dtype=np.float32)


class Replay:
    """Writes into `stored`, on the learner's device: rows at once, and everything else at `refresh`."""

    def __init__(self, stored: Stored, spec: PolicySpec, settings: SacSettings) -> None:
        self.stored, self._spec, self._settings = stored, spec, settings
        self._units = Units(len(spec.task_names), settings)
        self._successes = Successes(stored, settings.success_weight)
        tasks = len(spec.task_names)
        self._rings = list(
            stored.rows.numpy() if stored.rows.is_cpu else stored.rows
        )  # numpy writes with less overhead
        self.added = np.zeros(tasks, np.int64)
        self.statistics = FeatureStatistics(tasks, spec.features().deviation_floor(), settings.rescale_extremes)

    @property
    def sizes(self) -> np.ndarray:
        return np.minimum(self.added, self._settings.replay_size)

    def add(self, chunk: Trajectories, relabelled: Trajectories | None = None) -> None:
        """All of it or, if a part is bad, none."""
        rows, tasks, lengths = self._checked_rows(chunk), list(chunk.tasks), np.array(chunk.lengths)
        if relabelled:
            imagined, owners = self._checked_rows(relabelled), np.repeat(relabelled.tasks, relabelled.lengths)
            reached = np.repeat(relabelled.solved, relabelled.lengths)
            for task in set(relabelled.tasks):
                self._write(task, imagined[owners == task], reached[owners == task])
        starts = np.cumsum(lengths) - lengths
        pieces = zip(tasks, starts.tolist(), chunk.lengths, chunk.episodes, chunk.solved, strict=True)
        for task, start, length, episode, solved in pieces:
            self._units.see_rewards(task, chunk.rewards[start : start + length])
            self._write(task, rows[start : start + length], np.full(length, solved), episode)

        for task, features in zip(tasks, np.split(chunk.features, np.cumsum(lengths + 1)[:-1]), strict=True):
            self.statistics.add(task, moments_of(features))

    def forget(self, task: int) -> None:
        self.added[task] = 0
        self._successes.note(task, 0, np.zeros(self._settings.replay_size, bool), 0)

    def refresh(self, task_weights: Sequence[float]) -> None:
        stored, (mean, scale) = self.stored, self.statistics.mean_and_scale()
        self._successes.refresh(self.sizes)
        shares = np.cumsum(np.where(self.added > 0, task_weights, 0.0))
        for tensor, array in (
            (stored.cumulative_shares, shares / (shares[-1] or 1.0)),
            (stored.sizes, self.sizes),
            (stored.mean, mean),
            (stored.scale, scale),
            (stored.reward_scale, self._units.reward_scales()),
        ):
            tensor.copy_(torch.from_numpy(array))

    def inherit_reward_scales(self, state: Mapping[str, np.ndarray], matched: Mapping[int, int]) -> None:
        """Inherited critics know their rewards in these units."""
        for name, array in self._units.state().items():
            if name in state:
                array[list(matched)] = state[name][list(matched.values())]

    def state(self) -> dict[str, np.ndarray]:
        """On a CPU the rings are views, so saving copies nothing."""
        rings = {f"replay.{task}": self.stored.rows[task, :size].cpu().numpy() for task, size in enumerate(self.sizes)}
        return self._statistics() | rings | self._successes.state()

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        if "feature_count" in arrays:
            arrays = {
                **arrays,
                **migrated_statistics(arrays, self._spec.features().deviation_floor(), self._settings.rescale_extremes),
            }
        for name, array in self._statistics().items():
            array[:] = arrays.get(name, array) if name == "largest_return" else arrays[name]  # format 1 has none
        self._successes.restore(arrays)
        for task, size in enumerate(self.sizes):
            self.stored.rows[task, :size] = torch.from_numpy(arrays[f"replay.{task}"])

    def _statistics(self) -> dict[str, np.ndarray]:
        return {"added": self.added, **self.statistics.state(), **self._units.state()}

    def _checked_rows(self, chunk: Trajectories) -> Floats:
        features, actions = self._spec.feature_size, self._spec.action_size
        arrays, n, episodes = (chunk.features, chunk.actions, chunk.rewards), sum(chunk.lengths), len(chunk.lengths)
        if (
            not 0 < episodes == len(chunk.tasks) == len(chunk.terminated) == len(chunk.episodes) == len(chunk.solved)
            or [array.shape for array in arrays] != [(n + episodes, features), (n, actions), (n,)]
            or any(array.dtype != np.float32 for array in arrays)
        ):
            raise BadMessage("a trajectory has the wrong shape or type")
        if max(chunk.tasks) >= len(self.added):
            raise BadMessage("a trajectory is of an unknown task")
        with np.errstate(all="ignore"):
            rows = n_step_rows(chunk, self._settings.n_step, self._settings.discount)
        if not np.isfinite(rows).all() or np.abs(chunk.actions).max() > 1:
            raise BadMessage("a trajectory has a non-finite number, or an action out of range")
        return rows

    def _write(self, task: int, rows: Floats, solved: np.ndarray, episode: int = 0) -> None:
        size = self._settings.replay_size
        rows, start = rows[-size:], int(self.added[task]) % size
        self._successes.note(task, start, solved[-size:], episode)
        fit = min(len(rows), size - start)
        _put(self._rings[task], start, rows[:fit])
        if fit < len(rows):
            _put(self._rings[task], 0, rows[fit:])
        self.added[task] += len(rows)


def _put(ring: Any, start: int, rows: Floats) -> None:
    ring[start : start + len(rows)] = rows if isinstance(ring, np.ndarray) else torch.from_numpy(rows)
