"""Evaluation plans, episode outcomes, and the scores made from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import UNSET, Meta, Struct, UnsetType, field

from mtsac.settings.schema import Count, EpisodeSteps, Seed

Range = tuple[float, float]

TIEBREAK = "tiebreak"  # the name of the score that chooses between versions that tie at the top


# Between seeds that are derived from one another; large, so that nearby seeds share no goals.
SEED_STRIDE = 1_000_003
_RECORDING_STRIDES = 557  # scores take the seeds that are 0 to 2 strides, or that and some thousands, from the run's


class Start(NamedTuple):
    """Where an episode begins: at the goal with this index, of those that `seed` draws."""

    seed: int
    goal: int
    bits: int = 31  # of the seed of a task's `reset`, which may have to fit an int32

    @property
    def reset_seed(self) -> int:
        return (self.seed * SEED_STRIDE + self.goal) % (1 << self.bits)


class Plan(Struct, frozen=True):
    """Episode i of each task starts at goal i of those that `seed` draws. Actions are deterministic."""

    episodes: Annotated[int, Meta(ge=1)]
    seed: Seed
    max_steps: EpisodeSteps
    stop_at_success: bool
    fixed_goal: bool = False  # where the suite has fixed goals, every episode starts at goal 0
    seed_bits: Literal[31, 32] = 31

    def start(self, episode: int, has_fixed_goals: bool = False) -> Start:
        return Start(self.seed, 0 if self.fixed_goal and has_fixed_goals else episode, self.seed_bits)

    def unscored_start(self, episode: int) -> Start:
        """Return a start for an episode that may become a demonstration. It is far from those of any score."""
        return Start((self.seed + _RECORDING_STRIDES * SEED_STRIDE) % 2**32, episode, self.seed_bits)


class Outcome(Struct, frozen=True, array_like=True):
    """Of one episode. A void one met an exception, a non-finite number or an unstable simulation, and fails."""

    task: Count
    steps: Annotated[int, Meta(ge=0, le=10**7)]
    total_reward: float
    success: bool | None
    void: bool = False
    cut: bool = False  # by our limit on its steps
    start: int | None = None  # a checksum of its first observation


class TaskScore(Struct, frozen=True):
    success: float | None
    mean_return: float = field(name="return")
    episodes: Annotated[int, Meta(ge=1)]
    void: int = 0
    cut: int | UnsetType = UNSET  # both only where there are any
    repeated: int | UnsetType = UNSET  # episodes with the start, length and return of an earlier one
    normalised: float | UnsetType = UNSET  # the return, where the task has a range
    unflagged: int | UnsetType = UNSET  # whole episodes without a success flag, where others had one
    head: str | UnsetType = UNSET  # of a task that was not trained: whose acted in it

    @property
    def value(self) -> float:
        """From 0 to 1. A flag that shows only on success cannot measure a task that has a range as well."""
        by_range = self.normalised is not UNSET and (self.success is None or self.unflagged)
        return (self.normalised if by_range else self.success) or 0.0

    def same_as(self, other: "TaskScore", rounding: float = 0.0) -> bool:
        counts = all(getattr(self, key) == getattr(other, key) for key in ("success", "episodes", "void"))
        return counts and math.isclose(self.mean_return, other.mean_return, rel_tol=rounding, abs_tol=rounding / 1000)


class Evaluation(Struct, frozen=True):
    """One version's score. `env_steps` and `seconds` are as of when that version was published."""

    version: int
    digest: str
    env_steps: int
    seconds: float
    success: float | None
    mean_return: float = field(name="return")
    tasks: dict[str, TaskScore]
    normalised: float | UnsetType = UNSET  # the mean of the tasks' values, where success alone does not count them all
    protocol: str | UnsetType = UNSET  # how the policy acts, where its suite has a word for that
    held_out: dict[str, TaskScore] | UnsetType = UNSET  # the tasks that are not collected, which no mean counts
    stage: int | UnsetType = UNSET  # how often the tasks have been found to change during the run, if ever

    @property
    def all_tasks(self) -> dict[str, TaskScore]:
        return self.tasks | (self.held_out or {})

    @property
    def value(self) -> float:
        """The fairest figure that it has."""
        if self.normalised is not UNSET:
            return self.normalised
        return self.mean_return if self.success is None else self.success

    @property
    def void(self) -> int:
        return sum(task.void for task in self.tasks.values())

    @property
    def unmeasured(self) -> int:
        """How many tasks have no whole episode, and so no return to go by."""
        return sum(task.void == task.episodes for task in self.tasks.values())

    def rank(self, plan: Plan) -> tuple[float, ...]:
        """Higher is better. docs/reference/evaluation.md has the order."""
        tasks = self.tasks.values()
        if self.normalised is not UNSET:
            lead = self.normalised
        else:
            lead = sum(round((task.success or 0) * task.episodes) for task in tasks) / sum(t.episodes for t in tasks)
        # Returns that were cut short at a success would punish the faster policy.
        cut_short = plan.stop_at_success and bool(self.success)
        returns = math.fsum(task.mean_return for task in tasks if not cut_short or task.success is None)
        return self.stage or 0, lead, -self.unmeasured, returns, -self.void, self.version

    def ties_with(self, other: "Evaluation", plan: Plan) -> bool:
        """In all but its age."""
        return self.rank(plan)[:-1] == other.rank(plan)[:-1]

    def beats(self, other: "Evaluation", plan: Plan) -> bool:
        return self.rank(plan)[:-1] > other.rank(plan)[:-1]

    def headline(self) -> str:
        text = f"return {self.mean_return:.1f}" if self.success is None else f"{self.success:.1%} success"
        silent = [name for name, task in self.tasks.items() if task.success is None]
        if silent and self.success is not None:
            named = ", ".join(f"'{name}'" for name in silent[:3]) + " and more" * (len(silent) > 3)
            text += f" (no success flag from {named})"
        if self.normalised is not UNSET:
            text = f"{self.normalised:.3f} normalised, {text}"
        void, cut = self.void, sum(task.cut or 0 for task in self.tasks.values())
        return text + f" [void episodes: {void}]" * bool(void) + f" [cut by eval.max_steps: {cut}]" * bool(cut)

    def held_out_line(self) -> str:
        """Empty if there are none."""
        return ", ".join(
            (f"return {task.mean_return:.1f}" if task.success is None else f"{task.success:.1%}")
            + f" on {name}"
            + f" as {task.head}" * (task.head != name)
            for name, task in (self.held_out or {}).items()
        )

    def independent_episodes(self, fixed_goal: bool = False) -> int:
        """Episodes that repeat another count once. `fixed_goal` is the plan's: format 1 did not count repeats."""
        counted = self.tasks.values()
        if fixed_goal and not any(task.repeated for task in counted):
            return len(counted)
        return sum(task.episodes - (task.repeated or 0) for task in counted)

    def interval(self, fixed_goal: bool = False) -> tuple[float, float]:
        """Wilson's 95% interval of the success rate."""
        n = self.independent_episodes(fixed_goal)
        rate, z2 = self.success or 0.0, 1.959964**2
        centre, half = rate + z2 / (2 * n), math.sqrt(z2 * rate * (1 - rate) / n + z2**2 / (4 * n**2))
        return max(0.0, (centre - half) / (1 + z2 / n)), min(1.0, (centre + half) / (1 + z2 / n))


