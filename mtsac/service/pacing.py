"""The arithmetic that decides how much to collect, from which tasks, and how many updates to make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mtsac.records.experience import StepCount, TaskProgress
from mtsac.records.scores import Outcome, Range, within
from mtsac.settings.schema import ENDLESS, Config, TrainSettings

# A task is stuck once it has had this many training episodes, while its recent success rate is below this rate.
STUCK_EPISODES = 100
STUCK_SUCCESS = 0.3
# A task without a success flag is on a plateau if its steps have doubled since its mean return last made a new high.
# A new high must add this share to all that the task has gained since its first episodes.
_NEW_HIGH = 0.05
_FIRST_EPISODES = 10
# In a batch, tasks whose phase is over get this many rows for each row of the current tasks.
_EARLIER_TASKS_SHARE = 0.5


@dataclass
class Pacing:
    """Holds the ratio of updates to steps, by counting the updates that the learner owes.

        debt = updates_per_step x (steps past the warm-up) - updates

    The learner works while there is debt. Collectors get work while the debt is at most `max_debt`.
    Experience that has been collected already is accepted whatever the debt.
    """

    settings: TrainSettings
    steps: int = 0
    debt: float = 0.0
    spare: float = 0.0  # extra updates that an idle learner may make, and that no collector waits for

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

    def add_steps(self, steps: int, counted: bool = True, update_share: float = 1.0) -> None:
        """Add the updates that these steps earn to the debt.

        Steps that are not `counted`, such as a demonstration's, earn updates but use none of the step budget.
        """
        earning_steps = steps
        if counted:
            self.steps += steps
            earning_steps = min(steps, max(self.steps - self.settings.warmup_steps, 0))
        self.debt += update_share * self.settings.updates_per_step * earning_steps
        self.spare = min(self.spare, self.settings.max_debt) + self.settings.spare_updates_per_step * earning_steps


class TaskPhases:
    """Says which tasks are collected at each step of the run.

    A task's phase is the range of steps in which it is collected. `boundaries` lists the steps at which a phase begins
    or ends. It is empty in an ordinary run, where every task is collected from start to end.
    """

    def __init__(self, config: Config) -> None:
        self._phases = [task.phase for task in config.tasks]
        self._simulated = config.simulated
        self._total_steps = config.train.total_steps
        self.boundaries = sorted(
            {step for phase in self._phases for step in (phase.start, phase.stop) if 0 < step < self._total_steps}
        )

    def collected(self, steps: int) -> list[int]:
        """List the simulated tasks that are collected at this step."""
        return [task for task in self._simulated if steps in self._phases[task]]

    def are_over(self, steps: int) -> list[bool]:
        """Return, for each task, whether its phase has ended by this step."""
        return [bool(phase) and phase.stop <= steps for phase in self._phases]

    def batch_shares(self, steps: int, weights: Sequence[float]) -> list[float]:
        """Return each task's relative share of a batch.

        A task has no share before its phase, and its weight during its phase. The tasks whose phases are over split
        `_EARLIER_TASKS_SHARE` equally.
        """
        current = [weight * (steps in phase) for weight, phase in zip(weights, self._phases, strict=True)]
        over = self.are_over(steps)
        earlier_share = _EARLIER_TASKS_SHARE * (sum(current) or 1) / max(sum(over), 1)
        return [earlier_share if is_over else weight for weight, is_over in zip(current, over, strict=True)]

    def steps_left_in_phase(self, steps: int) -> int:
        """Return the number of steps until the next boundary, or until the end of the run."""
        return max(next((boundary for boundary in self.boundaries if boundary > steps), self._total_steps) - steps, 0)

    def progress(self, steps: int) -> float | None:
        """Return the share of the current phase that has passed. Where phases overlap, return the smallest share.

        Return None if the run has no phases, or if its last phase has no end.
        """
        if not self.boundaries or self._total_steps >= ENDLESS:
            return None
        current = [phase for phase in self._phases if min(steps, self._total_steps - 1) in phase]
        return min(
            ((steps - phase.start) / (min(phase.stop, self._total_steps) - phase.start) for phase in current),
            default=None,
        )


@dataclass
class TaskTally:
    """One task's counts and running means, over its training episodes."""

    steps: int = 0
    episodes: int = 0
    success: float | None = None  # a running mean, or None if the task has reported no success flag
    mean_return: float = 0.0  # a running mean
    length: float = 1.0  # a running mean of the steps in one slice, which is a collector's stretch of an episode
    served: float = 0.0  # the steps handed out so far, each divided by the task's weight at the time
    void: int = 0  # episodes that met a non-finite number or an unstable simulation
    cut: int = 0
    episode_steps: float = 0.0  # a running mean
    stuck_since: float | None = None  # on the run's clock
    first_return: float = 0.0  # the mean over the first episodes
    high_return: float = 0.0  # `mean_return` at its latest new high
    high_steps: int = 0  # `steps` at that time

    @property
    def is_on_a_plateau(self) -> bool:
        return self.success is None and self.episodes > _FIRST_EPISODES and self.steps > 2 * self.high_steps

    def note_high(self) -> None:
        """Remember the mean return if it is a new high."""
        is_starting = self.episodes <= _FIRST_EPISODES
        if is_starting:
            self.first_return = self.mean_return
        if is_starting or self.mean_return - self.high_return > _NEW_HIGH * (self.high_return - self.first_return):
            self.high_return, self.high_steps = self.mean_return, self.steps


