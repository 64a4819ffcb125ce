"""Reads HDF5 files in the layouts of robomimic, LIBERO, Isaac Lab, ManiSkill and D4RL."""

import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mtsac.datasets.columns import USUAL_KEYS, Column, Columns, Contents, count_rows
from mtsac.datasets.flat_files import Aliases, split_file
from mtsac.datasets.stored import (
    Listing,
    StoredEpisode,
    as_text,
    describe_missing,
    natural_order,
    read_json,
    reading,
    success_label,
)

_BEST_COMPRESSION = 2000  # gzip's best ratio is 1,032 to 1
_SMALL_ARRAY = 2**16  # bytes. An array up to this size may be left unwritten, and then holds zeros.
_ISAAC_LAB_TYPE = 2  # robomimic's number for a Gym environment, which Isaac Lab's recorder writes


def list_hdf5(path: Path, aliases: Aliases) -> Listing:
    """List the episodes of a file, in whichever layout it has."""
    with h5py.File(path, "r", locking=False) as file:
        if _has_actions(file) or ("actions" in aliases and aliases["actions"] in file):
            return _list_flat(path, file, aliases)
        if isinstance(file.get("data"), h5py.Group):
            return _list_robomimic(path, file)
        if any(re.fullmatch(r"traj_\d+", name) for name in file):
            return _list_maniskill(path, file)
        if episodes := [_stored(path, file[name]) for name in _episode_names(file) if _has_actions(file[name])]:
            return Listing("HDF5", episodes)
        top = ", ".join(list(file)[:8]) or "nothing"
        raise ValueError(
            f"it has {top} at its top, and a dataset has 'data/demo_0', 'traj_0' or 'actions' there. "
            "If its actions have another name, say which, as in keys: {actions: KEY}"
        )


@contextmanager
def open_group(path: Path, name: str) -> Iterator[Columns]:
    """Open a file, and give the arrays under one of its groups as columns."""
    with h5py.File(path, "r", locking=False) as file:
        yield columns_under(file[name])


