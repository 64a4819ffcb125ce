"""Finds out whether a task's observation hides part of its state, from some of the task's steps.

A small model predicts how each number will change, from the latest observation and action. If the observation is the
whole state, adding the steps before cannot help much. If it lacks velocities, or actions are late, it helps a lot.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_EARLIER_STEPS = 3
_MIN_ROWS = 500
_RANDOM_FEATURES = 200
_POORLY = 0.5  # of a change's variance, so much is left unexplained by the latest step
_FAR_BETTER = 4  # times less is left with the earlier steps


class Stretch(NamedTuple):
    """Consecutive decisions of one episode. `numbers` has one more row than `actions`."""

    numbers: np.ndarray
    actions: np.ndarray


def earlier_steps_help(stretches: Iterable[Stretch], seen: int) -> bool:
    """Return whether earlier steps predict most of the first `seen` numbers far better than the latest step does."""
    examples = [
        _examples(numbers[:, :seen], actions) for numbers, actions in stretches if len(actions) > _EARLIER_STEPS
    ]
    if sum(len(changes) for *_, changes in examples) < _MIN_ROWS:
        return False
    latest, earlier, changes = (_standardised(np.concatenate(column)) for column in zip(*examples, strict=True))
    if not changes.size:
        return False
    # Without these, earlier steps would help in any task whose motion is not linear.
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(latest.shape[1], _RANDOM_FEATURES)) / np.sqrt(latest.shape[1])
    latest = np.column_stack([latest, np.cos(latest @ weights + rng.uniform(0, 2 * np.pi, _RANDOM_FEATURES))])
    alone, with_earlier = _unexplained(latest, changes), _unexplained(np.column_stack([latest, earlier]), changes)
    return bool(np.mean((alone > _POORLY) & (alone > _FAR_BETTER * with_earlier)) > 0.5)


def _examples(numbers: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return for each decision: its observation and action, the changes and actions before it, and the next change."""
    changes = np.diff(numbers.astype(float), axis=0)
    steps = np.column_stack([changes, actions])
    earlier = np.column_stack([steps[_EARLIER_STEPS - lag : -lag] for lag in range(1, _EARLIER_STEPS + 1)])
    return np.column_stack([numbers[:-1], actions])[_EARLIER_STEPS:], earlier, changes[_EARLIER_STEPS:]


def _standardised(columns: np.ndarray) -> np.ndarray:
    """Give each column a mean of 0 and a variance of 1. Drop those that are constant."""
    columns = columns[:, columns.std(0) > 1e-9 * (1 + np.abs(columns).max(0))]
    return np.asarray((columns - columns.mean(0)) / columns.std(0))


def _unexplained(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Fit a ridge regression to every other row, and return each target's mean squared error on the rest."""
    fitted = inputs[::2]
    weights = np.linalg.solve(fitted.T @ fitted + 1e-3 * len(fitted) * np.eye(inputs.shape[1]), fitted.T @ targets[::2])
    return np.asarray(np.square(inputs[1::2] @ weights - targets[1::2]).mean(0))
