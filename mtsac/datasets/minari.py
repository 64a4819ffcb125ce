"""Writes episodes in Minari's HDF5 layout, for `mtsac record` and for a run's stored episodes.

Minari's own writer is not used, because it crashes on a full disk, and leaves a torn file if it is killed.
"""

import json
import math
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from mtsac.datasets.hdf5 import writing_hdf5
from mtsac.machine import package_version
from mtsac.records.episode import Episode
from mtsac.store.files import explain_write_errors, file_name

MAIN_FILE = "main_data.hdf5"
BASE_ACTIONS = "infos/base_action"  # in an episode's group
METADATA_FILE = "metadata.json"
BLOCK_BYTES = 2**24  # of an array that are copied at once

Arrays = dict[str, np.ndarray]  # one episode's arrays, by their paths in its HDF5 group


class Header(NamedTuple):
    """What a dataset's metadata says, apart from its counts."""

    task: str
    observation_space: Space[Any]
    action_space: Space[Any]
    facts: Mapping[str, Any] = {}  # further entries, as plain values

    def encode(self) -> bytes:
        """Encode the header for `with_counts`. This is slow for an image, whose bounds are listed pixel by pixel."""
        from minari.serialization import serialize_space

        entries = {
            "dataset_id": dataset_id(self.task),
            "task": self.task,
            "algorithm_name": "mtsac",
            "minari_version": package_version("minari"),
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "observation_space": serialize_space(self.observation_space),
            "action_space": serialize_space(self.action_space),
        }
        return json.dumps(entries | dict(self.facts)).encode()


def dataset_id(task: str) -> str:
    """Return the id of a task's dataset, such as "reach/mtsac-v0". The id is also the path of its folder."""
    return f"{file_name(task, dots=False).ljust(2, '_')}/mtsac-v0"


def with_counts(encoded_header: bytes, episodes: int, steps: int, file_bytes: int) -> bytes:
    """Return the content of metadata.json."""
    counts = {"total_episodes": episodes, "total_steps": steps, "dataset_size": round(file_bytes / 1e6, 1)}
    return json.dumps(counts).encode().removesuffix(b"}") + b", " + encoded_header.removeprefix(b"{")


def arrays_of(episode: Episode, infos: Mapping[str, np.ndarray]) -> Arrays:
    """Lay an episode out as Minari does. `infos` holds flags that have a value for each step."""
    is_last = np.arange(len(episode)) == len(episode) - 1
    base_actions = () if episode.base_actions is None else _leaves(BASE_ACTIONS, episode.base_actions)
    return {
        **dict(_leaves("observations", episode.observations)),
        **dict(_leaves("actions", episode.actions)),
        "rewards": episode.rewards,
        "terminations": is_last & episode.terminated,
        "truncations": is_last & (not episode.terminated),
        # Minari's first row of infos belongs to the reset.
        **{f"infos/{name}": np.append(False, flags) for name, flags in infos.items()},
        **{name: np.insert(array, 0, 0, axis=0) for name, array in base_actions},
    }


def fill_group(group: Any, arrays: Arrays, number: int) -> None:
    """Write an episode into an empty HDF5 group, with a checksum. `number` is its place in the dataset."""
    checksum = 0
    for name, array in sorted(arrays.items()):
        dataset = group.create_dataset(name, array.shape, array.dtype)
        for rows, block in blocks_of(array):
            dataset[rows] = block
            checksum = zlib.crc32(block, checksum)
    group.attrs.update(id=number, total_steps=len(arrays["rewards"]), crc32=checksum)


def blocks_of(array: np.ndarray) -> Iterator[tuple[slice, Any]]:
    """Yield an array's rows in contiguous blocks of a bounded size, each with its place in the array."""
    rows = math.ceil(BLOCK_BYTES / max(array[:1].nbytes, 1))
    for first in range(0, len(array), rows):
        yield slice(first, first + rows), np.ascontiguousarray(array[first : first + rows])


def write_dataset(root: Path, header: Header, episodes: Iterable[Arrays]) -> int:
    """Write a new dataset under `root`, whole or not at all, one episode at a time. Return its number of steps."""
    target = root / dataset_id(header.task)
    count = steps = 0
    with explain_write_errors(target):
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root, prefix=".partial-") as partial:
            data = Path(partial, target.name, "data")
            data.mkdir(parents=True)
            with (data / MAIN_FILE).open("w+b") as file:
                with writing_hdf5(file):  # a dataset without episodes is still an HDF5 file
                    pass
                for arrays in episodes:
                    with writing_hdf5(file) as main:  # opened for each episode, so that a full disk shows at once
                        fill_group(main.create_group(f"episode_{count}"), arrays, count)
                    count += 1
                    steps += len(arrays["rewards"])
                os.fsync(file.fileno())
            size = (data / MAIN_FILE).stat().st_size
            (data / METADATA_FILE).write_bytes(with_counts(header.encode(), count, steps, size))
            # This file makes Minari list the task's folder as a namespace. The user may have described it already.
            namespace_file = Path(partial, "namespace_metadata.json")
            namespace_file.write_text("{}")
            target.parent.mkdir(exist_ok=True)
            data.parent.replace(target)
            if not os.path.lexists(target.parent / namespace_file.name):
                namespace_file.replace(target.parent / namespace_file.name)
    return steps


def _leaves(path: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the arrays in nested dicts and tuples, each with the path that Minari gives it."""
    if isinstance(value, tuple):
        value = {f"_index_{index}": entry for index, entry in enumerate(value)}
    if isinstance(value, Mapping):
        for key, entry in value.items():
            yield from _leaves(f"{path}/{key}", entry)
    else:
        yield path, np.asarray(value)
