"""A run folder: the paths of its files, its run.json, and the lock that admits one trainer at a time."""

import errno
import fcntl
import logging
import math
import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from mtsac.errors import InputError, RunError
from mtsac.extensions import code
from mtsac.records import migration
from mtsac.records.origin import Origin
from mtsac.records.scores import Evaluation
from mtsac.settings import keys, privacy, private_config
from mtsac.settings.schema import Config
from mtsac.store import checkpoint, logs
from mtsac.store.files import OWNER_ONLY, PARTIAL, explain_write_errors, write_file

log = logging.getLogger(__name__)

RECORD, CONFIG = "run.json", "config.yaml"

_LOCK = Path("resume", "lock")

StopCause = Literal["stop_at", "on_score"]
Scores = dict[str, Evaluation]  # one version's scores by name, as in `Checkpoint.scores`


class Ending(Struct, frozen=True):
    """How far training got. `seconds` is when training ended, and does not include the final scores."""

    env_steps: int
    seconds: float
    cause: StopCause | None = None  # None: the budget was spent
    has_final_scores: bool = True  # False: the run is complete without the scores that `eval.final_scores` asks for


class Record(Struct, frozen=True):
    """The contents of run.json. That file marks a folder as a run, and holds the config that a resume starts from."""

    config: Config
    finished: Ending | None = None  # set once the final scores are in too
    trained: Ending | None = None  # set once the last version is saved
    origin: Origin = field(default_factory=Origin)
    defaulted: tuple[str, ...] | None = ()  # the settings that the user left out when the run began; None: unknown
    signatures: dict[str, list[float]] = field(default_factory=dict)  # each task's first numbers from a fixed seed
    outdated: tuple[int, ...] = ()  # the tasks that have changed since the last save, whose replay rows are stale
    stale_scores: bool = False  # the scores were computed by another rule, so the best version must be scored again
    saved_at_start: bool = True  # the run saved a state before its first step, so a missing state has been lost
    failure: str | None = None  # why the latest start failed
    id: Annotated[str, Meta(pattern="^[0-9a-f]*$")] = ""  # tells the run apart from a copy of its folder
    inputs: dict[str, str] = field(default_factory=dict)  # in a sweep: the hash of each file that the config names

    @property
    def as_asked(self) -> Config:
        """The stored config, with `defaults` filled in again to say which values the user did not give."""
        settings = keys.flatten(self.config)
        return replace(self.config, defaults={key: settings[key] for key in self.defaulted or () if key in settings})

    def may_be_default(self, key: str) -> bool:
        """Return whether the run took this setting from the defaults, or does not say."""
        return self.defaulted is None or key in self.defaulted

    def has_trained_enough(self, config: Config) -> bool:
        """Return whether training has ended, and `config` asks for no more of it."""
        if self.trained is None:
            return False
        old, new = self.config.train, config.train
        if self.trained.cause == "stop_at" and new.stop_at is not None and new.stop_at <= (old.stop_at or 0):
            return True
        more_steps = new.total_steps > old.total_steps
        more_time = (new.max_minutes or math.inf) > (old.max_minutes or math.inf)
        if new.is_offline:  # its budget is in updates
            ran_out_of_time = self.trained.seconds >= 60 * (old.max_minutes or math.inf)
            return not (more_time if ran_out_of_time else new.offline_updates > old.offline_updates)
        if self.trained.cause == "on_score" and not (more_steps or more_time):
            return True
        return new.progress(self.trained.env_steps, self.trained.seconds) >= 1


