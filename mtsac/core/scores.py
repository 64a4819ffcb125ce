"""Evaluation plans, episode outcomes, and the scores made from them."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta, Struct, field

from mtsac.core.settings import Config, Count, EpisodeSteps, Seed


class Plan(Struct, frozen=True):
    """Episode i of each task starts at goal i of those that `seed` draws. Actions are deterministic."""

    episodes: Annotated[int, Meta(ge=1)]
    seed: Seed
    max_steps: EpisodeSteps
    stop_at_success: bool
    fixed_goal: bool = False  # Meta-World tasks start every episode at goal 0

    @classmethod
    def for_selection(cls, config: Config) -> "Plan":
        scoring, goals = config.eval, config.metaworld
        return cls(
            scoring.episodes, goals.goal_seed, scoring.max_steps, scoring.stop_at_success, goals.goals == "fixed"
        )


class Outcome(Struct, frozen=True, array_like=True):
    """Of one episode. A void one met a non-finite number or an unstable simulation, and never succeeds."""

    task: Count
    steps: Annotated[int, Meta(ge=0, le=10**7)]
    total_reward: float
    success: bool | None
    void: bool = False


class TaskScore(Struct, frozen=True):
    success: float | None
    mean_return: float = field(name="return")
    episodes: Annotated[int, Meta(ge=1)]
    void: int = 0


class Evaluation(Struct, frozen=True):
    """One version's score. `env_steps` and `seconds` are as of when that version was published."""

    version: int
    digest: str
    env_steps: int
    seconds: float
    success: float | None
    mean_return: float = field(name="return")
    tasks: dict[str, TaskScore]

    def rank(self, plan: Plan) -> tuple[float, ...]:
        """Higher is better: most successes, then fewest void episodes, then highest return, then latest."""
        successes = sum(round((task.success or 0) * task.episodes) for task in self.tasks.values())
        void = sum(task.void for task in self.tasks.values())
        cut_short = plan.stop_at_success and successes > 0  # such returns would punish the faster policy
        return successes, -void, 0.0 if cut_short else self.mean_return, self.version

    def headline(self) -> str:
        return f"return {self.mean_return:.1f}" if self.success is None else f"{self.success:.1%} success"

    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval of the success rate, over all episodes that report one."""
        n = sum(task.episodes for task in self.tasks.values() if task.success is not None)
        rate, z2 = self.success or 0.0, 1.959964**2
        centre, half = rate + z2 / (2 * n), math.sqrt(z2 * rate * (1 - rate) / n + z2**2 / (4 * n**2))
        return max(0.0, (centre - half) / (1 + z2 / n)), min(1.0, (centre + half) / (1 + z2 / n))


def summarise(
    version: int, digest: str, env_steps: int, seconds: float, outcomes: Mapping[str, Sequence[Outcome]]
) -> Evaluation:
    tasks = {name: _task_score(episodes) for name, episodes in outcomes.items()}
    rates = [task.success for task in tasks.values() if task.success is not None]
    mean_return = _mean([task.mean_return for task in tasks.values()])
    return Evaluation(version, digest, env_steps, seconds, _mean(rates) if rates else None, mean_return, tasks)


def _task_score(episodes: Sequence[Outcome]) -> TaskScore:
    reported = any(episode.success is not None for episode in episodes)
    success = _mean([bool(episode.success and not episode.void) for episode in episodes]) if reported else None
    mean_return = _mean([episode.total_reward for episode in episodes])
    return TaskScore(success, mean_return, len(episodes), sum(episode.void for episode in episodes))


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)  # exact, so the order of arrival cannot change it
