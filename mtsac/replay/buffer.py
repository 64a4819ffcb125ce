"""The replay buffer: a ring of rows for each task, with the statistics and the sampler that batches are drawn by."""

import itertools
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch

from mtsac.acting.inheritance import grown
from mtsac.acting.policy import Policy
from mtsac.engine.plug_in import copied, state_of, updating_state
from mtsac.records.experience import Trajectories
from mtsac.records.spec import PolicySpec
from mtsac.replay.batches import inputs_at
from mtsac.replay.links import Observations, inputs_of
from mtsac.replay.ring import Ring, empty_columns
from mtsac.replay.rows import Rows, checked_rows
from mtsac.replay.samplers import Sampler
from mtsac.replay.stacks import stacks_of
from mtsac.replay.teacher import Teacher
from mtsac.settings.schema import SacSettings
from mtsac.spaces.statistics import FeatureStatistics, moments_of

MIN_BEST_REWARD = 0.1  # with `sac.normalize_rewards`, rewards are never divided by less
LARGEST_RETURN = 10.0  # with `sac.normalize_returns`, what a task's largest return is scaled to
_LABELS_AT_ONCE = 1024
_STEPS = {"steps", "last_steps"}  # the saved arrays that begin with an action


class Replay:
    """The rows of all tasks, and all else that an update needs to draw batches from them.

    An update reads only `tensors`, which are on the default device. New rows are in those tensors at once. The sizes,
    the statistics and the sampler's state are brought up to date by `refresh`.

    A `labelled` replay stores a second action in each row, for the actor to imitate. That label is the teacher's
    action, or the one that `retain` wrote, or else the row's own action. `any_units` is for `FeatureStatistics`.
    """

    def __init__(
        self, spec: PolicySpec, settings: SacSettings, sampler: Sampler, labelled: bool = False, any_units: bool = True
    ) -> None:
        self._spec = spec
        self._settings = settings
        self._sampler = sampler
        self._labelled = labelled
        tasks = len(spec.task_names)
        self.teacher: Teacher | None = None
        self.retained = np.zeros(tasks, bool)  # for each task: whether `retain` has labelled its rows
        self.horizon_growth = np.ones(tasks)  # for each task: the factor on the horizon that its rows were made with
        self.rewards = RewardScales(tasks, settings)
        self.statistics = FeatureStatistics(tasks, spec.inputs.deviation_floor(), any_units, spec.inputs.weights())
        columns = empty_columns(spec, settings, labelled)
        self.column_names = frozenset(columns)  # of the tensors that hold rows, which are too large to copy
        self.rings = [
            Ring({name: column[task] for name, column in columns.items()}, stacks_of(spec), spec.acting.history)
            for task in range(tasks)
        ]
        self.tensors = columns | copied(state_of(sampler, "sampler"))
        self.tensors |= {
            "sizes": torch.zeros(tasks, dtype=torch.long),
            "mean": torch.zeros(tasks, spec.inputs.number_size),
            "scale": torch.ones(tasks, spec.inputs.number_size),
            "cumulative_shares": torch.ones(tasks),
            "reward_scale": torch.ones(tasks),
            "discount_power": torch.ones(tasks),
            "retained": torch.ones(tasks),
        }
        self._unannounced: dict[int, list[np.ndarray]] = {}  # by task: changed places that the sampler has not heard of

    @property
    def sizes(self) -> np.ndarray:
        return np.array([ring.size for ring in self.rings])

    def add(
        self, chunk: Trajectories, relabelled: Trajectories | None = None, *, count_in_statistics: bool = True
    ) -> None:
        """Store a chunk, and the trajectories that hindsight made from it. If either is malformed, store nothing.

        Pass `count_in_statistics=False` for steps that the feature statistics and the reward scales already include.
        """
        rows = checked_rows(chunk, self._spec, self._settings)
        if relabelled:
            self._write(relabelled, checked_rows(relabelled, self._spec, self._settings, relabelled=True))
        self._write(chunk, rows)
        if count_in_statistics:
            self._count_in_statistics(chunk)

    def forget(self, task: int, only_relabelled: bool = False) -> None:
        """Drop a task's rows and reward statistics. Its demonstrations stay, with their rewards marked as unknown.

        With `only_relabelled`, drop just the rows that hindsight made, and keep all rewards.
        """
        ring = self.rings[task]
        ring.forget(only_relabelled)
        if not only_relabelled:
            ring.forget_kept_rewards()
            self.rewards.forget(task)
        self._unannounced[task] = [np.arange(ring.size)]

    def retain(self, task: int, policy: Policy) -> None:
        """Label each of the task's rows with the action that this policy takes there. Expert steps keep their label."""
        ring = self.rings[task]
        steps = ring.columns["steps"]
        label_columns = slice(self._spec.action_size, 2 * self._spec.action_size)
        places = (~ring.columns["demonstration"][: ring.size]).nonzero()[:, 0]
        for first in range(0, len(places), _LABELS_AT_ONCE):
            some = places[first : first + _LABELS_AT_ONCE]
            inputs = inputs_at(self.tensors, torch.full_like(some, task), some, self._spec, standardise=False)
            actions = policy.head.greedy(policy.outputs(inputs.cpu().numpy(), task))
            steps[some, label_columns] = torch.tensor(actions).to(steps)
        self.retained[task] = True

    def refresh(self, task_weights: Sequence[float]) -> None:
        """Bring `tensors` up to date. The weights say how a batch's rows are shared among the tasks that have rows."""
        sizes = self.sizes
        mean, scale = self.statistics.mean_and_scale()
        cumulative_weights = np.cumsum(np.where(sizes > 0, task_weights, 0.0))
        arrays = {
            "sizes": sizes,
            "mean": mean,
            "scale": scale,
            "cumulative_shares": cumulative_weights / (cumulative_weights[-1] or 1.0),
            "reward_scale": self.rewards.factors() / self.horizon_growth,  # so that values keep their size
            "discount_power": 1 / self.horizon_growth,
            "retained": self.retained,
        }
        for name, array in arrays.items():
            self.tensors[name].copy_(torch.from_numpy(array))
        while self._unannounced:
            task, changes = self._unannounced.popitem()
            places = np.concatenate(changes)
            if len(places := places[places < sizes[task]]):
                self.announce(task, places, self.rings[task].solved[: sizes[task]])

    def announce(self, task: int, index: np.ndarray, solved: np.ndarray) -> None:
        """Tell the sampler which of a task's rows are new, and which of all its rows are from successes."""
        device = self.tensors["sizes"].device
        with updating_state(self._sampler, self.tensors, "sampler"):
            self._sampler.add(task, torch.from_numpy(index).to(device), torch.from_numpy(solved).to(device))

    def report(self, task: torch.Tensor, index: torch.Tensor, losses: torch.Tensor) -> None:
        """Tell the sampler the critics' loss on each row of the latest round."""
        with updating_state(self._sampler, self.tensors, "sampler"):
            self._sampler.update(task, index, losses)

    def fill_with_dummy_rows(self, count: int, generator: torch.Generator) -> None:
        """Write random values into the first rows of every column, for a trial update. The rings stay empty."""
        # These columns hold whole numbers below a limit. The others hold floats from 0 to 1.
        limits = {"pixels": 255, "ahead": count, "behind": count, "demonstration": 2}
        for stack in stacks_of(self._spec):
            limits |= {stack.name: 255, stack.index_name: count}
        for name, tensor in self.tensors.items():
            if name in self.column_names:
                rows = tensor[:, :count]
                values = torch.rand(rows.shape, generator=generator)
                rows.copy_((limits[name] * values).floor() if name in limits else values)

    def state(self, without_rows_of: Collection[int] = ()) -> dict[str, np.ndarray]:
        """Return the arrays to save. Call `refresh` first.

        The rows of the tasks in `without_rows_of` are left out. Their statistics and reward scales are still saved.
        """
        state = {name: self.tensors[name].cpu().numpy() for name in state_of(self._sampler, "sampler")}
        for task, ring in enumerate(self.rings):
            if task not in without_rows_of:
                state |= {f"replay.{task}.{name}": array for name, array in ring.state().items()}
        return state | self.statistics.state() | self.rewards.state() | {"retained": self.retained}

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Fill an empty replay from a saved state, which may be of only the first tasks.

        A task whose rows were left out of the state starts with no rows, but with its statistics and reward scale.
        """
        saved_tasks = len(arrays["best_reward"])
        for name, array in (self.statistics.state() | self.rewards.state()).items():
            array[:saved_tasks] = arrays[name]
        self.retained[:saved_tasks] = self._labelled & arrays.get("retained", False)
        for task, ring in enumerate(self.rings[:saved_tasks]):
            prefix = f"replay.{task}."
            if saved := {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}:
                ring.restore(saved | {name: self._fit_labels(saved[name]) for name in saved.keys() & _STEPS})
            else:
                self.retained[task] = False  # the labels were in the rows
        knows_the_rows = self._restore_sampler(arrays, saved_tasks)
        self._unannounced = {
            task: [np.arange(0 if knows_the_rows else ring.size)] for task, ring in enumerate(self.rings)
        }

    def _restore_sampler(self, arrays: Mapping[str, np.ndarray], saved_tasks: int) -> bool:
        """Restore the sampler's state. Return False if there is none, because the run had another sampler before."""
        names = state_of(self._sampler, "sampler").keys()
        if not names <= arrays.keys():
            return False
        for name in names:
            for_all_tasks = grown(arrays[name], self.tensors[name].cpu().numpy(), None, saved_tasks)
            self.tensors[name].copy_(torch.from_numpy(for_all_tasks))
        return True

    def _fit_labels(self, steps: np.ndarray) -> np.ndarray:
        """Add or remove the labels, so that `steps` has this replay's columns. An added label is the row's action."""
        if steps.shape[1] == self.tensors["steps"].shape[2]:
            return steps
        actions = steps[:, : self._spec.action_size]
        labels = [actions] if self._labelled else []
        return np.column_stack([actions, *labels, steps[:, -2:]])

    def _write(self, chunk: Trajectories, rows: Rows) -> None:
        observations = Observations.of(chunk)
        if self._spec.teacher:  # the actor has asked it
            rows = rows.labelled(chunk.numbers[:, self._spec.layout.teacher])
        elif self.teacher:
            rows = rows.labelled(self.teacher.labels(chunk, observations))
        rows = rows._replace(steps=self._fit_labels(rows.steps))
        task_of_row = np.repeat(chunk.tasks, chunk.lengths)
        for task in dict.fromkeys(chunk.tasks):
            places = self.rings[task].write(rows.only(task_of_row == task), observations)
            self._unannounced.setdefault(task, []).append(places)

    def _count_in_statistics(self, chunk: Trajectories) -> None:
        numbers = inputs_of(chunk, self._spec, with_images=False)  # images are not standardised, but other bytes are
        tasks = np.array(chunk.tasks)
        lengths = np.array(chunk.lengths)
        earlier_returns = np.array(chunk.earlier_returns)
        for task in dict.fromkeys(chunk.tasks):
            of_task = tasks == task
            self.rewards.add(task, chunk.rewards[of_task.repeat(lengths)], lengths[of_task], earlier_returns[of_task])
            self.statistics.add(task, moments_of(numbers[of_task.repeat(lengths + 1)]))


