"""Notices that a task has changed during a run, as in a curriculum, by playing the best version again.

Pure arithmetic. A task that repeats under its seed must give the best version the same result each time. On any other
task, such as a robot, only a difference that chance does not explain counts.
"""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence

from mtsac.core.scores import Evaluation, Outcome, TaskScore
from mtsac.core.settings import Config

Outcomes = Mapping[int, Sequence[Outcome]]  # by task, in the plan's order

_ROUNDING = 1e-3  # of a return, between evaluators on unlike CPUs
_STANDARD_ERRORS = 1.96


class Rechecks:
    def __init__(self, config: Config, changeable: Collection[int], repeatable: Collection[str]) -> None:
        self._config, self.changeable = config, sorted(changeable)
        self._exact = [task for task in self.changeable if config.task_names[task] in repeatable]

    def looks_harder(self, best: Evaluation, challenger: Outcomes) -> bool:
        """Return whether a challenger is clearly worse than the best on a task that does not repeat."""
        noisy = (task for task in self.changeable if task not in self._exact)
        return any(_distance(self._score(best, task), challenger[task]) < -_STANDARD_ERRORS for task in noisy)

    def choose_sample(self, best: Outcomes | None, challenger: Outcomes) -> dict[int, range]:
        """Choose the episodes for the best version to play again: in each task, where the challenger lost most.

        That is all of a task's episodes if the best's own are not known, or if a batch plays them together.
        """
        sample = {task: range(len(challenger[task])) for task in self._exact}
        for task in self._exact:
            if best and not self._config.tasks[task].vector:
                pairs = zip(best[task], challenger[task], strict=True)
                losses = [(bool(a.success) - bool(b.success), a.total_reward - b.total_reward) for a, b in pairs]
                sample[task] = range(worst := losses.index(max(losses)), worst + 1)
        return sample

    def sample_differs(self, best: Outcomes, sample: Mapping[int, range], again: Outcomes) -> bool:
        """Return whether the best version has played the sample otherwise."""
        return any(
            not _is_same(best[task][episode], outcome)
            for task, episodes in sample.items()
            for episode, outcome in zip(episodes, again[task], strict=True)
        )

    def changed_tasks(self, best: Evaluation, again: Evaluation, outcomes: Outcomes) -> list[str]:
        """Name the tasks on which the best version no longer earns its score."""
        return [
            self._config.task_names[task]
            for task in self.changeable
            if not self._score(best, task).same_as(self._score(again, task), _ROUNDING)
            and (task in self._exact or abs(_distance(self._score(best, task), outcomes[task])) > _STANDARD_ERRORS)
        ]

    def _score(self, evaluation: Evaluation, task: int) -> TaskScore:
        return evaluation.all_tasks[self._config.task_names[task]]


def _is_same(one: Outcome, other: Outcome) -> bool:
    same_return = math.isclose(one.total_reward, other.total_reward, rel_tol=_ROUNDING, abs_tol=_ROUNDING / 1000)
    return same_return and one.success == other.success


def _distance(recorded: TaskScore, outcomes: Sequence[Outcome]) -> float:
    """Measure by how many standard errors these episodes are above a recorded score of as many episodes."""
    success = statistics.fmean(bool(outcome.success) for outcome in outcomes)
    if gain := success - (recorded.success or 0.0):
        pooled = success - gain / 2
        variance = 0.0 if abs(gain) == 1 else pooled * (1 - pooled)  # all against none counts, however few they are
    else:
        returns = [outcome.total_reward for outcome in outcomes]
        gain = statistics.fmean(returns) - recorded.mean_return
        variance = statistics.variance(returns) if len(returns) > 1 else 0.0
    return gain / max(math.sqrt(2 * variance / len(outcomes)), _ROUNDING * abs(gain), 1e-9)
