"""Reads success flags and human corrections from a step's `info`, under the keys that common libraries use.

Every kind of task goes through here: single environments, batched simulators and hardware.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The keys of Meta-World, Gymnasium-Robotics, gym-hil and MyoSuite. The first key that is present counts.
SUCCESS_KEYS = "success", "is_success", "succeed", "solved"
OPERATOR_SUCCESS_KEY = "next.success"  # gym-hil's success button. False only says that nobody has pressed it.
CORRECTION_KEY = "intervene_action"  # HIL-SERL's key, which is present only while a person has taken over
# gym-hil and LeRobot give the action at every step. A person chose it only where the flag is true.
_TAKEOVER_FLAG = "is_intervention"
_TAKEOVER_ACTION = "teleop_action"
ACTION_KEYS = _TAKEOVER_ACTION, CORRECTION_KEY
NO_FLAG = -1  # in an array of success flags: this sub-environment did not report one

Info = Mapping[str, Any]
Mask = NDArray[np.bool_]
# Reads one key of a batch's `info`. It returns which sub-environments gave that key, and their values.
ReadColumn = Callable[[Info, str], tuple[Mask, NDArray[Any]]]


def read_success(info: Info, may_count: bool = True) -> bool | None:
    """Return whether a step is a success, or None if its `info` does not say.

    `may_count` is false for a step before the last, in a task that is scored at its last step.
    """
    if _has_flag(info, OPERATOR_SUCCESS_KEY):
        return may_count
    for key in SUCCESS_KEYS:
        if (value := info.get(key)) is not None:
            return _is_set(key, value) and may_count
    return None


def read_correction(info: Info) -> Any:
    """Return the action that was executed instead of the policy's, or None if nobody took over."""
    if (action := info.get(CORRECTION_KEY)) is not None:
        return action
    if not _has_flag(info, _TAKEOVER_FLAG):
        return None
    if (action := info.get(_TAKEOVER_ACTION)) is None:
        raise _takeover_without_action()
    return action


def read_batch_success(info: Info, num_envs: int, read: ReadColumn) -> NDArray[np.int8]:
    """Return the success flag of each sub-environment: 1, 0 or NO_FLAG. The rules are those of `read_success`."""
    flags = np.full(num_envs, NO_FLAG, np.int8)
    for key in reversed(SUCCESS_KEYS):  # so that an earlier key overwrites a later key
        if key in info:
            given, values = read(info, key)
            flags[given] = _are_set(key, values)
    if OPERATOR_SUCCESS_KEY in info:
        flags[_where_flag_is_set(info, OPERATOR_SUCCESS_KEY, read)] = 1
    return flags


def read_batch_corrections(info: Info, actions: NDArray[Any], read: ReadColumn) -> tuple[Mask, NDArray[Any]] | None:
    """Return the sub-environments in which somebody took over, and `actions` with their corrections written in.

    Return None if `info` has no key about takeovers. The rules are those of `read_correction`.
    """
    if CORRECTION_KEY not in info and _TAKEOVER_FLAG not in info:
        return None
    corrected = np.zeros(len(actions), bool)
    has_action = np.zeros(len(actions), bool)
    executed = actions.copy()
    if _TAKEOVER_FLAG in info:
        corrected |= _where_flag_is_set(info, _TAKEOVER_FLAG, read)
    for key in ACTION_KEYS:
        if key in info:
            given, values = read(info, key)
            executed[given] = values.reshape(-1, *actions.shape[1:])
            has_action |= given
            if key == CORRECTION_KEY:
                corrected |= given
    if (corrected & ~has_action).any():
        raise _takeover_without_action()
    return corrected, executed


def _where_flag_is_set(info: Info, key: str, read: ReadColumn) -> Mask:
    given, values = read(info, key)
    is_set = given.copy()
    is_set[given] = _are_set(key, values)
    return is_set


def _has_flag(info: Info, key: str) -> bool:
    return (value := info.get(key)) is not None and _is_set(key, value)


def _is_set(key: str, value: Any) -> bool:
    if isinstance(value, bool | np.bool_) or (isinstance(value, float) and value in (0, 1)):  # the fast, usual case
        return bool(value)
    return bool(_are_set(key, np.asarray(value.cpu() if hasattr(value, "cpu") else value)).item())


def _are_set(key: str, values: NDArray[Any]) -> Mask:
    """Convert flags to booleans. Refuse a probability, a count or a word, since its meaning would be a guess."""
    if values.dtype.kind not in "biuf" or ((values > 0) & (values != 1)).any():
        raise ValueError(
            f"info['{key}'] is {values.tolist()!r}, and must be True, False, 0 or 1. "
            "Wrap the task so that it gives such a flag, or keeps this value under another key."
        )
    return values.ravel() > 0


def _takeover_without_action() -> ValueError:
    return ValueError(
        f"info['{_TAKEOVER_FLAG}'] reports a takeover, and not the action that was executed. "
        f"Give that as info['{_TAKEOVER_ACTION}']."
    )
