"""Reads Minari datasets. It never makes the environment that a dataset names, since that would run its code."""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mtsac.datasets.columns import Column, Contents, columns_of
from mtsac.datasets.hdf5_layouts import count_actions, open_group
from mtsac.datasets.journal_files import INDEX
from mtsac.datasets.pictures import decode_pictures
from mtsac.datasets.stored import Listing, StoredEpisode, describe_missing, read_json, success_label, visible_files


def list_minari(path: Path) -> Listing:
    """List the episodes in a dataset's folder `data`."""
    facts = read_json(path / "metadata.json")
    found = _list_hdf5(path, facts) if facts["data_format"] == "hdf5" else _list_arrow(path, facts)
    episodes = [
        StoredEpisode(
            id=f"episode {number}",
            where=f"{path}, episode {number}",
            task=facts.get("task") or "",
            recorded_by_mtsac="policy_digest" in facts,
            **fields,
        )
        for number, fields in sorted(found.items())
    ]
    missing = describe_missing(len(episodes), facts.get("total_episodes"), "episodes", "metadata.json")
    return Listing("Minari", episodes, missing)


def _list_hdf5(path: Path, facts: dict[str, Any]) -> dict[int, dict[str, Any]]:
    image_shapes = dict(_find_images(json.loads(facts.get("observation_space") or "{}"), "observations"))
    found = {}
    with h5py.File(path / INDEX, "r", locking=False) as file:
        for name in file:
            if re.fullmatch(r"episode_\d+", name) and (group := file.get(name)) is not None:
                open_episode = functools.partial(_open_hdf5, path / INDEX, name, image_shapes)
                fields = {"rows": count_actions(group), "success": success_label(group.attrs), "open": open_episode}
                found[int(name.removeprefix("episode_"))] = fields
    return found


@contextmanager
def _open_hdf5(file: Path, name: str, image_shapes: dict[str, tuple[int, ...]]) -> Iterator[Contents]:
    with open_group(file, name) as stored:
        columns = {key.replace("/_index_", "/"): column for key, column in stored.items()}  # a Tuple's entries
        for key, shape in image_shapes.items():
            if key in columns and columns[key].shape[1:] != shape:  # each row is a JPEG file
                columns[key] = _decoded(columns[key], shape)
        yield Contents(columns)


def _decoded(files: Column, shape: tuple[int, ...]) -> Column:
    def read(rows: slice) -> np.ndarray:
        return decode_pictures([row.tobytes() for row in files.read(rows)]).reshape(-1, *shape)

    return Column((files.shape[0], *shape), read)


def _find_images(space: dict[str, Any], name: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the column and the shape of each image in a space, as Minari's metadata describes it."""
    subspaces = space.get("subspaces", {})
    for key, subspace in subspaces.items() if isinstance(subspaces, dict) else enumerate(subspaces):
        yield from _find_images(subspace, f"{name}/{key}")
    if space.get("dtype") == "uint8" and len(space.get("shape", ())) > 1:
        yield name, tuple(space["shape"])


def _list_arrow(path: Path, facts: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """List a dataset that has a folder of Arrow or Parquet files for each episode. Minari itself decodes those."""
    from minari.dataset.minari_storage import MinariStorage

    if not {"observation_space", "action_space"} <= facts.keys():
        raise ValueError("it does not state its spaces, so Minari would run the code that it names to find them")
    storage = MinariStorage.read(path)

    @contextmanager
    def open_episode(number: int) -> Iterator[Contents]:
        (episode,) = storage.get_episodes([number])
        del episode["id"]
        yield Contents(columns_of(episode))

    found = {}
    for file in visible_files(path, "[0-9]*/metadata.json"):
        number, attributes = int(file.parent.name), read_json(file)
        fields = {"rows": attributes["total_steps"], "success": success_label(attributes)}
        found[number] = fields | {"open": functools.partial(open_episode, number)}
    return found
