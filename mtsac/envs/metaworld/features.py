"""The `motion` features of a Meta-World observation."""

import numpy as np
from numpy.typing import NDArray

from mtsac.envs.metaworld.names import STATE_SIZE
from mtsac.spaces.features import Features, Floats

# Parts of an observation.
_FRAME, _HAND, _OBJECT, _GOAL = slice(0, 18), slice(0, 3), slice(4, 7), slice(36, 39)
# Parts of the features.
_CHANGE = slice(18, 36)


class Motion(Features):
    """A part that is not the state, such as the hand, gets only its change."""

    uses_previous = True
    _previous: NDArray[np.float64] | None = None

    @property
    def size(self) -> int:
        return 45 if self._width == STATE_SIZE else 2 * self._width

    def derive(self, observation: NDArray[np.float64]) -> Floats:
        is_state = self._width == STATE_SIZE
        frame = observation[_FRAME] if is_state else observation.ravel()
        change = frame - (frame if self._previous is None else self._previous)
        self._previous = frame
        if not is_state:
            return np.concatenate((frame, change), dtype=np.float32)
        hand, thing, goal = (observation[part] for part in (_HAND, _OBJECT, _GOAL))
        return np.concatenate((frame, change, goal, thing - hand, goal - thing), dtype=np.float32)

    def deviation_floor(self) -> Floats:
        floor = super().deviation_floor()
        floor[_CHANGE if self._width == STATE_SIZE else slice(self._width, None)] = 0.005
        return floor
