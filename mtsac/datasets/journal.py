"""A run's external episodes on disk: for each task, a Minari dataset that a kill at any instant leaves whole."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from mtsac.datasets import journal_files
from mtsac.datasets.journal_files import DamagedFile, Entry
from mtsac.datasets.journal_index import Index
from mtsac.datasets.minari import dataset_id
from mtsac.envs.external import check_recording
from mtsac.errors import BadMessage
from mtsac.records.experience import Recording
from mtsac.records.origin import Assistance, AssistanceKind
from mtsac.settings.schema import Config
from mtsac.store.files import explain_write_errors
from mtsac.store.run_folder import RunFolder

log = logging.getLogger(__name__)


class Journal:
    """`count` is the number of the next episode. A damaged or deleted file is named, and costs only its episode."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._run, self._tasks = folder, {task.name: task.external for task in config.tasks if task.external}
        self._indices = {name: Index(name, external) for name, external in self._tasks.items()}
        self._entries: dict[str, list[Entry]] = {name: [] for name in self._tasks}
        self._steps: Counter[str] = Counter()
        self._ids: set[str] = set()
        self._given: dict[AssistanceKind, Assistance] = {}
        self.count = 0
        found = [(entry, name) for name in self._tasks for entry in journal_files.list_episodes(self._folder(name))]
        for entry, name in sorted(found):
            try:
                self._enter(name, entry, *journal_files.read_help(self._path(name, entry)))
            except DamagedFile as error:
                self._set_aside(name, entry, error)
        self.publish()

    def __contains__(self, episode_id: str) -> bool:
        return episode_id in self._ids

    @property
    def given(self) -> list[Assistance]:
        """The demonstrations and the corrections among the episodes."""
        return list(self._given.values())

    def add(self, recording: Recording) -> bool:
        """Store an episode durably. Return False if it is there already. Minari sees it after `publish`."""
        if recording.id in self._ids:
            return False
        name, entry = recording.task, Entry(self.count, len(recording.actions), recording.id)
        if not self._folder(name).exists():
            self.drop_missing()
        with explain_write_errors(self._folder(name)):
            self._folder(name).mkdir(parents=True, exist_ok=True)
        journal_files.write_episode(self._path(name, entry), recording, len(self._entries[name]))
        self._enter(name, entry, recording.purpose, int(recording.corrected.sum()))
        if len(self._entries[name]) == 1:  # without its metadata, the folder is no dataset at all
            self.publish()
        return True

    def publish(self) -> None:
        """Bring the Minari datasets up to date with the stored episodes."""
        for name, entries in self._entries.items():
            if self._folder(name).exists():
                self._indices[name].publish(self._folder(name), entries, self._steps[name])

    def drop_missing(self) -> None:
        """Name the episodes whose files have been deleted while the run is live, and take them off the list."""
        for name, entries in self._entries.items():
            if missing := {entry for entry in entries if not self._path(name, entry).exists()}:
                for entry in sorted(missing):
                    journal_files.warn_of_missing(self._path(name, entry))
                self._entries[name] = [entry for entry in entries if entry not in missing]
                self._steps[name] -= sum(entry.steps for entry in missing)
                self._indices[name].forget()

    def since(self, count: int) -> Iterator[Recording]:
        """Yield the episodes from number `count` on, in the order in which they came."""
        self.count = max(self.count, count)  # the newest files may have been deleted
        later = [(entry, name) for name, entries in self._entries.items() for entry in entries if entry.number >= count]
        for entry, name in sorted(later):
            try:
                recording = journal_files.as_recording(*journal_files.read_arrays(self._path(name, entry)), entry, name)
                check_recording(recording, self._tasks[name])
            except (DamagedFile, BadMessage, KeyError) as error:
                self._entries[name].remove(entry)
                self._steps[name] -= entry.steps
                self._set_aside(name, entry, error)
            else:
                yield recording

    def _enter(self, name: str, entry: Entry, purpose: str, corrected_steps: int) -> None:
        self._entries[name].append(entry)
        self._steps[name] += entry.steps
        self._ids.add(entry.id)
        self.count = entry.number + 1
        if corrected_steps and purpose != "score":  # help in a scored episode makes it void
            kind: AssistanceKind = "loop" if purpose == "demonstration" else "corrections"
            before = self._given.get(kind, Assistance(kind, 0, 0, digest=entry.id))
            self._given[kind] = Assistance(kind, before.episodes + 1, before.steps + corrected_steps, before.digest)

    def _set_aside(self, name: str, entry: Entry, error: Exception) -> None:
        path = self._path(name, entry)
        with explain_write_errors(path), suppress(FileNotFoundError):
            path.replace(path.with_suffix(".damaged"))
        log.warning(f"the episode {path} is damaged ({error}). It is set aside as .damaged, and the others are used.")
        self._indices[name].forget()

    def _folder(self, name: str) -> Path:
        return self._run.episodes / dataset_id(name) / "data"

    def _path(self, name: str, entry: Entry) -> Path:
        return self._folder(name) / entry.file_name
