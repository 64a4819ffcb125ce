"""Splits a file whose columns hold episodes end to end, as those of D4RL and Stable Baselines do."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from mtsac.datasets.columns import (
    DONE_KEYS,
    TIME_OUT_KEYS,
    USUAL_KEYS,
    Columns,
    Contents,
    count_rows,
    name_observations,
    next_column,
    read_joined,
    require_column,
)
from mtsac.datasets.stored import StoredEpisode

_START_KEYS = "episode_starts", "episode_start", "is_first"
_NUMBER_KEYS = "episode_index", "episode_id", "episode_ids", "episode"
_END_KEYS = *USUAL_KEYS["terminated"], *DONE_KEYS, *TIME_OUT_KEYS, "is_last"
# The names in `keys` whose only job is to divide a file into episodes.
BOUNDARY_ROLES = "episode_index", "episode_starts", "truncated"

Aliases = Mapping[str, str]  # for a usual column name: the user's column that holds the same
NO_ALIASES: Aliases = {}


def aliases_from(keys: Mapping[str, Any]) -> Aliases:
    """Pick from the user's `keys` the columns that count a file's steps or divide it into episodes."""
    roles = "actions", "terminated", *BOUNDARY_ROLES
    return {role: keys[role] if isinstance(keys[role], str) else keys[role][0] for role in roles if keys.get(role)}


def split_file(
    columns: Columns,
    open_columns: Callable[[], AbstractContextManager[Columns]],
    where: str,
    aliases: Aliases,
    **facts: Any,
) -> list[StoredEpisode]:
    """List the episodes in a file's columns. `open_columns` opens the file again, and `facts` hold for each episode."""
    columns = _with_aliases(columns, aliases)
    rows = count_rows(columns)
    if not rows:
        raise ValueError("it has no steps")
    follows_on = _find_rows_that_follow_on(columns, rows)
    ends = _find_ends(columns, rows, follows_on)
    starts = np.append(0, ends[:-1])

    @contextmanager
    def open_episode(number: int) -> Iterator[Contents]:
        start, stop = int(starts[number]), int(ends[number])
        with open_columns() as whole:
            own = whole if len(ends) == 1 else _cut(whole, rows, len(ends), number, start, stop)
            if follows_on is not None and stop < rows and follows_on[stop - 1]:
                # After an automatic reset, the "next" observation is the first of the following episode.
                stale = {next_column(own, key) for key in own}
                own = {key: column for key, column in own.items() if key not in stale}
            yield Contents(own, runs_until_done=_runs_until_done(_with_aliases(own, aliases), is_last=stop == rows))

    name = facts.pop("id")
    return [
        StoredEpisode(
            id=name if len(ends) == 1 else f"{name}, episode {number}",
            where=where if len(ends) == 1 else f"{where}, episode {number}",
            rows=int(ends[number] - starts[number]),
            open=functools.partial(open_episode, number),
            **facts,
        )
        for number in range(len(ends))
    ]


def _with_aliases(columns: Columns, aliases: Aliases) -> Columns:
    """Add the user's columns under their usual names."""
    return columns | {usual: columns[require_column(columns, own)] for usual, own in aliases.items()}


def _find_ends(columns: Columns, rows: int, follows_on: np.ndarray | None) -> np.ndarray:
    """Return the row after each episode's last, from whatever the file states about its boundaries."""

    def stated(keys: tuple[str, ...]) -> list[np.ndarray]:
        found = (key for key in keys if key in columns and columns[key].is_numeric)
        return [
            read_joined(columns, [key]).ravel() for key in found if columns[key].shape[0] * columns[key].width == rows
        ]

    for key in ("episode_ends", "episode_lengths"):
        if key in columns:
            counts = read_joined(columns, [key]).astype(int).ravel()
            ends = counts if key == "episode_ends" else np.cumsum(counts)
            if not len(ends) or ends[-1] != rows or (np.diff(ends, prepend=0) < 1).any():
                raise ValueError(f"'{key}' does not divide the file's {rows:,} steps into episodes")
            return ends
    is_last = np.zeros(rows, bool)
    if starts := stated(_START_KEYS):
        is_last[:-1] = starts[0][1:] != 0
    elif numbers := stated(_NUMBER_KEYS):
        is_last[:-1] = np.diff(numbers[0]) != 0
    elif not any(columns[keys[0]].shape[0] == rows + 1 for keys in name_observations(columns).values()):
        for flags in stated(_END_KEYS):
            is_last |= flags != 0
        if not is_last.all():  # a recorder that goes on after the end sets the flag in several rows
            is_last[:-1] &= ~is_last[1:]
    if follows_on is not None:
        is_last[:-1] |= ~follows_on
    is_last[-1] = True
    return np.flatnonzero(is_last) + 1


def _find_rows_that_follow_on(columns: Columns, rows: int) -> np.ndarray | None:
    """Mark each row whose next observation is the observation of the row after it. Return None if none is stated."""
    marks = []
    for (key,) in name_observations(columns).values():
        later = next_column(columns, key)
        if later and not columns[key].is_image and columns[key].shape == columns[later].shape:
            now, then = (read_joined(columns, [name]) for name in (key, later))
            if len(now) == rows:
                is_same = np.isclose(now[1:], then[:-1], rtol=1e-3, atol=1e-5, equal_nan=True)
                marks.append(is_same.all(axis=tuple(range(1, is_same.ndim))))
    return np.logical_and.reduce(marks) if marks else None


def _cut(columns: Columns, rows: int, episodes: int, number: int, start: int, stop: int) -> Columns:
    """Take one episode's share of each column. Columns that fit neither the steps nor the episodes are left out."""
    shares = {
        1: (0, 1),  # a value for the whole file
        episodes: (number, number + 1),  # a value for each episode
        rows + episodes: (start + number, stop + number + 1),  # each episode has its last observation
        rows + 1: (start, stop + (stop == rows)),  # only the last episode has
        rows: (start, stop),
    }
    return {
        key: column.between(*shares[column.shape[0]]) for key, column in columns.items() if column.shape[0] in shares
    }


def _runs_until_done(columns: Columns, is_last: bool) -> bool:
    """Return whether the file shows that the environment itself was done at the episode's last step."""

    def is_set_at_the_end(keys: tuple[str, ...]) -> bool:
        return any(read_joined(columns, [key]).ravel()[-1] for key in keys if key in columns)

    if is_set_at_the_end(TIME_OUT_KEYS):
        return False
    if "episode_starts" in columns:  # Stable Baselines' recorder, which states returns only for whole episodes
        return not is_last or "episode_returns" in columns
    return is_set_at_the_end(DONE_KEYS)
