"""Checks a dataset's units, control rate and episode lengths against its task.

Each check raises a ValueError that names the setting which settles it.
"""

import math
from collections.abc import Sequence

import numpy as np

from mtsac.datasets.observation_keys import number_keys
from mtsac.datasets.trial import Trial
from mtsac.envs.probe import TaskTraits
from mtsac.spaces.action_tree import ActionTree
from mtsac.spaces.structure import boxes_in
from mtsac.spaces.task_spaces import Spaces

_ACTION_MARGIN = 0.125  # of the range. Actions up to this far beyond a bound are clipped.
_TINY_ACTIONS = 0.03  # of half the range. Actions that all stay within this are in other units.
_OBSERVATION_MARGIN = 0.5  # of the range
_OTHER_UNITS = 15  # a factor between two magnitudes. Degrees are 57 times radians, and centimetres 100 times metres.
_RATE_TOLERANCE = 0.05
_CONVERT = "Convert them to the task's units with `map`, or take them as they are with `accept: [units]`"


def check_choices(actions: np.ndarray, tree: ActionTree) -> None:
    """Refuse a choice of an option that the task does not have."""
    steps, columns = np.nonzero(tree.is_choice & (actions != actions.clip(tree.low, tree.high).round()))
    if len(steps):
        step, column = steps[0], columns[0]
        raise ValueError(
            f"its action at step {step} is {actions[step, column]:g}, and the task's are the whole numbers from "
            f"{tree.low[column]:g} to {tree.high[column]:g}. Convert them with `map`"
        )


def check_action_bounds(actions: np.ndarray, tree: ActionTree, traits: TaskTraits) -> None:
    """Refuse actions far past the task's own bounds. `tree` has the policy's bounds, which may be narrower."""
    own = ActionTree.of(traits.actions)
    low, high, margin = own.low, own.high, _ACTION_MARGIN * (tree.high - tree.low)
    if len(steps := np.flatnonzero(((actions < low - margin) | (actions > high + margin)).any(1))):
        raise ValueError(
            f"its action at step {steps[0]} is {actions[steps[0]].round(3).tolist()}, and the task's run from "
            f"{low.round(3).tolist()} to {high.round(3).tolist()}. {_CONVERT}, which clips them"
        )


def check_action_size(largest: np.ndarray, trial: Trial | None) -> None:
    """Refuse actions that are all tiny, unless they move the simulator as far as they move the file's observations.

    `largest` is the largest action in each dimension, on a scale where the bounds are -1 and 1.
    """
    used = largest[largest > 0]
    if 2 * np.count_nonzero(used < _TINY_ACTIONS) > len(used) and (trial is None or trial.moves_less_than_examples()):
        raise ValueError(
            f"most of its actions use under {_TINY_ACTIONS:.0%} of the task's range, so they seem to be in other "
            f"units. {_CONVERT}"
        )


class ObservationCheck:
    """Compares a file's measurements with the task's declared bounds, and with what a simulated task really gives."""

    def __init__(self, spaces: Spaces, traits: TaskTraits, trial: Trial | None) -> None:
        self._trial = trial
        boxes = dict(boxes_in(traits.observations))
        self._names: list[str] = []
        lows: list[np.ndarray] = [np.zeros(0)]
        highs: list[np.ndarray] = [np.zeros(0)]
        for name, key in number_keys(spaces).items():
            self._names += [f"{name}[{index}]" for index in range(key.size)]
            box = boxes.get(key.path)
            lows.append(np.zeros(key.size) if box is None else box.low.ravel())
            highs.append(np.ones(key.size) if box is None else box.high.ravel())
        self._low, self._high = (np.concatenate(ends).clip(-1e30, 1e30) for ends in (lows, highs))

    def check_bounds(self, measurements: np.ndarray) -> None:
        """Refuse an episode that goes far beyond the bounds, unless the task does not keep to those either."""
        width = self._high - self._low
        margin = np.where(width > 0, _OBSERVATION_MARGIN * width, np.inf)
        is_outside = (measurements < self._low - margin) | (measurements > self._high + margin)
        if is_outside.any() and self._trial:
            real = self._trial.measurements
            keeps_bounds = ((real >= self._low - 0.01 * width) & (real <= self._high + 0.01 * width)).all(0)
            is_outside &= keeps_bounds & (np.abs(measurements) > 3 * np.abs(real).max(0))
        if is_outside.any():
            step, index = np.argwhere(is_outside)[0]
            raise ValueError(
                f"its observations lie far outside the task's bounds: {self._names[index]} is "
                f"{measurements[step, index]:.4g} at step {step}, and the task's run from {self._low[index]:.4g} to "
                f"{self._high[index]:.4g}. {_CONVERT}"
            )

    def check_magnitudes(self, episodes: Sequence[np.ndarray]) -> None:
        """Refuse measurements whose first values are many times larger or smaller than the simulator's."""
        if not (self._trial and self._names):
            return
        in_file = np.median(np.abs([measurements[0] for measurements in episodes]), axis=0)
        starts = np.abs(self._trial.starts)
        in_task = starts.max(0)
        if (is_larger := (in_file > _OTHER_UNITS * in_task) & (in_task > 0.01)).any():
            is_larger &= in_file > 5 * np.abs(self._trial.measurements).max(0)  # a recording may start on the way
        largest = np.abs(np.concatenate(episodes)).max(0)
        is_steady = (starts.min(0) > 0.5 * in_task) & (in_task > 0.01)
        is_smaller = is_steady & (in_file > 0) & (_OTHER_UNITS * largest < starts.min(0))
        if len(indices := np.flatnonzero(is_larger | is_smaller)):
            index = indices[0]
            raise ValueError(
                f"its observations seem to be in other units: {self._names[index]} starts at a magnitude of about "
                f"{in_file[index]:.3g}, and in the task at up to {in_task[index]:.3g}. {_CONVERT}"
            )


def check_rate(fps: float, task_rates: Sequence[float]) -> None:
    if task_rates and not any(math.isclose(fps, rate, rel_tol=_RATE_TOLERANCE) for rate in task_rates):
        raise ValueError(
            f"it was recorded at {fps:g} fps, and the task runs at {task_rates[0]:g} steps a second. Resample it "
            "with a `map` that sets info['fps'], or say that the rates are really the same with `accept: [rate]`"
        )


def check_length(steps: int, limit: int | None) -> None:
    """Refuse an episode beyond the time limit. One more row is allowed, for a recorder that stores the last state."""
    if limit and steps > limit + 1:
        raise ValueError(
            f"it has {steps:,} steps, which is longer than the task's time limit of {limit:,}. If it is several "
            "episodes, mark their starts in a column 'episode_starts'. Otherwise raise the task's limit, cut or "
            "thin the episodes with `map`, or take them as they are with `accept: [length]`"
        )