class RewardScales:
    """The size of each task's rewards so far, from which follows the factor that scales them in a batch."""

    def __init__(self, tasks: int, settings: SacSettings) -> None:
        self._settings = settings
        self._best_reward = np.full(tasks, MIN_BEST_REWARD)  # the highest mean reward of a trajectory
        self._largest_return = np.zeros(tasks)  # the largest magnitude of an episode's running discounted sum

    def add(self, task: int, rewards: np.ndarray, lengths: np.ndarray, earlier_returns: np.ndarray) -> None:
        """Count the rewards of several trajectories, which are given end to end.

        `earlier_returns` holds, for each trajectory, the running discounted sum of its episode before it began.
        """
        rewards = rewards.astype(float)
        starts = np.cumsum(lengths) - lengths
        mean_rewards = np.add.reduceat(rewards, starts) / lengths
        self._best_reward[task] = max(self._best_reward[task], mean_rewards.max())
        if self._settings.normalize_rewards:
            return
        discount = self._settings.discount
        running = itertools.accumulate(rewards.tolist(), lambda total, reward: discount * total + reward, initial=0.0)
        sums = np.array(list(running))
        # Those sums run on from one trajectory into the next. Each has to start from its own episode's sum instead.
        ages = np.arange(1, len(rewards) + 1) - starts.repeat(lengths)
        returns = sums[1:] + discount**ages * (earlier_returns - sums[starts]).repeat(lengths)
        self._largest_return[task] = max(self._largest_return[task], np.abs(returns).max())

    def forget(self, task: int) -> None:
        self._best_reward[task] = MIN_BEST_REWARD
        self._largest_return[task] = 0.0

    def factors(self) -> np.ndarray:
        """Return the factor by which each task's rewards are multiplied."""
        units = np.ones(len(self._best_reward))
        if self._settings.normalize_rewards:
            units = self._best_reward
        elif self._settings.normalize_returns:
            units = np.where(self._largest_return > 1e-30, self._largest_return / LARGEST_RETURN, 1.0)
        return self._settings.reward_scale / units

    def state(self) -> dict[str, np.ndarray]:
        """Return the arrays to save. They are not copies, so writing to them restores a saved state."""
        return {"best_reward": self._best_reward, "largest_return": self._largest_return}
