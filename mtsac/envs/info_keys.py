"""Reads success and takeovers from a step's `info`, under the keys that the field uses.

Every kind of task goes through here: single environments, batched simulators and hardware.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The first of these that is present counts. They are Meta-World's, Gymnasium-Robotics', gym-hil's and MyoSuite's.
SUCCESS_KEYS = "success", "is_success", "succeed", "solved"
OPERATOR_SUCCESS_KEY = "next.success"  # gym-hil's success button. False only says that nobody has pressed it.
CORRECTION_KEY = "intervene_action"  # HIL-SERL's, which is there only during a takeover
# gym-hil and LeRobot give the action at every step. A person chose it only where the flag is true.
_TAKEOVER_FLAG, _TAKEOVER_ACTION = "is_intervention", "teleop_action"
NO_FLAG = -1

Info = Mapping[str, Any]
Mask = NDArray[np.bool_]
# Of a batch's `info`: for a key, which members have given it, and the values of those members.
ReadColumn = Callable[[Info, str], tuple[Mask, NDArray[Any]]]


def read_success(info: Info, may_count: bool = True) -> bool | None:
    """Return whether a step is a success, or None if it does not say.

    `may_count` is false for a step before the last, in a task that is scored at its last step.
    """
    if _has_flag(info, OPERATOR_SUCCESS_KEY):
        return may_count
    for key in SUCCESS_KEYS:
        if (value := info.get(key)) is not None:
            return _is_set(key, value) and may_count
    return None


def read_correction(info: Info) -> NDArray[Any] | None:
    """Return the action that was executed in the place of the policy's, if somebody took over."""
    if (action := info.get(CORRECTION_KEY)) is not None:
        return np.array(action)
    if not _has_flag(info, _TAKEOVER_FLAG):
        return None
    if (action := info.get(_TAKEOVER_ACTION)) is None:
        raise _takeover_without_action()
    return np.array(action)


def read_batch_success(info: Info, members: int, read: ReadColumn) -> NDArray[np.int8]:
    """Do as `read_success` for each member of a batch. Return 1, 0 or NO_FLAG for each."""
    flags = np.full(members, NO_FLAG, np.int8)
    for key in reversed(SUCCESS_KEYS):
        if key in info:
            given, values = read(info, key)
            flags[given] = _are_set(key, values)
    if OPERATOR_SUCCESS_KEY in info:
        flags[_members_with_flag(info, OPERATOR_SUCCESS_KEY, read)] = 1
    return flags


def read_batch_corrections(info: Info, actions: NDArray[Any], read: ReadColumn) -> tuple[Mask, NDArray[Any]] | None:
    """Do as `read_correction` for each member of a batch. Return who was helped, and all executed actions."""
    if CORRECTION_KEY not in info and _TAKEOVER_FLAG not in info:
        return None
    helped, known = np.zeros((2, len(actions)), bool)
    executed = actions.copy()
    if _TAKEOVER_FLAG in info:
        helped = _members_with_flag(info, _TAKEOVER_FLAG, read)
    for key in (_TAKEOVER_ACTION, CORRECTION_KEY):
        if key in info:
            given, values = read(info, key)
            executed[given], known = values.reshape(-1, *actions.shape[1:]), known | given
            helped = helped | (given & (key == CORRECTION_KEY))
    if (helped & ~known).any():
        raise _takeover_without_action()
    return helped, executed


def _members_with_flag(info: Info, key: str, read: ReadColumn) -> Mask:
    given, values = read(info, key)
    members = given.copy()
    members[given] = _are_set(key, values)
    return members


def _has_flag(info: Info, key: str) -> bool:
    return (value := info.get(key)) is not None and _is_set(key, value)


def _is_set(key: str, value: Any) -> bool:
    if isinstance(value, bool | np.bool_) or (isinstance(value, float) and value in (0, 1)):  # which is quick
        return bool(value)
    return bool(_are_set(key, np.asarray(value.cpu() if hasattr(value, "cpu") else value)).item())


def _are_set(key: str, values: NDArray[Any]) -> Mask:
    """Read flags. A probability, a count or a word is refused, since it is anybody's guess what it means."""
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