class Balance:
    """Hands out episodes so that the tasks' shares of steps follow their weights, whoever collects them."""

    RATE = 0.05  # the weight of the newest value in a running mean

    def __init__(self, tasks: int, by_success: bool, ranges: Mapping[int, Range] = {}) -> None:
        self.tallies = [TaskTally() for _ in range(tasks)]
        self._by_success = by_success
        self._ranges = ranges

    def weights(self) -> list[float]:
        """Return each task's weight. When balancing by success, an unsolved task weighs five times a solved task."""
        return [1.25 - self._skill(task) if self._by_success else 1.0 for task in range(len(self.tallies))]

    def draw(self, episodes: int, among: Sequence[int] = ()) -> tuple[int, ...]:
        """Choose a task for each of the next episodes: each time, the task that is furthest behind its share.

        Only the tasks in `among` are chosen, if it is given. The other tasks do not catch up on these steps later.
        """
        weights = self.weights()
        among = among or range(len(self.tallies))
        drawn = []
        for _ in range(episodes):
            task = min(among, key=lambda task: self.tallies[task].served)
            self.tallies[task].served += self.tallies[task].length / weights[task]
            drawn.append(task)
        least_served = min(self.tallies[task].served for task in among)
        for task in set(range(len(self.tallies))).difference(among):
            self.tallies[task].served = least_served
        return tuple(drawn)

    def restore(self, tallies: list[TaskTally]) -> None:
        """Load saved tallies. A task that has been added since does not catch up on the steps that it missed."""
        least_served = min(tally.served for tally in tallies)
        self.tallies = tallies + [TaskTally(served=least_served) for _ in self.tallies[len(tallies) :]]

    def progress(self, plateaus_count: bool = False) -> tuple[TaskProgress, ...]:
        """Return how each task is doing, which collectors use to explore it. A plateau may count as being stuck."""
        return tuple(
            TaskProgress(
                tally.success or 0.0,
                tally.episode_steps or tally.length,
                tally.stuck_since is not None or (plateaus_count and tally.is_on_a_plateau),
            )
            for tally in self.tallies
        )

    def record(self, step_counts: Sequence[StepCount], outcomes: Sequence[Outcome], seconds: float = 0.0) -> None:
        """Add a chunk's steps and finished episodes to the tallies. `seconds` is the time on the run's clock."""
        for count in step_counts:
            tally = self.tallies[count.task]
            rate = self.RATE if tally.steps else 1.0
            tally.length += rate * (max(count.steps, 1) - tally.length)
            tally.steps += count.steps
        for outcome in outcomes:
            tally = self.tallies[outcome.task]
            tally.episodes += 1
            tally.void += outcome.void
            tally.cut += outcome.cut
            rate = max(self.RATE, 1 / tally.episodes)
            tally.mean_return += rate * (outcome.total_reward - tally.mean_return)
            tally.note_high()
            tally.episode_steps += rate * (outcome.steps - tally.episode_steps)
            if outcome.success is not None or tally.success is not None:  # some tasks flag only their successes
                tally.success = (1 - self.RATE) * (tally.success or 0.0) + self.RATE * bool(outcome.success)
                if tally.success >= STUCK_SUCCESS:
                    tally.stuck_since = None
                elif tally.episodes >= STUCK_EPISODES and tally.stuck_since is None:
                    tally.stuck_since = seconds

    def _skill(self, task: int) -> float:
        """Return how well a task is solved, from 0 to 1: its success rate, or else its return within its range."""
        tally = self.tallies[task]
        if tally.success is None and tally.episodes and task in self._ranges:
            return min(max(within(tally.mean_return, self._ranges[task]), 0.0), 1.0)
        return tally.success or 0.0
