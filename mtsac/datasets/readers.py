"""Finds the datasets under a path, and reads their episodes with no task at hand. Nothing is ever unpickled."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from mtsac.datasets import npz
from mtsac.datasets.flat_files import NO_ALIASES, Aliases
from mtsac.datasets.stored import DamagedEpisode, Listing, StoredEpisode, read_json, reading, visible_files
from mtsac.errors import InputError, require_extra
from mtsac.records.episode import Episode

log = logging.getLogger(__name__)

Kind = Literal["run", "Minari", "LeRobot", "HDF5", ".npz"]
_KIND_BY_SUFFIX: dict[str, Kind] = {".npz": ".npz", ".hdf5": "HDF5", ".h5": "HDF5"}
_DEPTH = 4  # of the folders that are searched


class Dataset(NamedTuple):
    """A file or a folder in one of the formats."""

    path: Path
    kind: Kind
    name: str  # by which it is matched to a task

    def list_episodes(self, aliases: Aliases = NO_ALIASES) -> Listing:
        """List the dataset's episodes. An episode whose file names no task takes the dataset's name."""
        with reading(self.path):
            listing = self._list_by_kind(aliases)
        named = [
            dataclasses.replace(episode, task=episode.task or self.name, states_task=bool(episode.task))
            for episode in listing.episodes
        ]
        return listing._replace(episodes=named)

    def _list_by_kind(self, aliases: Aliases) -> Listing:
        """Import only the reader that is needed, since HDF5 and Parquet are slow to load."""
        if self.kind == "run":
            from mtsac.datasets.run_episodes import list_run_episodes

            return list_run_episodes(self.path)
        if self.kind == "Minari":
            from mtsac.datasets.minari_reader import list_minari

            return list_minari(self.path)
        if self.kind == "LeRobot":
            require_extra("a LeRobot dataset", "pyarrow", "lerobot")
            from mtsac.datasets.lerobot import list_lerobot

            return list_lerobot(self.path)
        if self.kind == "HDF5":
            from mtsac.datasets.hdf5_layouts import list_hdf5

            return list_hdf5(self.path, aliases)
        return npz.list_npz(self.path, aliases)


def read_episodes(path: str | os.PathLike[str], *, images: bool = True, partial: bool = False) -> Iterator[Episode]:
    """Yield the episodes of a dataset, of a run folder, or of all datasets in a folder. Dropped ones are left out.

    Episodes are read one at a time, and always in the same order. Without `images`, no camera's frames are decoded.
    A dataset that lacks episodes which it counts is refused, unless `partial` is true.
    """
    return _load_each(open_episodes(path, partial), images)


def open_episodes(path: str | os.PathLike[str], partial: bool = False) -> list[StoredEpisode]:
    """List all episodes under a path, including dropped ones. An episode's `index` is its place in the list."""
    return [episode for _, episode in number_episodes(require_datasets(Path(path).expanduser()), partial)]


def number_episodes(
    datasets: Iterable[Dataset], partial: bool, aliases: Aliases = NO_ALIASES
) -> list[tuple[Dataset, StoredEpisode]]:
    """List the episodes of these datasets, each with its dataset, and give them their indices."""
    found: list[tuple[Dataset, StoredEpisode]] = []
    for _, group in itertools.groupby(datasets, _run_or_path):
        pairs = [(dataset, episode) for dataset in group for episode in _complete_episodes(dataset, partial, aliases)]
        # A run has a dataset for each task. In order of arrival, a new episode changes no earlier index.
        found += sorted(pairs, key=lambda pair: pair[1].arrival or 0)
    return [(dataset, dataclasses.replace(episode, index=index)) for index, (dataset, episode) in enumerate(found)]


def find_datasets(path: Path, depth: int = _DEPTH) -> list[Dataset]:
    """Return the dataset at `path`, or the datasets in the folders below it."""
    if (path / "data" / "metadata.json").is_file():
        return find_datasets(path / "data")
    if (path / "metadata.json").is_file() and "data_format" in (facts := read_json(path / "metadata.json")):
        kind: Kind = "run" if any(path.glob("[0-9]*-*-*.hdf5")) else "Minari"
        return [Dataset(path, kind, facts.get("task") or path.absolute().parents[1].name)]
    if (path / "meta" / "info.json").is_file():
        return [Dataset(path, "LeRobot", path.absolute().name)]
    if (path / "run.json").exists():
        return find_datasets(path / "episodes")
    if path.is_dir():
        found = [Dataset(path, ".npz", path.absolute().name)] if visible_files(path, npz.PATTERN) else []
        for child in visible_files(path) if depth else ():
            if child.suffix.lower() != ".npz":
                found += find_datasets(child, depth - 1)
        return found
    if path.name == "main_data.hdf5" and (path.parent / "metadata.json").is_file():
        return find_datasets(path.parent)
    file_kind = _KIND_BY_SUFFIX.get(path.suffix.lower())
    return [Dataset(path, file_kind, path.stem)] if file_kind and path.exists() else []


def require_datasets(path: Path) -> list[Dataset]:
    """Return the datasets under a path, and refuse a path that has none."""
    if found := find_datasets(path):
        return found
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder.")
    if (path / "run.json").exists():
        raise InputError(f"{path} has stored no episodes. A run keeps only those of external tasks and of hardware.")
    raise InputError(f"{path} holds no Minari, LeRobot, HDF5 or .npz dataset. Pickles are never read: they run code.")


def warn_of_damage(error: DamagedEpisode) -> None:
    log.warning(f"{error} The others are used.")


def _load_each(episodes: Iterable[StoredEpisode], images: bool) -> Iterator[Episode]:
    for episode in episodes:
        try:
            if not episode.dropped:
                yield episode.load(images)
        except DamagedEpisode as error:
            warn_of_damage(error)


def _run_or_path(dataset: Dataset) -> Path:
    return dataset.path.absolute().parents[2] if dataset.kind == "run" else dataset.path


def _complete_episodes(dataset: Dataset, partial: bool, aliases: Aliases) -> list[StoredEpisode]:
    listing = dataset.list_episodes(aliases)
    if listing.missing and not partial:
        raise InputError(
            f"{dataset.path}: {listing.missing}. Copy or download it again. To use what is there, give its entry in "
            "'demonstrations' `accept: [missing]`, or pass partial=True in Python."
        )
    if listing.missing:
        log.warning(f"{dataset.path}: {listing.missing}")
    return listing.episodes
