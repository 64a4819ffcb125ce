"""Tests whether each action of a dataset explains the move after it, or the move before it.

Some recorders store the observation that a step returns beside that step's action. Every row is then off by one. The
test fits linear models of the move from one row to the next:

- In a clean dataset the move follows from this row's action, or from an earlier action if the robot is late. The next
  row's action adds little, because it has not been executed yet.
- In a shifted dataset the next row's action is the move's cause, and the earlier actions add little.

A policy reacts to what it sees, so the next action can give away a move in a clean dataset too. The test therefore
asks for more. A cause is something new, which the past does not predict. It takes both ends of the move to tell the
cause, while a reaction follows from the end alone. And a cause pushes the way of the move, while feedback opposes it.

The test errs on the side of the dataset. It finds nothing where actions are so smooth that a shift changes little.
"""

import numpy as np

_LATEST = 4  # so many earlier actions are allowed to explain a move
_MOST_MEASUREMENTS = 64
_MOST_VALUES = 100_000  # the number of moves, times the measurements and actions in each
_SPARE_MOVES = 20  # beyond four for each weight, for a fit to say anything
_TYPICAL_SHARE = 0.95  # of the moves. The others have the largest errors, as at contacts, and do not count.
_NEGLIGIBLE = 1e-3  # an error below this share of the variance counts as none
_NOTICEABLE, _CLEAR = 1.5, 2  # factors between two squared errors
_LEAST_CORRELATION = 0.3
# An action's *novelty* is the share of its variance that the past does not predict.
_PARTLY_NOISE, _LARGELY_NOISE = 0.15, 0.3
_LEAST_EVIDENCE = 0.3


class _TooFewMoves(Exception):
    """A fit would have nearly as many weights as there are moves."""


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
        try:
            return _is_next_action_the_cause(
                before, start, end, actions[:, :-1].reshape(self._rows, -1), actions[:, -1]
            )
        except _TooFewMoves:
            return False


def _is_next_action_the_cause(
    before: np.ndarray, start: np.ndarray, end: np.ndarray, earlier_actions: np.ndarray, next_action: np.ndarray
) -> bool:
    move = end - start
    state = start, start - before
    unexplained_move = _residuals(move, *state, earlier_actions)
    error_by_earlier = _error(unexplained_move)
    error_by_next = _error(_residuals(move, *state, next_action))
    error_by_both = _error(_residuals(move, *state, earlier_actions, next_action))
    follows_next = error_by_earlier > _NOTICEABLE * np.maximum(error_by_next, error_by_both)
    follows_earlier = error_by_next > _CLEAR * error_by_earlier
    if follows_earlier.any() or not follows_next.any():
        return False

    new_in_action = _residuals(next_action, *state, earlier_actions)
    correlations = _standardised(unexplained_move[:, follows_next]).T @ _standardised(new_in_action) / len(move)
    if correlations.max() < _LEAST_CORRELATION:
        return False
    novelty = _error(new_in_action) - _NEGLIGIBLE

    def action_error(*inputs: np.ndarray) -> np.ndarray:
        return _error(_residuals(next_action, *inputs))

    # How much better is the action told by the whole move than by its end alone?
    gain = action_error(end) / action_error(end, move) - 1
    # A slow arm's move also reflects earlier actions, which have to be known to tell the latest.
    gain_of_slow_arm = action_error(end, earlier_actions) / action_error(end, *state, earlier_actions) - 1
    gain = np.where(novelty > _PARTLY_NOISE, np.maximum(gain, gain_of_slow_arm), gain)
    # A predictable action is a policy's, which was chosen in the observation that predicts it best.
    is_reaction = (novelty < _LARGELY_NOISE) & (_CLEAR * action_error(end) < action_error(start))
    return bool(((gain * novelty > _LEAST_EVIDENCE) & ~is_reaction).any())


def _residuals(targets: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
    """Fit each column of `targets` to the inputs, and return the errors in units of the column's standard deviation.

    The errors are scaled up by what the fit gains by chance, so that fits with more inputs have no advantage.
    """
    basis, strengths, _ = np.linalg.svd(_standardised(np.hstack(inputs)), full_matrices=False)
    basis = basis[:, strengths > 1e-4 * strengths.max()]
    moves, weights = basis.shape
    if moves < 4 * weights + _SPARE_MOVES:
        raise _TooFewMoves
    targets = _standardised(targets)
    return np.asarray((targets - basis @ (basis.T @ targets)) * np.sqrt(moves / (moves - weights - 1)))


def _error(residuals: np.ndarray) -> np.ndarray:
    """Return each column's mean squared error over the typical moves."""
    squares = np.sort(np.square(residuals), axis=0)
    return np.asarray(squares[: int(_TYPICAL_SHARE * len(squares))].mean(0) + _NEGLIGIBLE)


def _standardised(columns: np.ndarray) -> np.ndarray:
    """Centre and scale each column. One that varies only by rounding becomes zero."""
    spread = columns.std(0)
    return np.asarray((columns - columns.mean(0)) / np.where(spread > 1e-6, spread, np.inf))
