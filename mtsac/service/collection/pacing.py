"""How much to collect, of which tasks, and how much to learn. Pure arithmetic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mtsac.core.experience import Span
from mtsac.core.scores import Outcome, Range, within
from mtsac.core.settings import TrainSettings


@dataclass
class Pacing:
    """debt = updates_per_step x (steps past the warm-up) - updates

    The learner works while there is debt, and collectors while it is at most `max_debt`. Data is always accepted.
    """

    settings: TrainSettings
    steps: int = 0
    debt: float = 0.0

    @property
    def warming_up(self) -> bool:
        return self.steps < self.settings.warmup_steps

    @property
    def collected_all(self) -> bool:
        return self.steps >= self.settings.total_steps

    @property
    def wants_data(self) -> bool:
        return self.debt <= self.settings.max_debt and not self.collected_all

    def add_steps(self, steps: int) -> None:
        self.steps += steps
        self.debt += self.settings.updates_per_step * min(steps, max(self.steps - self.settings.warmup_steps, 0))


@dataclass
class TaskTally:
    """`success`, `mean_return` and `length`, the steps that one turn takes, are running means."""

    steps: int = 0
    episodes: int = 0
    success: float | None = None
    mean_return: float = 0.0
    length: float = 1.0
    served: float = 0.0  # steps handed out, over the weight at the time
    void: int = 0
    cut: int = 0


class Balance:
    """Hands out episodes so that the tasks' shares of steps follow their weights, whoever collects them."""

    RATE = 0.05

    def __init__(self, tasks: int, by_success: bool, ranges: Mapping[int, Range] = {}) -> None:
        self.tallies = [TaskTally() for _ in range(tasks)]
        self._by_success, self._ranges = by_success, ranges

    def weights(self) -> list[float]:
        return [1.25 - self._skill(task) if self._by_success else 1.0 for task in range(len(self.tallies))]

    def draw(self, episodes: int) -> tuple[int, ...]:
        weights, served, drawn = self.weights(), [tally.served for tally in self.tallies], []
        for _ in range(episodes):
            tally = self.tallies[task := served.index(min(served))]
            tally.served = served[task] = tally.served + tally.length / weights[task]
            drawn.append(task)
        return tuple(drawn)

    def record(self, spans: Sequence[Span], outcomes: Sequence[Outcome]) -> None:
        for span in spans:
            tally = self.tallies[span.task]
            rate = self.RATE if tally.steps else 1.0
            tally.length += rate * (max(span.steps, 1) - tally.length)
            tally.steps += span.steps
        for outcome in outcomes:
            tally = self.tallies[outcome.task]
            tally.episodes += 1
            tally.void += outcome.void
            tally.cut += outcome.cut
            tally.mean_return += max(self.RATE, 1 / tally.episodes) * (outcome.total_reward - tally.mean_return)
            if outcome.success is not None:
                tally.success = (1 - self.RATE) * (tally.success or 0.0) + self.RATE * outcome.success

    def _skill(self, task: int) -> float:
        tally = self.tallies[task]
        if tally.success is None and tally.episodes and task in self._ranges:
            return min(max(within(tally.mean_return, self._ranges[task]), 0.0), 1.0)
        return tally.success or 0.0
