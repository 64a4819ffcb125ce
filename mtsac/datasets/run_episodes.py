"""Reads the episodes that a run has stored, file by file, so that a damaged or deleted file costs no other."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mtsac.datasets import journal_files
from mtsac.datasets.columns import Contents, columns_of
from mtsac.datasets.edits import NO_EDIT, Edit, read_edits
from mtsac.datasets.journal_files import DamagedFile, Entry
from mtsac.datasets.stored import DamagedEpisode, Listing, StoredEpisode, read_json
from mtsac.records.experience import Recording


def list_run_episodes(folder: Path) -> Listing:
    """List one task's episodes in a run folder, with the user's edits. Every reader of them goes through here."""
    facts = read_json(folder / "metadata.json")
    task = facts.get("task") or ""
    edits = read_edits(folder)
    episodes = []
    for entry in journal_files.list_episodes(folder):
        path = folder / entry.file_name
        edit = edits.get(entry.id, NO_EDIT)
        episodes.append(
            StoredEpisode(
                id=entry.id,
                where=str(path),
                task=task,
                rows=entry.steps,
                fps=facts.get("fps"),
                arrival=entry.number,
                recorded_by_mtsac=True,
                dropped=edit.dropped,
                open=functools.partial(_open, path, entry, task, edit),
            )
        )
    return Listing("Minari", episodes)


def read_unedited(episode: StoredEpisode) -> Recording:
    """Read a listed episode of a run as it was stored, but without its observations. This is quick."""
    path = Path(episode.where)
    with _naming_damage(path):
        entry = Entry(episode.arrival or 0, episode.rows, episode.id)
        return journal_files.read_without_observations(path, entry, episode.task)


@contextmanager
def _open(path: Path, entry: Entry, task: str, edit: Edit) -> Iterator[Contents]:
    with _naming_damage(path):
        episode = edit.apply(journal_files.read_episode(path, entry, task)).episode
        episode = episode.replace(actions=journal_files.read_actions(path))
    fields = "observations", "actions", "rewards", "terminated", "success", "expert", "base_actions"
    yield Contents(columns_of({name: getattr(episode, name) for name in fields}), episode.info)


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except DamagedFile as error:
        raise DamagedEpisode(f"the episode {path} is damaged ({error}).") from None
