"""Checks that a dataset pays the kind of reward that its task pays, and fills in rewards and success flags.

A sparse task pays its *idle reward*, 0 or -1, while nothing happens. It pays 1 more at a success.
"""

from collections.abc import Sequence

import numpy as np

from mtsac.datasets.trial import Trial
from mtsac.envs.probe import TaskTraits

_FEW_VALUES = 3  # rewards with more distinct values than this are dense
_FEWEST_STEPS = 10  # for sparse rewards to be told from dense rewards that happen to repeat
_ADVICE = (
    "Compute the task's rewards with `map`, leave the file's out with `keys: {rewards: []}`, or take them as they are "
    "with `accept: [rewards]`"
)


class RewardReading:
    """How one dataset's rewards are read for one task. `examples` holds the rewards of its first episodes."""

    def __init__(self, examples: Sequence[np.ndarray], traits: TaskTraits, trial: Trial | None, checks: bool) -> None:
        self.idle_reward = traits.idle_reward
        self.shift = 0.0  # is added to the file's rewards
        self._traits = traits
        self._shows_success = self._is_dense = False
        if not examples:
            return
        file_idle = _idle_reward_of(examples)
        if trial is None:  # an external task does not say which idle reward it has
            self.idle_reward = file_idle or 0.0
            # In a dense log, one episode may happen to earn nothing but 0 or 1. That says nothing of success.
            self._is_dense = bool(np.mean([_are_among(rewards, -1, 0, 1).all() for rewards in examples]) < 0.5)
        elif checks and traits.pays_the_flag:
            self.shift = -(file_idle or 0.0)
        elif checks:
            self._compare(examples, file_idle, trial)
        self._shows_success = any((rewards + self.shift == 0).any() for rewards in examples)

    def complete(
        self, rewards: np.ndarray | None, flags: np.ndarray | None, success: bool | None, steps: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return an episode's rewards, and its success flag for each step. `success` is its label, if it has one."""
        idle, pays_the_flag = self.idle_reward, self._traits.pays_the_flag
        if rewards is not None:
            rewards = rewards + self.shift
            from_rewards = self._flags_from(rewards)
            if flags is None and from_rewards is not None and success in (None, from_rewards.any()):
                flags = from_rewards
        if flags is None and (success is not None or rewards is None):
            flags = (np.arange(steps) == steps - 1) & (success is not False)
        if rewards is not None and not pays_the_flag:
            return rewards, flags
        if flags is None:
            raise ValueError(
                "it has dense rewards and no success flags, and the task pays only for success. "
                "Name its flags in `keys`, or leave its rewards out with `keys: {rewards: []}`"
            )
        if idle not in (0, -1):
            raise ValueError("it has no rewards, and the task pays dense ones. Compute them with `map`")
        return idle + flags.astype(float), flags

    def _flags_from(self, rewards: np.ndarray) -> np.ndarray | None:
        idle = self.idle_reward
        if self._is_dense or idle not in (0, -1) or not _are_among(rewards, idle, idle + 1).all():
            return None
        # Some tasks pay -1 at every step, even at their goal. Their rewards say nothing about success.
        is_informative = idle == 0 or self._shows_success or self._traits.has_goals or rewards.max() > idle
        return rewards > idle if is_informative else None

    def _compare(self, examples: Sequence[np.ndarray], file_idle: float | None, trial: Trial) -> None:
        """Refuse rewards of another kind than the task's. The trial is played only if the file gives cause."""
        in_file = np.concatenate(examples)
        idle = self.idle_reward
        if idle is not None and _are_among(in_file, idle, idle + 1).all():
            return
        if idle is None and (file_idle is None or len(in_file) <= _FEWEST_STEPS):
            return
        values, counts = np.unique(trial.rewards, return_counts=True)
        if not len(values):
            return
        if len(values) > _FEW_VALUES:
            if file_idle is not None and _are_among(trial.rewards, *np.unique(in_file)).mean() < 0.5:
                listed = np.unique(in_file).tolist()
                raise ValueError(f"its rewards are all of {listed}, and the task pays dense ones. {_ADVICE}")
            return
        idle = float(values[counts.argmax()])
        if file_idle is not None and idle in (0, -1) and _are_among(values, idle, idle + 1).all():
            self.idle_reward = idle
            self.shift = 0.0 if _are_among(in_file, idle, idle + 1).all() else idle - file_idle
            if not _are_among(in_file + self.shift, idle, idle + 1).all():
                self.shift = 0.0  # the file has a penalty that the trial did not meet
            return
        first_steps = np.array([rewards[0] for rewards in examples])
        on_the_way = np.concatenate([rewards[:-1] for rewards in examples])  # a last step may have a bonus
        is_shaped = len(np.unique(on_the_way)) > 3 * _FEW_VALUES and trial.ends_at_success(idle) is not None
        if is_shaped or _are_among(first_steps, *values).mean() < 0.5:
            paid = " and ".join(f"{value:g}" for value in values)
            raise ValueError(
                f"its rewards run from {in_file.min():.3g} to {in_file.max():.3g}, and the task has paid only "
                f"{paid} in {len(trial.rewards):,} steps like its own. {_ADVICE}"
            )


def _idle_reward_of(examples: Sequence[np.ndarray]) -> float | None:
    """Return the idle reward of a file with sparse rewards, or None if its rewards are of another kind."""
    rewards = np.concatenate(examples)
    if _are_among(rewards, 0, 1).all():
        return 0.0
    if not _are_among(rewards, -1, 0).all():
        return None
    # Episodes that start at 0 and later get -1 are penalised for a failure, and not paid for a success.
    return -1.0 if np.mean([episode[0] for episode in examples]) <= -0.5 else None


def _are_among(rewards: np.ndarray, *values: float) -> np.ndarray:
    return np.asarray(np.isclose(rewards[:, None], values, atol=1e-6).any(1))
