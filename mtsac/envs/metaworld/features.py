"""The `motion` features of a Meta-World observation."""

import numpy as np
from numpy.typing import NDArray

from mtsac.envs.metaworld.names import STATE_SIZE
from mtsac.spaces.features import Features, Floats

# Columns of Meta-World's state. The frame is the hand and both objects, as they are now.
_FRAME, _HAND, _OBJECT, _GOAL = slice(0, 18), slice(0, 3), slice(4, 7), slice(36, 39)
# Columns of the features.
_CHANGE = slice(18, 36)


class Motion(Features):
    """The frame, its change since the last decision, the goal, and the vectors from hand to object to goal.

    Any other observation key, such as the hand alone, gets just its values and their change.
    """

    uses_previous = True

    @property
    def size(self) -> int:
        return 45 if self.width == STATE_SIZE else 2 * self.width

    def derive(self, current: NDArray[np.float64], previous: NDArray[np.float64]) -> NDArray[np.float64]:
        change = current - previous
        if self.width != STATE_SIZE:
            return np.concatenate((current, change), axis=1)
        hand, thing, goal = current[:, _HAND], current[:, _OBJECT], current[:, _GOAL]
        return np.concatenate((current[:, _FRAME], change[:, _FRAME], goal, thing - hand, goal - thing), axis=1)

    def deviation_floor(self) -> Floats:
        floor = super().deviation_floor()
        floor[_CHANGE if self.width == STATE_SIZE else slice(self.width, None)] = 0.005
        return floor
