"""The spaces that a task list shares, and the refusal of lists that share none."""

import logging
from collections.abc import Mapping

import numpy as np
from gymnasium.spaces import Box, Discrete

from mtsac.core.spec import Spaces, TaskActions
from mtsac.errors import InputError
from mtsac.suites.probe import Traits

log = logging.getLogger(__name__)

# People write "no bound" as the largest float, or as some round number far beyond any real action.
_AS_GOOD_AS_INFINITE, _WIDE = 1e15, 1e4


def shared_spaces(traits: Mapping[str, Traits]) -> Spaces:
    found = {name: spaces_of(name, one) for name, one in traits.items()}
    first_name, first = next(iter(found.items()))
    for name, spaces in found.items():
        if _outline(spaces) != _outline(first):
            raise InputError(
                f"tasks '{first_name}' and '{name}' do not fit together: the first has {_outline(first)}, "
                f"the second {_outline(spaces)}. Train them in separate runs, or wrap them to match."
            )
    actions = tuple(spaces.tasks[0] for spaces in found.values())
    return Spaces(first.observation_shape, first.observation_bytes, first.action_shape, first.choices, actions)


def _outline(spaces: Spaces) -> str:
    actions = f"{spaces.choices} discrete actions" if spaces.choices else f"actions of shape {spaces.action_shape}"
    return (
        f"{'uint8 ' if spaces.observation_bytes else ''}observations of shape {spaces.observation_shape} and {actions}"
    )


def spaces_of(name: str, traits: Traits) -> Spaces:
    observations, actions = traits.observations, traits.actions
    if not isinstance(observations, Box):
        raise InputError(
            f"task '{name}': {type(observations).__name__} observations are not supported, only Box. "
            "Wrap it in gymnasium.wrappers.FlattenObservation."
        )
    seen = (observations.shape, observations.dtype == np.uint8)
    if isinstance(actions, Discrete):
        return Spaces(*seen, (), int(actions.n), (TaskActions(name, (float(actions.start),), (), "int64"),))
    if not isinstance(actions, Box) or not np.issubdtype(actions.low.dtype, np.floating):
        raise InputError(f"task '{name}': actions in {actions} are not supported, only a float Box or Discrete.")
    low, high = _finite_bounds(name, actions)
    return Spaces(*seen, actions.shape, 0, (TaskActions(name, low, high, str(actions.dtype)),))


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
