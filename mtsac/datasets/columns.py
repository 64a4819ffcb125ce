"""Makes an episode from the columns of its file, with no task at hand.

Every format's reader gives columns under the file's own names. This module knows what the usual names mean.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from mtsac.envs.info_keys import OPERATOR_SUCCESS_KEY, SUCCESS_KEYS
from mtsac.records.episode import Episode
from mtsac.spaces import trees
from mtsac.spaces.action_tree import join_parts

Observed = Literal["before", "after"]
Keys = Mapping[str, Sequence[str]]  # for each role or observation key: the columns that are joined to give it
WHOLE = ""  # the name of an observation that is one array

_ALL_ROWS = slice(None)
_SMALLEST_GREY_IMAGE = 32  # pixels on each side


def _wherever_kept(*names: str) -> tuple[str, ...]:
    """List the columns under which recorders keep these entries of a step's `info`."""
    prefixes = "", "next.", "infos/", "info/", "info.", "complementary_info."
    return tuple(prefix + name for name in names for prefix in prefixes)


# The usual columns for each role. The first that a file has counts.
USUAL_KEYS = {
    "actions": ("actions", "action"),
    "base_actions": ("base_actions", *_wherever_kept("base_action")),
    "rewards": ("rewards", "reward", "next.reward"),
    "terminated": ("terminated", "terminations", "is_terminal", "next.terminated"),
    "expert": ("expert", *_wherever_kept("intervention", "is_intervention")),
    "success": (*_wherever_kept(*SUCCESS_KEYS), OPERATOR_SUCCESS_KEY),
}
# These flags say that an episode is over, and not whether its task or a time limit has ended it.
DONE_KEYS = "dones", "done", "terminals", "next.done"
TIME_OUT_KEYS = "timeouts", "truncated", "truncations", "next.truncated"
_ACTION_PREFIXES = "actions/", "action/", "action."
_WHOLE_OBSERVATIONS = "observations", "observation", "obs"
_OBSERVATION_PREFIXES = "observations/", "observation/", "obs/", "observation.images.", "observation."


class Column(NamedTuple):
    """An array in a file, with a row for each step. Nothing is read or decoded until `read` is called."""

    shape: tuple[int, ...]
    read: Callable[[slice], np.ndarray]
    is_numeric: bool = True

    @classmethod
    def of(cls, values: Any) -> "Column":
        """Make a column from values that are in memory."""
        array = np.atleast_1d(values)
        return cls(array.shape, array.__getitem__, array.dtype.kind in "biuf")

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def is_image(self) -> bool:
        return len(self.shape) > 3 or (len(self.shape) == 3 and min(self.shape[1:]) >= _SMALLEST_GREY_IMAGE)

    def between(self, start: int, stop: int) -> "Column":
        """Return some of the rows as a column."""

        def read(rows: slice) -> np.ndarray:
            wanted = range(start, stop)[rows]
            return self.read(slice(wanted.start, wanted.stop))

        return Column((stop - start, *self.shape[1:]), read, self.is_numeric)


Columns = dict[str, Column]


class Contents(NamedTuple):
    """What a file holds of one episode. The columns can be read while the file is open."""

    columns: Columns
    info: Mapping[str, Any] = {}
    # The recorder ends an episode only when the environment is done, and never because a person stops it.
    runs_until_done: bool = False


class FileEpisode(NamedTuple):
    """An episode as its file has it, with the file's statements that an `Episode` has no field for."""

    episode: Episode
    success_flags: np.ndarray | None  # for each step, if the file has them
    states_termination: bool  # the file tells a termination from a time limit
    done_after: int | None  # the number of steps after which the file first marks the episode as terminated or done
    runs_until_done: bool  # its last step was the environment's last


def find_role(columns: Columns, role: str) -> list[str]:
    """Return the file's usual column for a role, in a list that is empty if the file has none."""
    found = [key for key in USUAL_KEYS[role] if key in columns]
    if role == "terminated" and not found and any(key in columns for key in TIME_OUT_KEYS):
        found = ["terminals"] if "terminals" in columns else []  # as in D4RL, which marks time limits apart
    return found[:1]


def count_rows(columns: Columns) -> int:
    """Count the actions of a file. If they have an unusual name, take the most frequent length of a column."""
    if keys := find_role(columns, "actions"):
        return columns[keys[0]].shape[0]
    lengths = [column.shape[0] for column in columns.values()]
    return max(sorted(set(lengths), reverse=True), key=lengths.count, default=0)


