"""The spaces of a task list: those that all share, or else room for the widest."""

import logging
import math
from collections.abc import Mapping

import numpy as np
from gymnasium.spaces import Box, Discrete, flatdim
from msgspec.structs import replace

from mtsac.core.spec import Spaces, TaskActions
from mtsac.core.structure import describe
from mtsac.errors import InputError
from mtsac.suites.probe import Traits

log = logging.getLogger(__name__)

# People write "no bound" as the largest float, or as some round number far beyond any real action.
_AS_GOOD_AS_INFINITE, _WIDE = 1e15, 1e4


def shared_spaces(traits: Mapping[str, Traits]) -> Spaces:
    found = {name: spaces_of(name, one) for name, one in traits.items()}
    first_name, first = next(iter(found.items()))
    for name, spaces in found.items():
        if spaces.choices != first.choices:
            raise InputError(
                f"tasks '{first_name}' and '{name}' do not fit together: the first has {_actions(first)}, "
                f"the second {_actions(spaces)}. Train them in separate runs, or wrap them to match."
            )
    own = tuple(found.values())
    actions = tuple(spaces.tasks[0] for spaces in own)
    if all(replace(spaces, tasks=()) == replace(first, tasks=()) for spaces in own):
        return replace(first, tasks=actions)
    observation_size = max(math.prod(spaces.observation_shape) for spaces in own)
    action_size = max(math.prod(spaces.action_shape) for spaces in own)
    return Spaces((observation_size,), False, () if first.choices else (action_size,), first.choices, actions, own=own)


def _actions(spaces: Spaces) -> str:
    return f"{spaces.choices} discrete actions" if spaces.choices else "continuous actions"


def spaces_of(name: str, traits: Traits) -> Spaces:
    observations, actions = traits.observations, traits.actions
    try:
        structure = None if isinstance(observations, Box) else describe(observations)
    except TypeError as error:
        raise InputError(f"task '{name}': {error}. Wrap it so that they have a fixed size.") from None
    seen = (
        ((flatdim(observations),), False) if structure else (observations.shape or (), observations.dtype == np.uint8)
    )
    if isinstance(actions, Discrete):
        return Spaces(*seen, (), int(actions.n), (TaskActions(name, (float(actions.start),), (), "int64"),), structure)
    if not isinstance(actions, Box) or not np.issubdtype(actions.low.dtype, np.floating):
        raise InputError(f"task '{name}': actions in {actions} are not supported, only a float Box or Discrete.")
    low, high = _finite_bounds(name, actions)
    return Spaces(*seen, actions.shape, 0, (TaskActions(name, low, high, str(actions.dtype)),), structure)


def _finite_bounds(name: str, actions: Box) -> tuple[tuple[float, ...], tuple[float, ...]]:
    low, high = actions.low.astype(float).ravel(), actions.high.astype(float).ravel()
    has_low, has_high = np.abs(low) < _AS_GOOD_AS_INFINITE, np.abs(high) < _AS_GOOD_AS_INFINITE
    if not (has_low & has_high).all():
        low = np.where(has_low, low, np.where(has_high, high - 2, -1))
        high = np.where(has_high, high, low + 2)
        log.warning(f"task '{name}' has unbounded actions. The policy acts between {low} and {high}.")
    elif (width := (high - low).max()) > _WIDE:
        log.warning(
            f"the actions of task '{name}' span {width:.3g}, and the policy explores all of that. "
            "Narrow the bounds to the useful range."
        )
    return tuple(low.tolist()), tuple(high.tolist())
