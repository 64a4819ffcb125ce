"""Finds the useful actions of a task whose bounds are far wider than those, as they often are."""

import math
from collections.abc import Callable
from contextlib import closing

import numpy as np
from gymnasium.spaces import Box

from mtsac.envs.env import Environment
from mtsac.envs.probe import TaskTraits, play, same
from mtsac.errors import NOT_FAULTS, InputError
from mtsac.settings.schema import Bound

_USUAL_WIDTH = 10.0  # up to which bounds are taken as they are
_WIDEST = 200.0  # past which they are not taken on trust
_FARTHEST = 1e6  # that is tried
_PUSHES = 1, -1, -1, 1, 1  # so that an action meets the states at both ends


def useful_range(name: str, traits: TaskTraits, make: Callable[[], Environment]) -> tuple[Bound, Bound] | None:
    """Where the task clips its actions, if that is far inside its bounds. None if the bounds will do."""
    if not isinstance(space := traits.actions, Box):
        return None
    low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
    if not (wide := np.flatnonzero(high - low > _USUAL_WIDTH).tolist()):
        return None
    narrowed = False
    with closing(make()) as env:
        for index in wide if traits.repeatable and not traits.keeps_state else ():
            if (limit := _saturation(env, space, index)) is not None:
                low[index], high[index], narrowed = max(low[index], -limit), min(high[index], limit), True
    if not narrowed and (high - low).max() <= _WIDEST:
        return None
    if (high - low).max() > _WIDEST:
        index = (high - low).argmax()
        raise InputError(
            f"task '{name}' takes actions from {low[index]:.3g} to {high[index]:.3g}, and a policy explores all of its "
            "range. Say which is useful, as in 'action_range: [-1, 1]' in the task's entry. It may be the whole."
        )
    return tuple(low.tolist()), tuple(high.tolist())


def _saturation(env: Environment, space: Box, index: int) -> float | None:
    """The size from which one dimension moves the task no further, if that is a small part of its bounds."""
    low, high = float(space.low.flat[index]), float(space.high.flat[index])

    def episode(size: float) -> list[np.ndarray]:
        actions = [np.clip(np.zeros_like(space.low), space.low, space.high) for _ in _PUSHES]
        for action, sign in zip(actions, _PUSHES, strict=True):
            action.flat[index] = np.clip(sign * size, low, high)
        return play(env, actions)

    def is_saturated(size: float) -> bool:
        found = episode(size)
        if len(found) != len(extreme):
            return False
        # A larger action may cost more, but must not gain.
        no_gain = all(one[-1] >= other[-1] for one, other in zip(found[1:], extreme[1:], strict=True))
        return no_gain and same([step[:-1] for step in found[1:]], [step[:-1] for step in extreme[1:]])

    try:
        extreme = episode(bound := min(max(-low, high), _FARTHEST))
        least, most = bound * 1e-9, bound / 4
        if low > 0 or high < 0 or is_saturated(0.0) or not is_saturated(most):
            return None
        while most / least > 1.002:
            middle = math.sqrt(least * most)
            least, most = (least, middle) if is_saturated(middle) else (middle, most)
    except NOT_FAULTS:
        raise
    except Exception:  # it does not take such actions
        return None
    return float(f"{most:.2g}")