def name_observations(columns: Columns) -> dict[str, list[str]]:
    """Give each observation column its short name: "observation.images.wrist" is "wrist"."""
    numeric = [key for key, column in columns.items() if column.is_numeric]
    named: dict[str, list[str]] = {}
    for key in numeric:
        prefix = next((prefix for prefix in _OBSERVATION_PREFIXES if key.startswith(prefix)), None)
        if prefix:
            short = key.removeprefix(prefix)
            named[key if short in named else short] = [key]
    whole = [key for key in _WHOLE_OBSERVATIONS if key in numeric][:1]
    if whole:
        return named | {whole[0]: whole} if named else {WHOLE: whole}
    return named


def find_column(columns: Columns, key: str) -> str | None:
    """Return the full name of the column that has this full or short name."""
    short = key.removeprefix("observations/")  # as `mtsac episodes` shows it, whatever the file's own prefix is
    spellings = [prefix + short for prefix in _OBSERVATION_PREFIXES] + [key]
    return next((spelling for spelling in spellings if spelling in columns), None)


def require_column(columns: Columns, key: str) -> str:
    """Return the full name of a column that the user has named, and refuse a name that the file lacks."""
    name = key if key in columns else find_column(columns, key)
    if name is None:
        raise ValueError(f"it has no key '{key}'. It has {_list_columns(columns)}")
    return name


def next_column(columns: Columns, key: str) -> str | None:
    """Return the column that holds, in each row, what the column `key` holds one step later."""
    return next((later for later in (f"next_{key}", f"next.{key}") if later in columns), None)


def missing_key(columns: Columns, name: str, size: str = "") -> ValueError:
    advice = f"Say which, as in keys: {{{name}: KEY}}, or {{{name}: [KEY, KEY]}} to join several"
    advice += ". If no column holds it, compute it with `map`"
    return ValueError(f"it has no key for '{name}'{size}. It has {_list_columns(columns)}. {advice}")


def nested(arrays: Mapping[str, np.ndarray]) -> Any:
    """Turn arrays by names such as "agent/qpos" into an observation."""
    if WHOLE in arrays:
        return arrays[WHOLE]
    tree: dict[str, Any] = {}
    for name, array in arrays.items():
        *parents, last = name.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = array
    return tree