def columns_under(group: Any) -> Columns:
    columns: Columns = {}

    def add(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape is not None:
            columns[name] = Column(item.shape or (1,), functools.partial(_read, item), item.dtype.kind in "biuf")

    group.visititems(add)
    return columns


def count_actions(group: Any) -> int:
    """Count an episode's actions, and refuse at once a count that the file cannot hold."""
    for key in USUAL_KEYS["actions"]:
        if isinstance(actions := group.get(key), h5py.Dataset):
            _require_stored(actions)
            return int(actions.shape[0]) if actions.shape else 1
    return count_rows(columns_under(group))


def _list_robomimic(path: Path, file: Any) -> Listing:
    """List the episodes under `data/`, where robomimic, LIBERO and Isaac Lab keep them."""
    data = file["data"]
    settings, problem = _json_attribute(data, "env_args"), _json_attribute(data, "problem_info")
    is_libero = "bddl_file_name" in data.attrs or "language_instruction" in problem
    instruction = "".join(problem.get("language_instruction") or "").strip('"')
    masks = _read_masks(file)
    episodes = []
    for name in _episode_names(data):
        group = data[name]
        task = _json_attribute(group, "ep_meta").get("lang") or instruction or settings.get("env_name") or ""
        # LIBERO's own script stores what a step returns. robomimic's adds `next_obs`, and stores the state before.
        observed = "after" if is_libero and "next_obs" not in group else "before"
        subsets, fps = tuple(masks.get(name, ())), _control_rate(settings)
        episodes.append(_stored(path, group, task=str(task), subsets=subsets, observed=observed, fps=fps))
    steps = sum(episode.rows for episode in episodes)
    missing = describe_missing(len(episodes), data.attrs.get("num_demos"), "episodes", "its attribute 'num_demos'")
    missing = missing or describe_missing(steps, data.attrs.get("total"), "steps", "its attribute 'total'")
    is_isaac_lab = "sim_args" in settings or settings.get("type") == _ISAAC_LAB_TYPE
    layout = "LIBERO" if is_libero else "Isaac Lab" if is_isaac_lab else "robomimic"
    return Listing(layout, [episode for episode in episodes if episode.rows], missing)


def _list_maniskill(path: Path, file: Any) -> Listing:
    """List the groups `traj_0`, `traj_1` and so on. A JSON file of the same name describes them."""
    beside = path.with_suffix(".json")
    facts = read_json(beside) if beside.is_file() else {}
    described = {f"traj_{row['episode_id']}": row for row in facts.get("episodes", ())}
    settings = facts.get("env_info", {})
    episodes = []
    for name in _episode_names(file):
        # The JSON file has only the last step's flag, so a column of flags says more.
        label = {} if "success" in file[name] else described.get(name, {})
        episodes.append(_stored(path, file[name], label, task=settings.get("env_id", ""), fps=_control_rate(settings)))
    return Listing("ManiSkill", episodes, describe_missing(len(episodes), len(described), "episodes", beside.name))


def _list_flat(path: Path, file: Any, aliases: Aliases) -> Listing:
    """List the episodes of a file that has its columns at the top, as D4RL's do."""
    count_actions(file)
    open_columns = functools.partial(open_group, path, "/")
    facts = {"id": path.name, "fps": _as_rate(file.attrs.get("fps")), "success": success_label(file.attrs)}
    episodes = split_file(columns_under(file), open_columns, str(path), aliases, **facts)
    return Listing("D4RL" if "terminals" in file else "HDF5", episodes)


def _stored(path: Path, group: Any, label: Mapping[str, Any] = {}, **facts: Any) -> StoredEpisode:
    name = group.name.rpartition("/")[2]
    where = f"{path}, {name}"
    with reading(where):
        rows, success = count_actions(group), success_label({**label, **_label_attributes(group)})
    open_episode = functools.partial(_open_episode, path, group.name)
    return StoredEpisode(id=name, where=where, rows=rows, success=success, open=open_episode, **facts)


@contextmanager
def _open_episode(path: Path, name: str) -> Iterator[Contents]:
    with open_group(path, name) as columns:
        yield Contents(columns)


def _label_attributes(group: Any) -> dict[str, Any]:
    """Read the attributes that may state success. Others, such as a whole scene's XML, can be large."""
    return {key: group.attrs[key] for key in group.attrs if "success" in key}


def _episode_names(group: Any) -> list[str]:
    names = (name for name in group if isinstance(group.get(name), h5py.Group))
    return sorted((name for name in names if name != "mask"), key=natural_order)


def _has_actions(group: Any) -> bool:
    return any(isinstance(group.get(key), h5py.Dataset) for key in USUAL_KEYS["actions"])


def _read_masks(file: Any) -> dict[str, list[str]]:
    """Return the names of robomimic's subsets, by the name of each episode in them."""
    masks = defaultdict(list)
    for mask, column in columns_under(file["mask"]).items() if "mask" in file else ():
        for name in column.read(slice(None)):
            masks[as_text(name)].append(mask)
    return masks


def _json_attribute(group: Any, key: str) -> dict[str, Any]:
    """Read an attribute that holds a JSON object. Any other content states nothing that mtsac could use."""
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(group.attrs[key]))
    return {}


def _control_rate(settings: Mapping[str, Any]) -> float | None:
    """Find the steps a second among the arguments of robosuite, ManiSkill or Isaac Lab."""
    arguments, simulation = settings.get("env_kwargs") or {}, settings.get("sim_args") or {}
    if simulation.get("dt") and simulation.get("decimation"):
        return _as_rate(1 / (simulation["dt"] * simulation["decimation"]))
    return _as_rate(arguments.get("control_freq") or (arguments.get("sim_config") or {}).get("control_freq"))


def _as_rate(value: Any) -> float | None:
    return float(value) if value else None


def _read(dataset: Any, rows: slice) -> np.ndarray:
    _require_stored(dataset)
    return np.asarray(dataset[rows]) if dataset.shape else np.atleast_1d(dataset[()])[rows]


def _require_stored(dataset: Any) -> None:
    """Refuse an array whose declared size is far beyond its bytes in the file. HDF5 would fill the rest with zeros."""
    declared = math.prod(length or 1 for length in dataset.shape) * dataset.dtype.itemsize
    is_compressed = dataset.id.get_create_plist().get_nfilters() > 0
    stored = dataset.id.get_storage_size()
    if declared > max(_SMALL_ARRAY, stored * (_BEST_COMPRESSION if is_compressed else 1)):
        raise ValueError(
            f"'{dataset.name}' declares the shape {list(dataset.shape)}, which is more than the {stored:,} bytes "
            "that the file holds of it. Its recorder may have been stopped before it wrote them"
        )
