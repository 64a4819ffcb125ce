"""Watches steps and scores for the usual reasons why a task is not learned, and names each with its next step.

A constant observation, or actions on their bounds, are normal in some tasks. Those are therefore named only while a
task is not improving. docs/guides/not-learning.md lists the rules.
"""

import logging
from collections import deque
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from mtsac.records.experience import Trajectories, Transitions
from mtsac.records.scores import Evaluation, Outcome, TaskScore
from mtsac.records.spec import PolicySpec
from mtsac.service.hidden_state import Stretch, earlier_steps_help
from mtsac.service.pacing import STUCK_SUCCESS
from mtsac.settings.schema import Config

log = logging.getLogger(__name__)

_FIRST_CHECK, _BETWEEN_CHECKS = 0.25, 0.125  # shares of the budget
_HELP_HAS_FAILED = 0.75  # by this share of the budget, a base or a guide would have found a reward
_EPISODES = 10  # a task's first episodes, and as many of its latest, are compared
_STANDARD_ERRORS = 3.0  # a mean return has changed if it has moved by so many
_SCORES = 3  # a task's first score is compared with so many of its latest
_FAR_BELOW = 0.25  # a share of the first score's magnitude
_DIP_IS_OVER = 0.5  # until this share of the budget, a body that learns to walk may score below one that stands still
_RECENT_DECISIONS = 4000
_ON_A_BOUND, _MOSTLY = 0.98, 0.9


class TaskRecord(Struct):
    """What is remembered about a task across resumes."""

    first_returns: list[float] = []  # of training episodes
    first_score: float | None = None  # the mean return in the first evaluation
    only_reward: float | None = None  # the reward of every step so far, until `is_told_apart`
    is_told_apart: bool = False  # steps have differed in their rewards, or episodes in their lengths
    findings: dict[str, str] = {}  # by cause: the text that was logged


class _Watch:
    """Gathers one task's recent steps and episodes, and finds what is wrong with them."""

    def __init__(self, config: Config, spec: PolicySpec, task: int) -> None:
        self.record = TaskRecord()
        self._config, self._spec, self._task = config, spec, task
        self._outcomes: deque[Outcome] = deque(maxlen=_EPISODES)  # of the latest training episodes
        self._latest_scores: deque[float] = deque(maxlen=_SCORES)
        self._episodes = self._terminal_steps = 0
        self._stretches: deque[Stretch] = deque()
        self._decisions = 0  # in those stretches
        self._first_features: np.ndarray | None = None
        self._constant_keys = {name: columns for name, columns in spec.layout.places(task).items() if columns}

    def add_steps(self, stretch: Stretch, pixels: np.ndarray, rewards: np.ndarray, terminated: bool) -> None:
        record = self.record
        if not record.is_told_apart:
            record.only_reward = float(rewards[0]) if record.only_reward is None else record.only_reward
            record.is_told_apart = bool((rewards != record.only_reward).any())
        self._terminal_steps += terminated
        if self._constant_keys:
            self._drop_varying_keys(np.concatenate([stretch.numbers, pixels], axis=1))
        self._stretches.append(stretch)
        self._decisions += len(stretch.actions)
        while self._decisions - len(self._stretches[0].actions) >= _RECENT_DECISIONS:
            self._decisions -= len(self._stretches.popleft().actions)

    def add_episode(self, outcome: Outcome) -> None:
        if self._outcomes and self._terminal_steps and outcome.steps != self._outcomes[-1].steps:
            self.record.is_told_apart = True  # as in CartPole, where only staying up for longer pays
        if len(self.record.first_returns) < _EPISODES:
            self.record.first_returns.append(outcome.total_reward)
        self._outcomes.append(outcome)
        self._episodes += 1

    def add_score(self, score: TaskScore) -> None:
        """Remember the score's mean return, unless the task has a success flag."""
        if score.success is not None:  # an episode that succeeds sooner may return less
            return
        if self.record.first_score is None:
            self.record.first_score = score.mean_return
        else:
            self._latest_scores.append(score.mean_return)

    def find_faults(self, progress: float) -> Iterator[tuple[str, str]]:
        """Yield the cause and the text of each fault that the task shows now."""
        if self._episodes < 2 * _EPISODES:
            return
        if steps := self._terminal_time_limit():
            yield "time limit", (
                f"every episode is `terminated` at step {steps:,}, so the critics learn that nothing is earned from "
                f"there on. If that is only a time limit, add 'time_limit: {steps}' to the task's entry."
            )  # fmt: skip
        if np.mean([bool(outcome.success) for outcome in self._outcomes]) >= STUCK_SUCCESS:
            return
        if "history" not in self.record.findings and self._needs_history():
            yield "history", (
                "earlier observations predict the next one far better than the last alone does, so the policy cannot "
                "see the whole state. Set 'policy.history: 4', or add the velocities to the observation."
            )  # fmt: skip
        if progress >= _DIP_IS_OVER and self._scores_far_below_first():
            yield "worse", (
                f"the policy is worse than it began: its latest score is a return of {self._latest_scores[-1]:.4g}, "
                f"and its first was {self.record.first_score:.4g}. If doing little pays well, the task may need a far "
                "larger budget. Also try a lower 'sac.discount', or give the run demonstrations."
            )  # fmt: skip
        if (gain := self._gain_in_standard_errors()) < _STANDARD_ERRORS:
            yield from self._causes_of_no_gain(gain, progress)

    def _causes_of_no_gain(self, gain: float, progress: float) -> Iterator[tuple[str, str]]:
        config = self._config
        has_other_signal = config.sac.hindsight or config.sac.imitation
        has_base_or_guides = config.policy.base or (config.train.guided_share and len(config.tasks) > 1)
        may_yet_find_reward = has_base_or_guides and progress < _HELP_HAS_FAILED
        if not (self.record.is_told_apart or has_other_signal or may_yet_find_reward):
            yield "reward", (
                f"no reward has ever varied: every step has paid {self.record.only_reward:g}. Check the reward. If it "
                "is meant to be sparse, give the run a few demonstrations, or reward getting closer too."
            )  # fmt: skip
        if self._constant_keys:
            yield "observation", (
                f"the observation key {', '.join(map(repr, self._constant_keys))} has never changed. Check its "
                "sensor, and that `step` reads it anew. If it is meant to be constant, leave it out."
            )  # fmt: skip
        if self._share_on_bounds() > _MOSTLY:
            yield "bounds", (
                "nearly all actions sit on their bounds. Check that the bounds, and their units, allow what the task "
                "needs. If they are much wider than it needs, narrow them with 'action_range' in the task's entry."
            )  # fmt: skip
        first, returns = np.mean(self.record.first_returns), [end.total_reward for end in self._outcomes]
        if gain < -_STANDARD_ERRORS and max(returns) < first:  # pushes lower only some of the returns
            latest = np.mean(returns)
            yield "worse", (
                f"the policy is worse than it began: its training episodes return {latest:.4g}, and the first ones "
                f"returned {first:.4g}. Check that the reward pays for what you want, and that ending an episode early "
                "does not. Then try lower learning rates, or a narrower 'action_range'."
            )  # fmt: skip

    def _scores_far_below_first(self) -> bool:
        """Return whether all of the latest scores are far below the first score.

        Training returns can rise meanwhile, because the first training episodes lose much to exploration noise.
        """
        first = self.record.first_score
        if first is None or len(self._latest_scores) < _SCORES:
            return False
        return max(self._latest_scores) < first - _FAR_BELOW * abs(first)

    def _drop_varying_keys(self, features: np.ndarray) -> None:
        if self._first_features is None:
            self._first_features = features[0]
        varies = (features != self._first_features).any(0)
        self._constant_keys = {
            name: at for name, at in self._constant_keys.items() if not varies[at.start : at.stop].any()
        }

    def _terminal_time_limit(self) -> int | None:
        """Return the step at which every episode has terminated without a success, if there is such a step."""
        entry = self._config.tasks[self._task]
        steps, *others = {outcome.steps for outcome in self._outcomes}
        always_terminates = self._terminal_steps >= self._episodes and not any(end.success for end in self._outcomes)
        return (
            steps if always_terminates and not others and steps > 1 and not (entry.vector or entry.external) else None
        )

    def _needs_history(self) -> bool:
        acting = self._spec.acting
        sees_only_the_latest = acting.history == 1 and acting.features == "raw" and not self._spec.byte_size
        return sees_only_the_latest and earlier_steps_help(self._stretches, self._spec.layout.base.start)

    def _gain_in_standard_errors(self) -> float:
        first, latest = np.array(self.record.first_returns), np.array([end.total_reward for end in self._outcomes])
        standard_error = np.sqrt((first.var(ddof=1) + latest.var(ddof=1)) / _EPISODES)
        return float((latest.mean() - first.mean()) / max(standard_error, 1e-6 * abs(first.mean()), 1e-30))

    def _share_on_bounds(self) -> float:
        spaces = self._spec.spaces
        continuous = slice(sum(spaces.option_counts), spaces.action_sizes[self._task])
        actions = np.concatenate([stretch.actions[:, continuous] for stretch in self._stretches] or [np.zeros(0)])
        return float(np.mean(np.abs(actions) > _ON_A_BOUND)) if actions.size else 0.0


