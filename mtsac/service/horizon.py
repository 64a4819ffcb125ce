"""Finds the tasks whose horizon, 1 / (1 - discount), is too short for them.

A short horizon is quick to learn with. But it may pay for a move that earns much now and little afterwards, such as
a swimmer's one great stroke. The sign is a policy that has learned to earn within the first horizon of its episodes,
has stopped getting better at that, and earns far less in the rest of them.

A task whose episodes can terminate keeps its horizon, since learning not to crash also raises only the early rewards.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from mtsac.records.experience import Trajectories
from mtsac.settings.schema import Config

log = logging.getLogger(__name__)

_WINDOW = 0.08  # rewards are averaged over this share of the budget
_LEAST_HORIZONS = 4  # a window has at least so many horizons of early decisions, and as many of late ones
_STANDARD_ERRORS = 2  # a gain counts if it is so many times the noise in the mean over one horizon
_STILL_IMPROVING = 1.15  # the early gain is so many times that of the window before
_FAR_LESS = 0.6  # the late gain is below this share of the early gain
_REMEMBERED_EPISODES = 2**16


class HorizonRecord(Struct):
    """What is remembered about a task across resumes. *Early* decisions are those of an episode's first horizon."""

    first_rewards: tuple[float, float] | None = None  # the mean early and late reward, before the policy had learned
    first_deviation: float = 0.0  # of the rewards at that time
    early_gain: float = 0.0  # how far the latest window's mean early reward was above the first
    has_terminated: bool = False  # some episode has ended before its time limit
    is_long: bool = False


class _Window:
    """The sums over a stretch of one task's rewards. Each array has the early decisions' sum, and the late ones'."""

    def __init__(self, end: float = 0.0) -> None:
        self.end = end  # a share of the budget
        self.counts, self.sums, self.squares = np.zeros((3, 2))

    def add(self, early: np.ndarray, late: np.ndarray) -> None:
        self.counts += len(early), len(late)
        self.sums += early.sum(), late.sum()
        self.squares += early @ early, late @ late

    def deviation(self) -> float:
        count = self.counts.sum()
        return math.sqrt(max(self.squares.sum() / count - (self.sums.sum() / count) ** 2, 0))


class Horizons:
    """Watches each task's rewards, and lengthens the task's horizon by `sac.horizon_growth` if it is too short."""

    def __init__(self, config: Config) -> None:
        tasks = len(config.tasks)
        self.records = [HorizonRecord() for _ in range(tasks)]
        self._config = config
        self._horizon = round(1 / (1 - config.sac.discount))
        self._windows = [_Window() for _ in range(tasks)]
        self._ages: OrderedDict[int, int] = OrderedDict()  # by an episode's key: how many decisions it has had

    @property
    def growth(self) -> list[float]:
        """Return the factor on each task's horizon."""
        return [self._config.sac.horizon_growth if record.is_long else 1.0 for record in self.records]

    def add(self, chunk: Trajectories, progress: float, has_success_flag: Sequence[bool]) -> None:
        """Take a chunk of training steps. A task with a success flag keeps its horizon, which makes it hurry."""
        if self._config.sac.horizon_growth == 1:
            return
        rewards_by_trajectory = np.split(chunk.rewards.astype(float), np.cumsum(chunk.lengths)[:-1])
        trajectories = zip(chunk.tasks, chunk.episodes, chunk.terminated, rewards_by_trajectory, strict=True)
        for task, episode, terminated, rewards in trajectories:
            self.records[task].has_terminated |= terminated
            age = self._ages.pop(episode, 0)
            self._ages[episode] = age + len(rewards)
            early = max(self._horizon - age, 0)
            self._windows[task].add(rewards[:early], rewards[early:])
        while len(self._ages) > _REMEMBERED_EPISODES:
            self._ages.popitem(last=False)
        for task, window in enumerate(self._windows):
            if progress >= window.end and window.counts.min() >= _LEAST_HORIZONS * self._horizon:
                self._windows[task] = _Window(end=progress + _WINDOW)
                record = self.records[task]
                if not (has_success_flag[task] or record.has_terminated or record.is_long):
                    self._judge(task, window)

    def _judge(self, task: int, window: _Window) -> None:
        """Compare a window's mean early and late reward with the first window's."""
        record = self.records[task]
        early, late = (window.sums / window.counts).tolist()
        if record.first_rewards is None:
            record.first_rewards, record.first_deviation = (early, late), window.deviation()
        early_gain, late_gain = early - record.first_rewards[0], late - record.first_rewards[1]
        has_learned = early_gain > _STANDARD_ERRORS * record.first_deviation / math.sqrt(self._horizon)
        has_levelled_off = early_gain < _STILL_IMPROVING * record.early_gain
        record.early_gain = early_gain
        if has_learned and has_levelled_off and late < early and late_gain < _FAR_LESS * early_gain:
            record.is_long = True
            discount = self._config.sac.discount ** (1 / self._config.sac.horizon_growth)
            log.info(
                f"task '{self._config.task_names[task]}' earns {early:.3g} a decision early in its episodes and only "
                f"{late:.3g} later, so its discount rises to {discount:.4g} ('sac.horizon_growth')"
            )
