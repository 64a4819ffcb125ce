"""A replay ring for each task, with the statistics that sampling uses."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from mtsac.config.settings import Sac
from mtsac.errors import BadMessage
from mtsac.learn.sac_update import Data
from mtsac.policy.features import Floats, deviation_floor
from mtsac.policy.spec import PolicySpec
from mtsac.wire.messages import Trajectory

MIN_BEST_REWARD = 0.1
_INHERITED_COUNT = 10_000  # how many observations a saved policy's statistics stand for


def n_step_rows(trajectory: Trajectory, n_step: int, discount: float) -> Floats:
    """One row for each decision. None looks past its episode's end."""
    length = len(trajectory.rewards)
    returns = np.convolve(trajectory.rewards, discount ** np.arange(n_step - 1, -1, -1))[n_step - 1 :]
    start = np.arange(length)
    end = np.minimum(start + n_step, length)
    bootstrap = discount ** (end - start) * ~(trajectory.terminated & (end == length))
    columns = (
        trajectory.features[:-1],
        trajectory.actions,
        returns[:, None],
        bootstrap[:, None],
        trajectory.features[end],
    )
    return np.concatenate(columns, axis=1, dtype=np.float32)


class Replay:
    """Keeps `data`, on the learner's device, up to date in place."""

    def __init__(self, data: Data, spec: PolicySpec, settings: Sac) -> None:
        self.data, self._spec, self._settings = data, spec, settings
        self._floor = deviation_floor(spec)
        tasks = len(spec.task_names)
        self.added = np.zeros(tasks, np.int64)
        self._best_reward = np.full(tasks, MIN_BEST_REWARD)
        self._count = np.zeros((tasks, 1))
        self._mean, self._squares = np.zeros((2, tasks, spec.feature_size))

    @property
    def sizes(self) -> np.ndarray:
        return np.minimum(self.added, self._settings.replay_size)

    def add(self, trajectories: Sequence[Trajectory]) -> None:
        """All of them or, if one is bad, none."""
        blocks = [self._checked_rows(trajectory) for trajectory in trajectories]
        for trajectory, rows in zip(trajectories, blocks, strict=True):
            task = trajectory.task
            self._write(task, rows[-self._settings.replay_size :])
            self._observe(task, trajectory.features)
            self._best_reward[task] = max(self._best_reward[task], trajectory.rewards.sum(dtype=float) / len(rows))
        self._refresh()

    def set_weights(self, weights: Sequence[float]) -> None:
        cumulative = np.cumsum(np.where(self.added > 0, weights, 0.0))
        self.data.cumulative_shares.copy_(torch.from_numpy(cumulative / (cumulative[-1] or 1.0)))

    def inherit_statistics(self, mean: np.ndarray, scale: np.ndarray) -> None:
        known = (mean != 0).any(axis=1)
        self._count[known], self._mean[known] = _INHERITED_COUNT, mean[known]
        self._squares[known] = _INHERITED_COUNT / scale[known].astype(float) ** 2
        self._refresh()

    def state(self) -> dict[str, np.ndarray]:
        """On a CPU the rings are views, so saving copies nothing."""
        rings = {f"replay.{task}": self.data.rows[task, :size].cpu().numpy() for task, size in enumerate(self.sizes)}
        return self._statistics() | rings

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, array in self._statistics().items():
            array[:] = arrays[name]
        for task, size in enumerate(self.sizes):
            self.data.rows[task, :size] = torch.from_numpy(arrays[f"replay.{task}"])
        self._refresh()

    def _statistics(self) -> dict[str, np.ndarray]:
        features = {"feature_count": self._count, "feature_mean": self._mean, "feature_squares": self._squares}
        return {"added": self.added, "best_reward": self._best_reward, **features}

    def _checked_rows(self, trajectory: Trajectory) -> Floats:
        arrays, n = (trajectory.features, trajectory.actions, trajectory.rewards), trajectory.rewards.size
        expected = [(n + 1, self._spec.feature_size), (n, self._spec.action_size), (n,)]
        if (
            n == 0
            or [array.shape for array in arrays] != expected
            or any(array.dtype != np.float32 for array in arrays)
        ):
            raise BadMessage("a trajectory has the wrong shape or type")
        if trajectory.task >= len(self.added):
            raise BadMessage("a trajectory is of an unknown task")
        with np.errstate(all="ignore"):
            rows = n_step_rows(trajectory, self._settings.n_step, self._settings.discount)
        if not np.isfinite(rows).all() or np.abs(trajectory.actions).max() > 1:
            raise BadMessage("a trajectory has a non-finite number, or an action out of range")
        return rows

    def _write(self, task: int, rows: Floats) -> None:
        start = self.added[task] % self._settings.replay_size
        fit = min(len(rows), self._settings.replay_size - start)
        self.data.rows[task, start : start + fit] = torch.from_numpy(rows[:fit])
        if fit < len(rows):
            self.data.rows[task, : len(rows) - fit] = torch.from_numpy(rows[fit:])
        self.added[task] += len(rows)

    def _observe(self, task: int, features: Floats) -> None:
        """Welford's update, a batch at a time."""
        self._count[task] += len(features)
        before = features - self._mean[task]
        shift = before.sum(axis=0) / self._count[task]
        self._mean[task] += shift
        self._squares[task] += (before * (before - shift)).sum(axis=0)

    def _refresh(self) -> None:
        settings, data = self._settings, self.data
        deviation = np.sqrt(np.maximum(self._squares, 0) / np.maximum(self._count, 1))
        scale = np.where(self._count > 0, 1 / np.maximum(deviation, self._floor), 1.0)
        reward_scale = settings.reward_scale / np.where(settings.normalize_rewards, self._best_reward, 1.0)
        for tensor, array in (
            (data.sizes, self.sizes),
            (data.mean, self._mean),
            (data.scale, scale),
            (data.reward_scale, reward_scale),
        ):
            tensor.copy_(torch.from_numpy(array))