def nested_actions(arrays: Mapping[str, np.ndarray]) -> Any:
    """Do as `nested` does. Names that count from 0, such as "0" or Minari's "_index_0", are a Tuple's entries."""

    def with_tuples(tree: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        parts = {key.removeprefix("_index_"): with_tuples(value) for key, value in tree.items()}
        indices = list(map(str, range(len(parts))))
        return tuple(map(parts.get, indices)) if parts.keys() == set(indices) else parts

    return with_tuples(nested(arrays))


def columns_of(value: Any, name: str = "") -> Columns:
    """Turn nested dicts and tuples of arrays into columns with names such as "observations/agent/qpos"."""
    if not isinstance(value, Mapping | tuple):
        return {} if value is None else {name: Column.of(value)}
    columns: Columns = {}
    for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
        columns |= columns_of(inner, f"{name}/{key}".lstrip("/"))
    return columns


def read_episode(
    contents: Contents, task: str, observations: Keys, roles: Keys | None, observed: Observed, success: bool | None
) -> FileEpisode:
    """Read an episode from its columns. A ValueError says what cannot be right.

    `roles` is the user's choice of columns, and is None if no task is at hand. `success` is the episode's label.
    """
    columns = contents.columns
    keys = {role: find_role(columns, role) for role in USUAL_KEYS} | dict(roles or {})
    actions = _read_actions(columns, keys["actions"])
    first = int(observed == "after")  # nothing says in which state the first action was taken
    rows = len(join_parts(actions))
    if rows <= first or not join_parts(actions).size:
        raise ValueError("it has no steps")

    def by_step(role: str, names: Sequence[str]) -> np.ndarray | None:
        return _read_by_step(columns, names[0], role, rows)[first:] if names else None

    rewards, flags, terminated, expert = (
        by_step(role, keys[role]) for role in ("rewards", "success", "terminated", "expert")
    )
    done = terminated
    if terminated is None and "terminated" not in (roles or {}):
        done = by_step("done", [key for key in DONE_KEYS if key in columns])
    if "success" in (roles or {}):
        success = None
    if success is not None and flags is not None and success != flags.any():
        flags = None  # a label for the whole episode is the later word
    if flags is not None:
        success = bool(flags.any())
        if len(read_joined(columns, keys["success"][:1])) == 1:  # it says whether, and not at which step
            flags = None
    arrays, has_last_observation = _read_observations(columns, observations, rows, observed)
    facts = {"has_rewards": rewards is not None, "has_last_observation": has_last_observation}
    episode = Episode(
        task=task,
        observations=nested(arrays),
        actions=trees.take_rows(actions, slice(first, None)),
        base_actions=read_joined(columns, keys["base_actions"])[first - rows :] if keys["base_actions"] else None,
        rewards=np.zeros(rows - first) if rewards is None else rewards,
        terminated=terminated is not None and bool(terminated.any()),
        success=success,
        expert=np.full(rows - first, success is not False) if expert is None else expert,
        info={**contents.info, **facts, "says_who_acted": expert is not None},
    )
    done_after = int(done.argmax()) + 1 if done is not None and done.any() else None
    return FileEpisode(episode, flags, terminated is not None, done_after, contents.runs_until_done)


def _read_actions(columns: Columns, keys: Sequence[str]) -> Any:
    """Read the actions. Where the file has a column for each of their parts, return a dict or a tuple of those."""
    if keys:
        return read_joined(columns, keys)
    parts = {key.removeprefix(prefix): key for prefix in _ACTION_PREFIXES for key in columns if key.startswith(prefix)}
    if not parts:
        raise missing_key(columns, "actions")
    return nested_actions({name: read_joined(columns, [key]) for name, key in parts.items()})


def read_joined(columns: Columns, keys: Sequence[str], rows: slice = _ALL_ROWS) -> np.ndarray:
    """Read one column as it is, or several side by side."""
    arrays = []
    for key in keys:
        name = require_column(columns, key)
        if not columns[name].is_numeric:
            raise ValueError(f"'{name}' holds no plain numbers. Text is not read, and nothing is ever unpickled")
        arrays.append(columns[name].read(rows))
    if len(arrays) == 1:
        return arrays[0]
    if len(set(map(len, arrays))) > 1:
        raise ValueError(f"{' and '.join(keys)} have unlike lengths: {list(map(len, arrays))}")
    return np.concatenate([array.reshape(len(array), math.prod(array.shape[1:])) for array in arrays], axis=1)


def _read_by_step(columns: Columns, key: str, role: str, steps: int) -> np.ndarray:
    """Read a reward or a flag for each step. A first value that belongs to the reset is left out."""
    values = read_joined(columns, [key]).astype(float).ravel()
    if len(values) == 1 and role == "expert":
        values = values.repeat(steps)
    elif len(values) == 1 and role != "rewards":  # one flag for the whole episode is that of its last step
        values = np.append(np.zeros(steps - 1), values)
    if len(values) not in (steps, steps + 1):
        raise ValueError(f"'{key}' has {len(values)} values for {steps} actions")
    values = values[-steps:]
    if role == "rewards":
        return values
    if len(others := values[(values != 0) & (values != 1)]) and role != "done":
        raise ValueError(
            f"'{key}' holds {others[0]:g}, and a flag must be true or false. "
            f"Name another column, or none, as in keys: {{{role}: []}}"
        )
    return values > 0


def _read_observations(
    columns: Columns, keys: Keys, steps: int, observed: Observed
) -> tuple[dict[str, np.ndarray], bool]:
    """Read each observation key with one more row than there are steps. Also return whether that last row is real."""
    arrays, has_last = {}, True
    for name, joined in keys.items():
        values = read_joined(columns, joined)
        if len(values) not in (steps, steps + 1):
            raise ValueError(
                f"'{joined[0]}' has {len(values)} observations for {steps} actions, and needs as many or one more"
            )
        if observed == "after":
            values = values[:steps]
        elif len(values) == steps:
            full_names = (key if key in columns else find_column(columns, key) for key in joined)
            later = [found for key in full_names if (found := next_column(columns, str(key)))]
            is_stated = len(later) == len(joined)
            last = read_joined(columns, later, slice(steps - 1, steps)) if is_stated else values[-1:]
            values = np.concatenate([values, last])
            has_last &= is_stated
        arrays[name] = values
    return arrays, has_last


def _list_columns(columns: Columns) -> str:
    return ", ".join(f"{key} {list(column.shape)}" for key, column in columns.items())