class RunFolder:
    """Reads and writes the files of one run. What it reads is upgraded to today's format.

    A user may move or delete the folder while the run trains, and start another run in its place. So once a trainer
    holds the folder, every use of `path` checks that the path still leads to that trainer's own folder.
    """

    def __init__(self, path: Path) -> None:
        self.shown = path  # as the user wrote it, for messages
        self._path = path.absolute()
        self._lock: BinaryIO | None = None
        self._folder_descriptor = -1  # while the folder is held. It follows the folder if that is moved.

    @property
    def path(self) -> Path:
        if self._lock and not _is_same_file(self._path / _LOCK, self._lock.fileno()):
            self._handle_lost_lock()
        return self._path

    @property
    def best(self) -> Path:
        return self.path / checkpoint.BEST

    @property
    def final(self) -> Path:
        return self.path / checkpoint.FINAL

    @property
    def top(self) -> Path:
        return self.path / checkpoint.TOP

    @property
    def code(self) -> Path:
        return self.path / code.FOLDER

    @property
    def evaluations(self) -> Path:
        return self.path / logs.EVALUATIONS

    @property
    def metrics(self) -> Path:
        return self.path / logs.METRICS

    @property
    def episodes(self) -> Path:
        return self.path / "episodes"

    @property
    def resume(self) -> Path:
        return self.path / "resume"

    @property
    def incoming(self) -> Path:
        return self.resume / "incoming"

    @property
    def next_version(self) -> Path:
        return self.resume / "next-version"

    def top_files(self) -> list[Path]:
        """List the checkpoints that `eval.keep_top` has kept."""
        return list(self.top.glob("version-*.safetensors"))

    def has_state(self) -> bool:
        """Return whether the folder has a saved state to resume from."""
        return any(self.resume.glob("state-*.npz"))

    def record(self) -> Record | None:
        """Read run.json, with the secrets from the private file put back. Return None if the folder is not a run."""
        with self._reading_record() as stored:
            if stored is None:
                return None
            migration.migrate_record(stored, self.path, self._best_has_void_episodes)
            record = msgspec.convert(stored, Record)
            return replace(record, config=private_config.restore_config(record.config, self.path))

    def read_evaluations(self) -> list[Evaluation]:
        """Read the scores in evaluations.jsonl."""
        return self._read_scores(self.evaluations)

    def read_evaluations_before_added_tasks(self) -> list[Evaluation]:
        """Read the scores that were put aside in earlier/ when the run got more tasks."""
        files = self.path.glob(f"earlier/other-tasks*/{self.evaluations.name}")
        return [score for file in sorted(files) for score in self._read_scores(file)]

    def _read_scores(self, file: Path) -> list[Evaluation]:
        rows = logs.read_rows(file)
        with suppress(InputError), self._reading_record() as stored:  # the log can be read without run.json
            if stored is not None:
                migration.migrate_log(rows, stored)
        try:
            return msgspec.convert(rows, list[Evaluation])
        except msgspec.ValidationError as error:
            raise InputError(f"{file}: a row is not an evaluation: {error}.") from None

    def read_best_scores(self) -> Scores:
        """Return the scores of the best version, or {} if no version has been scored."""
        return checkpoint.read_checkpoint(self.best).scores if self.best.exists() else {}

    def read_last_scores(self) -> Scores:
        """Return the scores of the version that training ended with, or {} if there are none."""
        if not self.final.exists():
            return {}
        return migration.migrated_last_scores(checkpoint.read_checkpoint(self.final).scores, self.read_best_scores())

    def write_record(self, record: Record) -> None:
        """Write run.json. The config's secrets go into a private file that only the owner can read."""
        private_file = self.path / private_config.FILE
        if config_with_secrets := private_config.encode(record.config):
            with explain_write_errors(self.resume):
                self.resume.mkdir(exist_ok=True)
            write_file(private_file, config_with_secrets, OWNER_ONLY)
        else:
            private_file.unlink(missing_ok=True)
        shareable = replace(record, config=privacy.shareable(record.config))
        fields = {"format": migration.FORMAT} | msgspec.structs.asdict(shareable)
        write_file(self.path / RECORD, msgspec.json.format(msgspec.json.encode(fields)) + b"\n")

    def note_failure(self, cause: str) -> None:
        """Record in run.json why the run failed, so that a report can say so."""
        if record := self.record():
            first_line = privacy.scrub_message(cause, record.config).strip().partition("\n")[0]
            self.write_record(replace(record, failure=first_line[:300]))

    def write_code(self, copy: dict[str, bytes]) -> None:
        """Make the code/ folder hold exactly this copy of the user's modules."""
        earlier = code.read_copy(self.code)
        with explain_write_errors(self.code):
            for name in earlier.keys() - copy.keys():
                (self.code / name).unlink()
            for name, source in copy.items() - earlier.items():
                (self.code / name).parent.mkdir(parents=True, exist_ok=True)
                write_file(self.code / name, source)

    def has_lock_file(self) -> bool:
        """Return whether a trainer has held this folder before, so that `hold` would create no file."""
        return os.access(self._path / _LOCK, os.W_OK)

    def hold(self) -> None:
        """Lock the folder against other trainers. The system frees the lock however this process ends."""
        if self._lock:
            return
        try:
            self.resume.mkdir(parents=True, exist_ok=True)
            lock = (self._path / _LOCK).open("ab")
        except OSError as error:
            raise InputError(f"cannot use {self.shown} as a run folder: {error.strerror}.") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                lock.close()
                raise InputError(
                    f"another trainer is running in {self.shown}. Stop it, or choose another --run-dir."
                ) from None
            log.warning(f"the file system of {self.shown} has no locks, so nothing keeps a second trainer out of it")
        self._lock = lock
        self._folder_descriptor = os.open(self._path, os.O_RDONLY)

    def remove_partial_files(self) -> None:
        """Delete the half-written files that a killed trainer has left."""
        temporary_name = f"*.{'[0-9a-f]' * 8}{PARTIAL}"  # exact, because the user may keep files in these folders too
        for leftover in (
            *self.resume.rglob(f"*{PARTIAL}"),
            *self.top.glob(temporary_name),
            *self.episodes.rglob(temporary_name),
            *self.path.glob(temporary_name),
        ):
            with explain_write_errors(leftover):
                leftover.unlink()

    def close(self) -> None:
        """Release the lock, if this process holds it."""
        if self._lock:
            self._lock.close()
            os.close(self._folder_descriptor)
        self._lock = None

    @contextmanager
    def _reading_record(self) -> Iterator[dict[str, Any] | None]:
        """Yield run.json as it is stored, or None if it is missing. An error in the block is blamed on the file."""
        file = self.path / RECORD
        try:
            try:
                stored = msgspec.json.decode(file.read_bytes(), type=dict)
                migration.check_format(file, stored.get("format"))
            except (FileNotFoundError, NotADirectoryError):
                stored = None
            yield stored
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"{file}: cannot read it ({error}). Its checkpoints can still be scored, and used with --init-from."
            ) from None

    def _best_has_void_episodes(self) -> bool:
        selected = self.read_best_scores().get("selected")
        return bool(selected and selected.void)

    def _handle_lost_lock(self) -> None:
        """Deal with a lock file that is no longer at its path: take it again if only resume/ is gone, or else stop."""
        if _is_same_file(self._path, self._folder_descriptor) and (self._path / RECORD).exists():
            log.warning(f"{self.shown / 'resume'} was removed while the run is live, and is made again")
            self.close()
            self.hold()
            return
        with suppress(OSError), chdir(os.curdir):
            os.fchdir(self._folder_descriptor)  # entering the folder is the portable way to learn its new path
            if self._lock and _is_same_file(_LOCK, self._lock.fileno()):
                old_path = self.shown
                self.shown = self._path = Path.cwd()  # the last save goes to the new place
                raise RunError(
                    f"{old_path} was moved, so the run saves and stops. Resume it with --run-dir {self.shown}"
                )
        raise RunError(f"{self.shown} was deleted or moved to another disk, so the run stops and writes nothing more.")


def _is_same_file(path: Path, descriptor: int) -> bool:
    return path.exists() and os.path.samestat(path.stat(), os.fstat(descriptor))


def find_run_folders(path: Path, depth: int = 8) -> Iterator[Path]:
    """Yield `path` if it is a run folder, or else the run folders up to `depth` levels below it."""
    if (path / RECORD).exists():
        yield path
    elif depth:
        for child in sorted(path.glob("*/")):
            yield from find_run_folders(child, depth - 1)
