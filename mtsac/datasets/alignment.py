"""Tests whether each action of a dataset explains the move after it, or the move before it.

Some recorders store the observation that a step returns beside that step's action. Every row is then off by one. The
test fits linear models of the move from one row to the next, and compares their errors:

- In a clean dataset the move follows from this row's action, or from an earlier one if the robot's actions are late.
  The next row's action adds little, because it has not been executed yet.
- In a shifted dataset the next row's action is the move's cause, and the earlier actions add little.

A policy reacts to what it sees, so in a clean dataset the next action can also give away the noise in a move. Such an
action follows from the next observation alone. The cause of a move does not: it takes both observations to tell it.
"""

import numpy as np

_LATEST = 4  # so many earlier actions are allowed to explain a move
_MOST_MEASUREMENTS = 64
_MOST_VALUES = 100_000  # the number of moves times the measurements and actions in each
_SPARE_ROWS = 20  # beyond the number of weights, for a fit to say anything
_NEGLIGIBLE = 1e-3  # an error below this share of the variance counts as none
_CLEAR = np.log(3)  # an input clearly matters if the squared error is three times as large without it


class Alignment:
    """Gathers a bounded number of moves from a dataset's episodes."""

    def __init__(self) -> None:
        self._observations: list[np.ndarray] = []  # by move: the row before its start, its start and its end
        self._actions: list[np.ndarray] = []  # by move: the earlier actions, its row's action and the next row's
        self._rows = 0

    def add(self, measurements: np.ndarray, actions: np.ndarray) -> None:
        """Add an episode. Row i of `measurements` is what its file has beside action i."""
        measurements = measurements[:, :_MOST_MEASUREMENTS]
        room = _MOST_VALUES // (measurements.shape[1] + actions.shape[1]) - self._rows
        starts = np.arange(_LATEST - 1, len(actions) - 1)[:room, None]
        if starts.size and measurements.size:
            self._observations.append(measurements[starts + np.arange(-1, 2)])
            self._actions.append(actions[starts + np.arange(1 - _LATEST, 2)])
            self._rows += len(starts)

    def is_off_by_one(self) -> bool:
        """Return whether the actions clearly explain the moves before them. Too few steps are no evidence."""
        if not self._rows:
            return False
        before, start, end = np.concatenate(self._observations).swapaxes(0, 1)
        actions = np.concatenate(self._actions)
        earlier_actions, next_action = actions[:, :-1].reshape(self._rows, -1), actions[:, -1]
        move = end - start
        past = start, start - before

        with_both = _log_errors(move, *past, earlier_actions, next_action)
        if with_both is None:
            return False
        need_for_next = _log_errors(move, *past, earlier_actions) - with_both
        need_for_earlier = _log_errors(move, *past, next_action) - with_both
        if not (need_for_next > need_for_earlier + _CLEAR).any() or (need_for_earlier > need_for_next + _CLEAR).any():
            return False
        as_reaction = _log_errors(next_action, end, earlier_actions)
        as_cause = _log_errors(next_action, end, earlier_actions, move, start - before)
        return as_cause is not None and bool((as_reaction - as_cause > _CLEAR).any())


def _log_errors(targets: np.ndarray, *inputs: np.ndarray) -> np.ndarray | None:
    """Fit each column of `targets` to the inputs. Return the logarithm of the share of its variance that is left.

    The error of a row is that of a fit without the row, so more inputs do not lower it by chance. Return None if there
    are too few rows.
    """
    basis, strengths, _ = np.linalg.svd(_standardised(np.hstack(inputs)), full_matrices=False)
    basis = basis[:, strengths > 1e-4 * strengths.max()]
    if len(targets) < 2 * basis.shape[1] + _SPARE_ROWS:
        return None
    targets = _standardised(targets)
    leverage = np.square(basis).sum(1, keepdims=True).clip(max=0.9)
    errors = (targets - basis @ (basis.T @ targets)) / (1 - leverage)
    return np.asarray(np.log(np.square(errors).mean(0) + _NEGLIGIBLE))


def _standardised(columns: np.ndarray) -> np.ndarray:
    """Centre and scale each column. One that varies only by rounding becomes zero."""
    spread = columns.std(0)
    return np.asarray((columns - columns.mean(0)) / np.where(spread > 1e-6, spread, np.inf))
