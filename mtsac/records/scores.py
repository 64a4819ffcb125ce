"""Evaluation plans, the outcomes of their episodes, and the scores that are computed from those outcomes."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import UNSET, Meta, Struct, UnsetType, field

from mtsac.settings.schema import Count, EpisodeSteps, Seed

Range = tuple[float, float]  # a task's `return_range`: the returns that are normalised to 0 and to 1

TIEBREAK = "tiebreak"  # the name of the score that chooses between versions that tie for the best

# The distance between a seed and the next seed derived from it. It is large, so that nearby seeds share no goals.
SEED_STRIDE = 1_000_003
# Scores use the seeds that lie 0 to 2 strides from the run's seed, plus a multiple of 1,000. Recordings avoid these.
_RECORDING_STRIDES = 557

_Z_95 = 1.959964  # 95% of a normal distribution lies within so many standard deviations


class Start(NamedTuple):
    """Where an episode begins: `seed` draws a list of goals, and `goal` is an index into that list."""

    seed: int
    goal: int
    bits: int = 31  # the width of `reset_seed`, which some simulators need to fit an int32

    @property
    def reset_seed(self) -> int:
        """The seed to pass to the environment's `reset`."""
        return (self.seed * SEED_STRIDE + self.goal) % (1 << self.bits)


class Plan(Struct, frozen=True):
    """The episodes that make up a score. Episode i of each task starts at goal i, and the policy acts without noise."""

    episodes: Annotated[int, Meta(ge=1)]  # for each task
    seed: Seed
    max_steps: EpisodeSteps
    stop_at_success: bool
    fixed_goal: bool = False  # in a suite that has fixed goals, every episode starts at goal 0
    seed_bits: Literal[31, 32] = 31

    def start(self, episode: int, has_fixed_goals: bool = False) -> Start:
        """Return where the episode with this index begins."""
        goal = 0 if self.fixed_goal and has_fixed_goals else episode
        return Start(self.seed, goal, self.seed_bits)

    def unscored_start(self, episode: int) -> Start:
        """Return a start that no score uses, for an episode that may become a demonstration."""
        return Start((self.seed + _RECORDING_STRIDES * SEED_STRIDE) % 2**32, episode, self.seed_bits)


class Outcome(Struct, frozen=True, array_like=True):
    """How one episode went.

    An episode is void if it met an exception, a non-finite number or an unstable simulation, or if a person took over
    while it was scored. A void episode counts as a failure.
    """

    task: Count
    steps: Annotated[int, Meta(ge=0, le=10**7)]
    total_reward: float
    success: bool | None  # None: the task reported no success flag
    void: bool = False
    cut: bool = False  # mtsac's step limit ended the episode, and the task did not
    start: int | None = None  # a checksum of the first observation


class TaskScore(Struct, frozen=True):
    """One task's part of an evaluation. A count that is UNSET is zero, and is left out of the files."""

    success: float | None  # the success rate; None if no episode had a success flag
    mean_return: float = field(name="return")
    episodes: Annotated[int, Meta(ge=1)]
    void: int = 0
    cut: int | UnsetType = UNSET
    repeated: int | UnsetType = UNSET  # episodes with the same start, length and return as an earlier episode
    normalised: float | UnsetType = UNSET  # the mean return within the task's return range, if it has one
    unflagged: int | UnsetType = UNSET  # valid episodes that had no success flag, although other episodes had one
    head: str | UnsetType = UNSET  # for a held-out task: the trained task whose head acted

    @property
    def value(self) -> float:
        """The score on a scale from 0 to 1: the success rate, or else the normalised return.

        The normalised return is also used if the task shows its flag only on success. Otherwise the value would drop
        from the normalised return to a low success rate at the task's first success.
        """
        if self.normalised is not UNSET and (self.success is None or self.unflagged):
            return self.normalised
        return self.success or 0.0

    def same_as(self, other: "TaskScore", rounding: float = 0.0) -> bool:
        """Return whether both scores agree. The returns may differ by the relative tolerance `rounding`."""
        if (self.success, self.episodes, self.void) != (other.success, other.episodes, other.void):
            return False
        return math.isclose(self.mean_return, other.mean_return, rel_tol=rounding, abs_tol=rounding / 1000)


