"""How much to collect, of which tasks, and how much to learn. Pure arithmetic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mtsac.records.experience import StepCount
from mtsac.records.scores import Outcome, Range, within
from mtsac.settings.schema import ENDLESS, Config, TrainSettings
from mtsac.wire.messages import TaskProgress

# A task is stuck while it has had this many training episodes, and its recent ones succeed less often than this.
STUCK_EPISODES, STUCK_SUCCESS = 100, 0.3
_EARLIER_TASKS = 0.5  # their rows in a batch, over those of the tasks that are being collected


@dataclass
class Pacing:
    """debt = updates_per_step x (steps past the warm-up) - updates

    The learner works while there is debt, and collectors while it is at most `max_debt`. Data is always accepted.
    """

    settings: TrainSettings
    steps: int = 0
    debt: float = 0.0
    spare: float = 0.0  # updates that the learner may make, and nobody waits for

    @property
    def warming_up(self) -> bool:
        return self.steps < self.settings.warmup_steps

    @property
    def steps_left(self) -> int:
        return max(self.settings.total_steps - self.steps, 0)

    @property
    def collected_all(self) -> bool:
        return not self.steps_left

    @property
    def wants_data(self) -> bool:
        return self.debt <= self.settings.max_debt and not self.collected_all

    def add_steps(self, steps: int, counted: bool = True, need: float = 1.0) -> None:
        self.steps += steps * counted
        paying = min(steps, max(self.steps - self.settings.warmup_steps, 0)) if counted else steps
        self.debt += need * self.settings.updates_per_step * paying
        self.spare = min(self.spare, self.settings.max_debt) + self.settings.spare_updates_per_step * paying


class TaskPhases:
    """Which tasks are collected at which of the run's steps."""

    def __init__(self, config: Config) -> None:
        self._turns, self._simulated = [task.turn for task in config.tasks], config.simulated
        self._total = config.train.total_steps
        self.changes = sorted(
            {step for turn in self._turns for step in (turn.start, turn.stop) if 0 < step < self._total}
        )

    def collected(self, steps: int) -> list[int]:
        return [task for task in self._simulated if steps in self._turns[task]]

    def are_over(self, steps: int) -> list[bool]:
        return [bool(turn) and turn.stop <= steps for turn in self._turns]

    def shares(self, steps: int, weights: Sequence[float]) -> list[float]:
        """Of a batch. A task has none before its turn, and those that have had theirs share a part alike."""
        current = [weight * (steps in turn) for weight, turn in zip(weights, self._turns, strict=True)]
        over = self.are_over(steps)
        each = _EARLIER_TASKS * (sum(current) or 1) / max(sum(over), 1)
        return [each if is_over else weight for weight, is_over in zip(current, over, strict=True)]

    def room(self, steps: int) -> int:
        """The steps before that changes, or the run ends."""
        return max(next((change for change in self.changes if change > steps), self._total) - steps, 0)

    def progress(self, steps: int) -> float | None:
        """Through the turn that has the most ahead of it. None where tasks take no turns, or the last has no end."""
        if not self.changes or self._total >= ENDLESS:
            return None
        turns = [turn for turn in self._turns if min(steps, self._total - 1) in turn]
        return min(((steps - turn.start) / (min(turn.stop, self._total) - turn.start) for turn in turns), default=None)


@dataclass
class TaskTally:
    """`success`, `mean_return`, `episode_steps` and `length`, the steps that one turn takes, are running means."""

    steps: int = 0
    episodes: int = 0
    success: float | None = None
    mean_return: float = 0.0
    length: float = 1.0
    served: float = 0.0  # steps handed out, over the weight at the time
    void: int = 0
    cut: int = 0
    episode_steps: float = 0.0
    stuck_since: float | None = None  # on the run's clock


class Balance:
    """Hands out episodes so that the tasks' shares of steps follow their weights, whoever collects them."""

    RATE = 0.05

    def __init__(self, tasks: int, by_success: bool, ranges: Mapping[int, Range] = {}) -> None:
        self.tallies = [TaskTally() for _ in range(tasks)]
        self._by_success, self._ranges = by_success, ranges

    def weights(self) -> list[float]:
        return [1.25 - self._skill(task) if self._by_success else 1.0 for task in range(len(self.tallies))]

    def draw(self, episodes: int, among: Sequence[int] = ()) -> tuple[int, ...]:
        """A task that is not `among` them is owed nothing for that later."""
        weights, drawn, among = self.weights(), [], among or range(len(self.tallies))
        for _ in range(episodes):
            tally = self.tallies[task := min(among, key=lambda task: self.tallies[task].served)]
            tally.served += tally.length / weights[task]
            drawn.append(task)
        level = min(self.tallies[task].served for task in among)
        for task in set(range(len(self.tallies))).difference(among):
            self.tallies[task].served = level
        return tuple(drawn)

    def restore(self, tallies: list[TaskTally]) -> None:
        """Tasks that have been added since start level with the others."""
        level = min(tally.served for tally in tallies)
        self.tallies = tallies + [TaskTally(served=level) for _ in self.tallies[len(tallies) :]]

    def progress(self) -> tuple[TaskProgress, ...]:
        return tuple(
            TaskProgress(tally.success or 0.0, tally.episode_steps or tally.length, tally.stuck_since is not None)
            for tally in self.tallies
        )

    def record(self, step_counts: Sequence[StepCount], outcomes: Sequence[Outcome], seconds: float = 0.0) -> None:
        for span in step_counts:
            tally = self.tallies[span.task]
            rate = self.RATE if tally.steps else 1.0
            tally.length += rate * (max(span.steps, 1) - tally.length)
            tally.steps += span.steps
        for outcome in outcomes:
            tally = self.tallies[outcome.task]
            tally.episodes += 1
            tally.void += outcome.void
            tally.cut += outcome.cut
            rate = max(self.RATE, 1 / tally.episodes)
            tally.mean_return += rate * (outcome.total_reward - tally.mean_return)
            tally.episode_steps += rate * (outcome.steps - tally.episode_steps)
            if outcome.success is not None or tally.success is not None:  # some tasks flag only their successes
                tally.success = (1 - self.RATE) * (tally.success or 0.0) + self.RATE * bool(outcome.success)
                if tally.success >= STUCK_SUCCESS:
                    tally.stuck_since = None
                elif tally.episodes >= STUCK_EPISODES and tally.stuck_since is None:
                    tally.stuck_since = seconds

    def _skill(self, task: int) -> float:
        tally = self.tallies[task]
        if tally.success is None and tally.episodes and task in self._ranges:
            return min(max(within(tally.mean_return, self._ranges[task]), 0.0), 1.0)
        return tally.success or 0.0
