"""Replay: a ring for each task, with the statistics and the sampler that batches are drawn by."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from mtsac.acting.inheritance import grown
from mtsac.acting.policy import Policy
from mtsac.acting.teacher import Teacher
from mtsac.engine.part import copied, state_of, writing_to
from mtsac.records.experience import Trajectories
from mtsac.records.spec import PolicySpec
from mtsac.replay.ring import Ring, empty_columns
from mtsac.replay.rows import Rows, checked_rows
from mtsac.replay.samplers import Sampler
from mtsac.settings.schema import SacSettings
from mtsac.spaces.features import unpacked
from mtsac.spaces.statistics import FeatureStatistics, moments_of

_ROWS_AT_ONCE = 1024


class Replay:
    """An update reads `tensors`, which are on the default device. Rows get there at once, the rest at `refresh`."""

    def __init__(self, spec: PolicySpec, settings: SacSettings, sampler: Sampler, labelled: bool = False) -> None:
        tasks, features = len(spec.task_names), spec.layout.number_size
        self.teacher: Teacher | None = None  # without one, a row's label is its action until it is retained
        self._spec, self._settings, self._sampler, self._labelled = spec, settings, sampler, labelled
        self.retained = np.zeros(tasks, bool)
        self.rewards = RewardScales(tasks, settings)
        self.statistics = FeatureStatistics(tasks, spec.layout.deviation_floor(), settings.rescale_extremes)
        columns = empty_columns(spec, settings.replay_size, labelled)
        self.rings = [Ring({name: column[task] for name, column in columns.items()}) for task in range(tasks)]
        self.tensors = columns | copied(state_of(sampler, "sampler"))
        self.tensors |= {"sizes": torch.zeros(tasks, dtype=torch.long), "mean": torch.zeros(tasks, features)}
        self.tensors |= {"scale": torch.ones(tasks, features)}
        self.tensors |= {name: torch.ones(tasks) for name in ("cumulative_shares", "reward_scale", "retained")}
        self._new: dict[int, list[np.ndarray]] = {}  # by task: the rows that the sampler has not heard of

    @property
    def sizes(self) -> np.ndarray:
        return np.array([ring.size for ring in self.rings])

    def add(self, chunk: Trajectories, relabelled: Trajectories | None = None) -> None:
        """All of it or, if a part is bad, none."""
        rows, lengths = checked_rows(chunk, self._spec, self._settings), np.array(chunk.lengths)
        if relabelled:
            self._write(relabelled, checked_rows(relabelled, self._spec, self._settings, relabelled=True))
        self._write(chunk, rows)
        numbers = chunk.numbers if self._spec.layout.has_images else unpacked(chunk.numbers, chunk.pixels)
        owners, earlier = np.array(chunk.tasks), np.array(chunk.earlier_returns)
        for task in dict.fromkeys(chunk.tasks):
            own = owners == task
            self.rewards.see(task, chunk.rewards[own.repeat(lengths)], lengths[own], earlier[own])
            self.statistics.add(task, moments_of(numbers[own.repeat(lengths + 1)]))

    def forget(self, task: int, only_relabelled: bool = False) -> None:
        """Drop a task's rows and reward statistics. Its demonstrations stay, with their rewards marked as unknown.

        With `only_relabelled`, drop just the rows that hindsight made, and keep all rewards.
        """
        self.rings[task].forget(only_relabelled)
        if not only_relabelled:
            self.rings[task].forget_kept_rewards()
            self.rewards.forget(task)
        self._new[task] = [np.arange(self.rings[task].size)]

    def retain(self, task: int, policy: Policy) -> None:
        """Label the task's rows with what this policy does there. What was demonstrated stands."""
        size, columns = self._spec.action_size, self.rings[task].columns
        rows = (~columns["demonstration"][: self.rings[task].size]).nonzero()[:, 0]
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            index = rows[first : first + _ROWS_AT_ONCE]
            features = unpacked(*(columns[name][index].cpu().numpy() for name in ("numbers", "pixels")))
            decisions = policy.head.greedy(policy.outputs(features, task))
            columns["steps"][index, size : 2 * size] = torch.tensor(decisions).to(columns["steps"])
        self.retained[task] = True

    def refresh(self, task_weights: Sequence[float]) -> None:
        (mean, scale), sizes = self.statistics.mean_and_scale(), self.sizes
        shares = np.cumsum(np.where(sizes > 0, task_weights, 0.0))
        arrays = {"sizes": sizes, "mean": mean, "scale": scale, "reward_scale": self.rewards.factors()}
        arrays["retained"] = self.retained
        for name, array in (arrays | {"cumulative_shares": shares / (shares[-1] or 1.0)}).items():
            self.tensors[name].copy_(torch.from_numpy(array))
        while self._new:
            task, index = self._new.popitem()
            rows = np.concatenate(index)
            self.announce(task, rows[rows < sizes[task]], self.rings[task].solved[: sizes[task]])

    def announce(self, task: int, index: np.ndarray, solved: np.ndarray) -> None:
        with writing_to(self._sampler, self.tensors, "sampler"):
            self._sampler.add(
                task, *(torch.from_numpy(one).to(self.tensors["sizes"].device) for one in (index, solved))
            )

    def report(self, task: torch.Tensor, index: torch.Tensor, losses: torch.Tensor) -> None:
        with writing_to(self._sampler, self.tensors, "sampler"):
            self._sampler.update(task, index, losses)

    def state(self) -> dict[str, np.ndarray]:
        """Call after `refresh`."""
        state = {name: self.tensors[name].cpu().numpy() for name in state_of(self._sampler, "sampler")}
        for task, ring in enumerate(self.rings):
            state |= {f"replay.{task}.{name}": array for name, array in ring.state().items()}
        return state | self.statistics.state() | self.rewards.state() | {"retained": self.retained}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Of as many tasks, or of the first so many."""
        tasks = len(arrays["best_reward"])
        for name, array in (self.statistics.state() | self.rewards.state()).items():
            array[:tasks] = arrays[name]
        for task, ring in enumerate(self.rings[:tasks]):
            saved_ring = {name: arrays[f"replay.{task}.{name}"] for name in ring.state()}
            ring.restore(saved_ring | {"steps": self._with_labels(saved_ring["steps"])})
        self.retained[:tasks] = self._labelled & arrays.get("retained", False)
        names = state_of(self._sampler, "sampler").keys()
        saved = names <= arrays.keys()  # or another sampler has taken over
        for name in names if saved else ():
            self.tensors[name].copy_(
                torch.from_numpy(grown(arrays[name], self.tensors[name].cpu().numpy(), None, tasks))
            )
        self._new = {task: [np.arange(0 if saved else ring.size)] for task, ring in enumerate(self.rings)}

    def _with_labels(self, steps: np.ndarray) -> np.ndarray:
        """Or without, as this replay has them."""
        if steps.shape[1] == self.tensors["steps"].shape[2]:
            return steps
        actions = steps[:, : self._spec.action_size]
        return np.column_stack([actions, *[actions] * self._labelled, steps[:, -2:]])

    def _write(self, chunk: Trajectories, rows: Rows) -> None:
        owners = np.repeat(chunk.tasks, chunk.lengths)
        if self.teacher:
            rows = rows.labelled(self.teacher.labels(chunk))
        rows = rows._replace(steps=self._with_labels(rows.steps))
        for task in dict.fromkeys(chunk.tasks):
            index = self.rings[task].write(rows.only(owners == task), chunk.numbers, chunk.pixels)
            self._new.setdefault(task, []).append(index)


MIN_BEST_REWARD = 0.1  # under `sac.normalize_rewards`
LARGEST_RETURN = 10.0  # under `sac.normalize_returns`


class RewardScales:
    def __init__(self, tasks: int, settings: SacSettings) -> None:
        self._settings, self._largest_return = settings, np.zeros(tasks)
        self._best_reward = np.full(tasks, MIN_BEST_REWARD)

    def see(self, task: int, rewards: np.ndarray, lengths: np.ndarray, earlier_returns: np.ndarray) -> None:
        """Pieces of episodes, end to end."""
        discount, rewards, starts = self._settings.discount, rewards.astype(float), np.cumsum(lengths) - lengths
        self._best_reward[task] = max(self._best_reward[task], (np.add.reduceat(rewards, starts) / lengths).max())
        if not self._settings.normalize_rewards:
            sums = np.array([0.0, *itertools.accumulate(rewards.tolist(), lambda total, paid: discount * total + paid)])
            ages = np.arange(1, len(rewards) + 1) - starts.repeat(lengths)
            # A piece starts from its own episode's sum, and not from that of the piece before it.
            returns = sums[1:] + discount**ages * (earlier_returns - sums[starts]).repeat(lengths)
            self._largest_return[task] = max(self._largest_return[task], np.abs(returns).max())

    def forget(self, task: int) -> None:
        self._best_reward[task], self._largest_return[task] = MIN_BEST_REWARD, 0.0

    def factors(self) -> np.ndarray:
        """What each task's rewards are multiplied by."""
        settings, units = self._settings, np.ones(len(self._best_reward))
        if settings.normalize_rewards:
            units = self._best_reward
        elif settings.normalize_returns:
            units = np.where(self._largest_return > 1e-30, self._largest_return / LARGEST_RETURN, 1.0)
        return settings.reward_scale / units

    def state(self) -> dict[str, np.ndarray]:
        return {"best_reward": self._best_reward, "largest_return": self._largest_return}