class BaseScore(Struct, frozen=True):
    """What a run's base policy earns alone, on the same plan. `version` is the one that changed none of its actions."""

    version: int
    success: float | None
    mean_return: float = field(name="return")


class Evaluation(Struct, frozen=True):
    """The score of one policy version under one plan. `env_steps` and `seconds` say when the version was published."""

    version: int
    digest: str
    env_steps: int
    seconds: float
    success: float | None  # the mean over tasks; None if no task has a success flag
    mean_return: float = field(name="return")
    tasks: dict[str, TaskScore]
    normalised: float | UnsetType = UNSET  # the mean of `TaskScore.value`, if some task is measured by its return
    protocol: str | UnsetType = UNSET  # the suite's name for how the policy acts, such as Meta-World's "standard"
    held_out: dict[str, TaskScore] | UnsetType = UNSET  # tasks that are scored but not trained; no mean counts them
    stage: int | UnsetType = UNSET  # how many times the tasks have been seen to change during the run
    base: BaseScore | UnsetType = UNSET

    @property
    def all_tasks(self) -> dict[str, TaskScore]:
        """The scores of the trained tasks and of the held-out tasks."""
        return self.tasks | (self.held_out or {})

    @property
    def value(self) -> float:
        """The main figure: the normalised score if there is one, else the success rate, else the mean return."""
        if self.normalised is not UNSET:
            return self.normalised
        return self.mean_return if self.success is None else self.success

    @property
    def void(self) -> int:
        """The number of void episodes in the trained tasks."""
        return sum(task.void for task in self.tasks.values())

    @property
    def unmeasured(self) -> int:
        """The number of tasks in which every episode was void, so that their return is unknown."""
        return sum(task.void == task.episodes for task in self.tasks.values())

    @property
    def episodes(self) -> int:
        """The number of episodes in the trained tasks."""
        return sum(task.episodes for task in self.tasks.values())

    @property
    def independent_episodes(self) -> int:
        """The number of episodes, without those that only repeat another episode."""
        return self.episodes - sum(task.repeated or 0 for task in self.tasks.values())

    def rank(self, plan: Plan) -> tuple[float, ...]:
        """Return a sort key under which the better evaluation is higher. docs/reference/evaluation.md explains it."""
        tasks = self.tasks.values()
        if self.normalised is not UNSET:
            main_figure = self.normalised
        else:  # from whole numbers of successes, so that rounding cannot break a tie
            main_figure = sum(round((task.success or 0) * task.episodes) for task in tasks) / self.episodes
        # An episode that stops at its success collects less reward, so its return would count against a faster policy.
        stopped_early = plan.stop_at_success and bool(self.success)
        returns = math.fsum(task.mean_return for task in tasks if not stopped_early or task.success is None)
        return self.stage or 0, main_figure, -self.unmeasured, returns, -self.void, self.version

    def ties_with(self, other: "Evaluation", plan: Plan) -> bool:
        """Return whether both rank the same, apart from their version numbers."""
        return self.rank(plan)[:-1] == other.rank(plan)[:-1]

    def beats(self, other: "Evaluation", plan: Plan) -> bool:
        """Return whether this evaluation ranks higher for any reason but its version number."""
        return self.rank(plan)[:-1] > other.rank(plan)[:-1]

    def headline(self) -> str:
        """Describe the score in one line, such as "80.0% success [void episodes: 1]"."""
        if self.success is None:
            text = f"return {self.mean_return:.1f}"
        else:
            text = f"{self.success:.1%} success"
            if without_flag := [f"'{name}'" for name, task in self.tasks.items() if task.success is None]:
                more = " and more" if len(without_flag) > 3 else ""
                text += f" (no success flag from {', '.join(without_flag[:3])}{more})"
        if self.normalised is not UNSET:
            text = f"{self.normalised:.3f} normalised, {text}"
        if self.void:
            text += f" [void episodes: {self.void}]"
        if cut := sum(task.cut or 0 for task in self.tasks.values()):
            text += f" [cut by eval.max_steps: {cut}]"
        if base := self.base:
            alone = f"{base.mean_return:.1f}" if base.success is None else f"{base.success:.1%}"
            text += " [the base alone]" if base.version == self.version else f" [the base alone: {alone}]"
        return text

    def held_out_line(self) -> str:
        """Describe the scores of the held-out tasks in one line, which is empty if no task is held out."""
        descriptions = []
        for name, task in (self.held_out or {}).items():
            figure = f"return {task.mean_return:.1f}" if task.success is None else f"{task.success:.1%}"
            head = "" if task.head == name else f" as {task.head}"
            descriptions.append(f"{figure} on {name}{head}")
        return ", ".join(descriptions)

    def interval(self) -> tuple[float, float]:
        """Return Wilson's 95% confidence interval of the success rate."""
        n = self.independent_episodes
        rate = self.success or 0.0
        z2 = _Z_95**2
        centre = rate + z2 / (2 * n)
        half_width = math.sqrt(z2 * rate * (1 - rate) / n + z2**2 / (4 * n**2))
        scale = 1 + z2 / n
        return max(0.0, (centre - half_width) / scale), min(1.0, (centre + half_width) / scale)


