"""Reads the episodes that a run has stored, file by file, so that a damaged or deleted file costs no other."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mtsac.datasets import journal_files
from mtsac.datasets.columns import Contents, columns_of
from mtsac.datasets.journal_files import DamagedFile, Entry
from mtsac.datasets.stored import DamagedEpisode, Listing, StoredEpisode, read_json


def list_run_episodes(folder: Path) -> Listing:
    """List one task's episodes in a run folder. Every reader of a run's episodes goes through here."""
    task = read_json(folder / "metadata.json").get("task") or ""
    episodes = [
        StoredEpisode(
            id=entry.id,
            where=str(folder / entry.file_name),
            task=task,
            rows=entry.steps,
            arrival=entry.number,
            recorded_by_mtsac=True,
            open=functools.partial(_open, folder, entry, task),
        )
        for entry in journal_files.list_episodes(folder)
    ]
    return Listing("Minari", episodes)


@contextmanager
def _open(folder: Path, entry: Entry, task: str) -> Iterator[Contents]:
    path = folder / entry.file_name
    try:
        recording = journal_files.read_episode(path, entry, task)
    except DamagedFile as error:
        raise DamagedEpisode(f"the episode {path} is damaged ({error}).") from None
    episode = recording.episode
    fields = "observations", "actions", "rewards", "terminated", "success", "expert"
    yield Contents(columns_of({name: getattr(episode, name) for name in fields}), episode.info)
