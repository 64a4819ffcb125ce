"""The `motion` features of a Meta-World observation."""

import numpy as np
from numpy.typing import NDArray

from mtsac.core.features import Features, Floats

# Parts of an observation.
_FRAME, _HAND, _OBJECT, _GOAL = slice(0, 18), slice(0, 3), slice(4, 7), slice(36, 39)
# Parts of the features.
_CHANGE = slice(18, 36)


class Motion(Features):
    size = 45
    uses_previous = True
    _previous: NDArray[np.float64] | None = None

    def derive(self, observation: NDArray[np.float64]) -> Floats:
        frame, hand, thing, goal = (observation[part] for part in (_FRAME, _HAND, _OBJECT, _GOAL))
        change = frame - (frame if self._previous is None else self._previous)
        self._previous = frame
        return np.concatenate((frame, change, goal, thing - hand, goal - thing), dtype=np.float32)

    def deviation_floor(self) -> Floats:
        floor = super().deviation_floor()
        floor[_CHANGE] = 0.005
        return floor