def outranked(best: Evaluation, rows: Sequence[Evaluation], plan: Plan) -> Evaluation | None:
    """A row that should have become the best. Earlier formats put void episodes before return, so those excuse it."""
    return next((row for row in rows if row.beats(best, plan) and row.void <= best.void), None)


def summarise(
    version: int,
    digest: str,
    env_steps: int,
    seconds: float,
    outcomes: Mapping[str, Sequence[Outcome]],
    ranges: Mapping[str, Range] = {},
    protocol: str | None = None,
    heads: Mapping[str, str] = {},
) -> Evaluation:
    """The tasks in `heads` are held out, unless there are no others."""
    tasks = {name: _task_score(episodes, ranges.get(name), heads.get(name)) for name, episodes in outcomes.items()}
    apart = {name: tasks.pop(name) for name in heads} if tasks.keys() - heads.keys() else {}
    scores = tasks.values()
    mean_return = _mean([task.mean_return for task in scores])
    # A task that shows no flag, where others do, has not succeeded: some tasks show theirs only on success.
    flagged = [task.success is not None for task in scores]
    success = _mean([task.success or 0.0 for task in scores]) if any(flagged) else None
    ranged = [task.normalised is not UNSET for task in scores]
    by_range = any(one and (task.success is None or task.unflagged) for one, task in zip(ranged, scores, strict=True))
    normalised = _mean([task.value for task in scores]) if by_range and (any(flagged) or all(ranged)) else UNSET
    when = version, digest, env_steps, seconds
    return Evaluation(*when, success, mean_return, tasks, normalised, protocol or UNSET, apart or UNSET)


def within(value: float, bounds: Range) -> float:
    """0 at the lower bound and 1 at the upper, and not clipped."""
    return (value - bounds[0]) / (bounds[1] - bounds[0])


def _task_score(episodes: Sequence[Outcome], bounds: Range | None, head: str | None) -> TaskScore:
    reported = any(episode.success is not None for episode in episodes)
    success = _mean([bool(episode.success and not episode.void) for episode in episodes]) if reported else None
    whole = [episode for episode in episodes if not episode.void]
    # So that breaking an episode never pays, a void one gets no more than the worst that is known.
    worst = min([*(episode.total_reward for episode in whole), *(bounds or ())[:1]], default=math.inf)
    mean_return = _mean([min(one.total_reward, worst) if one.void else one.total_reward for one in episodes])
    unflagged = sum(episode.success is None for episode in whole) if reported and bounds else 0
    void, cut = sum(episode.void for episode in episodes), sum(episode.cut for episode in episodes)
    started = [episode for episode in episodes if episode.start is not None]
    repeated = len(started) - len(set(started))
    return TaskScore(
        success,
        mean_return,
        len(episodes),
        void,
        cut or UNSET,
        repeated or UNSET,
        within(mean_return, bounds) if bounds else UNSET,
        unflagged or UNSET,
        head or UNSET,
    )


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)  # exact, so the order of arrival cannot change it
