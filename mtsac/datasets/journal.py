"""The journal: the episodes of a run's external tasks on disk, in the order in which they came.

Each task has a Minari dataset, which stays whole whenever the trainer is killed.
"""

import logging
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from mtsac.datasets import journal_files
from mtsac.datasets.edits import NO_EDIT, Edits, read_edits
from mtsac.datasets.journal_files import DamagedFile, Entry
from mtsac.datasets.journal_index import Index
from mtsac.datasets.minari import dataset_id
from mtsac.envs.external import action_tree_of, check_recording
from mtsac.errors import BadMessage
from mtsac.records.experience import Recording
from mtsac.records.origin import Assistance, AssistanceKind
from mtsac.settings.schema import Config
from mtsac.store.files import explain_write_errors
from mtsac.store.run_folder import RunFolder

log = logging.getLogger(__name__)


class Journal:
    """Stores episodes, and reads them back. A damaged or deleted file is named in a warning, and costs no other.

    Episodes are numbered over all tasks. `count` is the number that the next episode gets. The user's edits are read
    once, at the start, and apply to every episode that is read back.
    """

    def __init__(self, folder: RunFolder, config: Config) -> None:
        self.count = 0
        self._run = folder
        self._tasks = {task.name: task.external for task in config.tasks if task.external}
        self._indices = {name: Index(name, external) for name, external in self._tasks.items()}
        self._entries: dict[str, list[Entry]] = {name: [] for name in self._tasks}
        self._steps: Counter[str] = Counter()  # by task
        self._numbers: dict[str, int] = {}  # by episode id
        self._with_corrections: set[str] = set()  # the ids of the episodes in which a person has acted
        self._given: dict[AssistanceKind, Assistance] = {}
        self._edits: Edits = {}
        for name in self._tasks:
            self._edits |= read_edits(self._folder(name))
        found = [(entry, name) for name in self._tasks for entry in journal_files.list_episodes(self._folder(name))]
        for entry, name in sorted(found):
            try:
                self._enter(entry, journal_files.read_without_observations(self._path(name, entry), entry, name))
            except DamagedFile as error:
                self._set_aside(name, entry, error)
        self.publish()

    def __contains__(self, episode_id: str) -> bool:
        return episode_id in self._numbers

    @property
    def is_empty(self) -> bool:
        return not self._numbers

    @property
    def given(self) -> list[Assistance]:
        """The demonstrations and the corrections among the episodes."""
        return list(self._given.values())

    def describe_edits(self) -> Assistance:
        """Count the episodes that the user has dropped or relabelled, for the record in the run's checkpoints."""
        edited = sorted(entry for entries in self._entries.values() for entry in entries if entry.id in self._edits)
        checksum = zlib.crc32(msgspec.json.encode([(entry.id, self._edits[entry.id]) for entry in edited]))
        first_id = next(iter(self._numbers), "")
        return Assistance("edits", len(edited), sum(entry.steps for entry in edited), first_id, f"{checksum:08x}")

    def number_of(self, episode_id: str) -> int:
        return self._numbers[episode_id]

    def add(self, recording: Recording) -> bool:
        """Store an episode durably. Return False if it is stored already. Minari sees it after `publish`."""
        if recording.id in self:
            return False
        name = recording.task
        entry = Entry(self.count, len(recording.actions), recording.id)
        if not self._folder(name).exists():
            self.drop_missing()
        with explain_write_errors(self._folder(name)):
            self._folder(name).mkdir(parents=True, exist_ok=True)
        tree = action_tree_of(self._tasks[name])
        journal_files.write_episode(self._path(name, entry), recording, len(self._entries[name]), tree)
        self._enter(entry, recording)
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
        """Yield the episodes of all tasks from number `count` on, in the order in which they came."""
        self.count = max(self.count, count)  # the newest files may have been deleted
        later = [(entry, name) for name, entries in self._entries.items() for entry in entries if entry.number >= count]
        return self._read((entry, name) for entry, name in sorted(later) if not self._is_dropped(entry))

    def before(self, count: int, name: str, room: int) -> Iterator[Recording]:
        """Yield a task's episodes below number `count`, oldest first, to fill a replay that holds `room` steps.

        An episode that replay would evict again is not read. Replay does not evict a person's steps.
        """
        wanted = []
        for entry in reversed(self._entries[name]):
            if (
                entry.number < count
                and not self._is_dropped(entry)
                and (room > 0 or entry.id in self._with_corrections)
            ):
                wanted.append((entry, name))
                room -= entry.steps
        return self._read(reversed(wanted))

    def _read(self, wanted: Iterable[tuple[Entry, str]]) -> Iterator[Recording]:
        """Yield these episodes, each of which is given with its task's name. Set damaged files aside."""
        for entry, name in wanted:
            try:
                recording = journal_files.read_episode(self._path(name, entry), entry, name)
                check_recording(recording, self._tasks[name])
            except (DamagedFile, BadMessage) as error:
                self._entries[name].remove(entry)
                self._steps[name] -= entry.steps
                self._set_aside(name, entry, error)
            else:
                yield self._edits.get(entry.id, NO_EDIT).apply(recording)

    def _is_dropped(self, entry: Entry) -> bool:
        return self._edits.get(entry.id, NO_EDIT).dropped

    def _enter(self, entry: Entry, recording: Recording) -> None:
        """List a stored episode, and count the help that a person gave in it."""
        self._entries[recording.task].append(entry)
        self._steps[recording.task] += entry.steps
        self._numbers[entry.id] = entry.number
        self.count = entry.number + 1
        if not (corrected_steps := int(recording.corrected.sum())):
            return
        self._with_corrections.add(entry.id)
        if recording.purpose != "score":  # help in a scored episode makes that episode void
            kind: AssistanceKind = "loop" if recording.purpose == "demonstration" else "corrections"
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