class Diagnosis:
    """Checks every task now and then, and logs each of its faults once."""

    def __init__(self, config: Config, spec: PolicySpec) -> None:
        self._names = config.task_names
        self._watches = [_Watch(config, spec, task) for task in range(len(self._names))]
        self._next_check = _FIRST_CHECK

    @property
    def records(self) -> list[TaskRecord]:
        return [watch.record for watch in self._watches]

    def restore(self, records: dict[int, TaskRecord]) -> None:
        for task, record in records.items():
            self._watches[task].record = record

    def add(self, chunk: Transitions, progress: float) -> None:
        """Take a chunk of training steps. `progress` is the share of the budget that is spent."""
        if chunk.trajectories:
            self._add_steps(chunk.trajectories)
        for outcome in chunk.outcomes:
            if not outcome.void:
                self._watches[outcome.task].add_episode(outcome)
        if progress >= self._next_check:
            self._next_check = progress + _BETWEEN_CHECKS
            self._check(progress)

    def add_evaluation(self, evaluation: Evaluation) -> None:
        for name, watch in zip(self._names, self._watches, strict=True):
            if name in evaluation.tasks:
                watch.add_score(evaluation.tasks[name])

    def _add_steps(self, joined: Trajectories) -> None:
        start = 0
        for index, (task, length) in enumerate(zip(joined.tasks, joined.lengths, strict=True)):
            steps, rows = slice(start, start + length), slice(start + index, start + index + length + 1)
            stretch = Stretch(joined.numbers[rows], joined.actions[steps])
            self._watches[task].add_steps(stretch, joined.pixels[rows], joined.rewards[steps], joined.terminated[index])
            start += length

    def _check(self, progress: float) -> None:
        for name, watch in zip(self._names, self._watches, strict=True):
            for cause, text in watch.find_faults(progress):
                if cause not in watch.record.findings:
                    watch.record.findings[cause] = text
                    log.warning(f"task '{name}': {text}")
