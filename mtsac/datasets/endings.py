"""Decides at which step each of a dataset's episodes ends for its task, and whether that step is terminal.

A terminal step is not bootstrapped. A step at which a time limit or the recorder has stopped the episode is.
"""

import functools
from typing import NamedTuple

import numpy as np

from mtsac.datasets.columns import FileEpisode
from mtsac.datasets.trial import Trial
from mtsac.envs.probe import TaskTraits
from mtsac.settings.schema import Task

_SHORT_TAIL = 10  # steps, or a quarter of an episode if that is more


class Ending(NamedTuple):
    steps: int
    terminated: bool


class Endings:
    """Decides for the episodes of one dataset.

    `ends_at_success` is the user's setting. `longest` is the most steps among the dataset's first episodes.
    """

    def __init__(
        self,
        task: Task,
        traits: TaskTraits,
        trial: Trial | None,
        idle_reward: float | None,
        ends_at_success: bool | None,
        longest: int,
    ) -> None:
        self._task, self._traits, self._trial = task, traits, trial
        self._idle_reward, self._stated, self._longest = idle_reward, ends_at_success, longest
        self._undecided: list[
            tuple[int, int]
        ] = []  # of episodes that go on after a success: all steps, and those after

    def decide(self, read: FileEpisode, flags: np.ndarray | None, is_trusted: bool) -> Ending:
        """Return an episode's ending. `flags` marks its successful steps. A trusted file's own word is final."""
        steps = len(read.episode)
        success_after = int(flags.argmax()) + 1 if flags is not None and flags.any() else None
        if self._stated and success_after:
            ended_after = read.done_after if read.states_termination else None
            return Ending(min(success_after, ended_after or steps), True)
        if not self._traits.may_end:
            return Ending(steps, False)
        if read.states_termination:
            return self._as_stated(steps, read.done_after, success_after, is_trusted)
        if success_after is None:
            return Ending(steps, read.runs_until_done and self._has_ended_early(steps))
        ends = self._ends_at_success
        if ends is None and success_after in (steps, read.done_after):
            ends = True  # the recorder has stopped there, or has marked the episode as done
        if ends is None:
            self._undecided.append((steps, steps - success_after))
        return Ending(success_after, True) if ends else Ending(steps, False)

    def check_undecided(self) -> None:
        """Refuse episodes that all stop a few steps after a success, if nothing says whether the task does too."""
        limit = self._traits.time_limit or np.inf
        are_short = (steps < limit and after <= max(_SHORT_TAIL, steps / 4) for steps, after in self._undecided)
        if len({steps for steps, _ in self._undecided}) > 1 and all(are_short):
            raise ValueError(
                f"{len(self._undecided)} of its episodes go on for a few steps after their first success, and nothing "
                "says whether the task ends there. Say so with `ends_at_success: true` or `ends_at_success: false`"
            )

    def _as_stated(self, steps: int, ended_after: int | None, success_after: int | None, is_trusted: bool) -> Ending:
        """Follow the file's `terminated`, unless the task is known to end elsewhere."""
        stated = Ending(ended_after or steps, ended_after is not None)
        if success_after and success_after == ended_after and self._stated is False:
            return Ending(steps, False)
        if is_trusted:
            return stated
        if success_after and success_after < stated.steps and self._ends_at_success:
            return Ending(success_after, True)
        if success_after and success_after == ended_after:
            return Ending(steps, False) if success_after < steps and self._ends_at_success is False else stated
        if ended_after and ended_after == self._traits.time_limit and self._times_out:
            return Ending(ended_after, False)
        return stated

    def _has_ended_early(self, steps: int) -> bool:
        """Return whether the task has ended an episode that was recorded until the environment was done."""
        if steps >= (self._traits.time_limit or self._longest):
            return False
        return self._trial.terminates if self._trial else steps < self._longest

    @functools.cached_property
    def _ends_at_success(self) -> bool | None:
        if self._stated is not None:
            return self._stated
        if self._task.success_at == "last":
            return False
        return self._trial.ends_at_success(self._idle_reward) if self._trial else None

    @functools.cached_property
    def _times_out(self) -> bool:
        limit = self._traits.time_limit
        return bool(self._trial and limit and self._trial.times_out(limit))