def find_better(best: Evaluation, evaluations: Sequence[Evaluation], plan: Plan) -> Evaluation | None:
    """Find an evaluation that is clearly better than `best`: it ranks higher, and has no more void episodes.

    Such an evaluation in a run's log proves that the run's best checkpoint has been replaced.
    """
    return next((other for other in evaluations if other.beats(best, plan) and other.void <= best.void), None)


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
    """Compute a version's evaluation from the outcomes of its episodes, which are listed by task name.

    `heads` maps each held-out task to the task whose head acted in it. The means leave held-out tasks out, unless
    there are no other tasks.
    """
    tasks = {name: _task_score(episodes, ranges.get(name), heads.get(name)) for name, episodes in outcomes.items()}
    has_trained_tasks = bool(tasks.keys() - heads.keys())
    held_out = {name: tasks.pop(name) for name in heads} if has_trained_tasks else {}
    scores = tasks.values()

    # If any task has a flag, a task without one counts as failed, because some tasks show their flag only on success.
    any_flag = any(task.success is not None for task in scores)
    success = _mean([task.success or 0.0 for task in scores]) if any_flag else None

    with_range = [task for task in scores if task.normalised is not UNSET]
    some_measured_by_return = any(task.success is None or task.unflagged for task in with_range)
    all_have_a_value = any_flag or len(with_range) == len(scores)
    normalised = _mean([task.value for task in scores]) if some_measured_by_return and all_have_a_value else UNSET

    return Evaluation(
        version=version,
        digest=digest,
        env_steps=env_steps,
        seconds=seconds,
        success=success,
        mean_return=_mean([task.mean_return for task in scores]),
        tasks=tasks,
        normalised=normalised,
        protocol=protocol or UNSET,
        held_out=held_out or UNSET,
    )


def within(value: float, bounds: Range) -> float:
    """Normalise a return: the lower bound gives 0 and the upper bound 1. The result is not clipped."""
    low, high = bounds
    return (value - low) / (high - low)


def _task_score(episodes: Sequence[Outcome], bounds: Range | None, head: str | None) -> TaskScore:
    has_flag = any(episode.success is not None for episode in episodes)
    success = _mean([bool(episode.success and not episode.void) for episode in episodes]) if has_flag else None

    # A void episode gets at most the worst return that is known, so that breaking the simulator never pays.
    valid = [episode for episode in episodes if not episode.void]
    worst = min((episode.total_reward for episode in valid), default=math.inf)
    if bounds:
        worst = min(worst, bounds[0])
    returns = [min(episode.total_reward, worst) if episode.void else episode.total_reward for episode in episodes]
    mean_return = _mean(returns)

    unflagged = sum(episode.success is None for episode in valid) if has_flag and bounds else 0
    with_known_start = [episode for episode in episodes if episode.start is not None]
    repeated = len(with_known_start) - len(set(with_known_start))
    return TaskScore(
        success=success,
        mean_return=mean_return,
        episodes=len(episodes),
        void=sum(episode.void for episode in episodes),
        cut=sum(episode.cut for episode in episodes) or UNSET,
        repeated=repeated or UNSET,
        normalised=within(mean_return, bounds) if bounds else UNSET,
        unflagged=unflagged or UNSET,
        head=head or UNSET,
    )


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)  # fsum is exact, so the order in which episodes arrive cannot matter
