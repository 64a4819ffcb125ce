"""A run folder: reading one, and holding one to train in."""

import errno
import fcntl
import logging
import math
import os
from collections.abc import Iterator
from contextlib import chdir, suppress
from pathlib import Path
from typing import Annotated, BinaryIO, Literal

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from mtsac.errors import InputError, RunError
from mtsac.extensions import code
from mtsac.records.migration import FORMAT, migrate_record
from mtsac.records.origin import Origin
from mtsac.records.scores import Evaluation
from mtsac.settings import keys, privacy, private_config
from mtsac.settings.schema import Config
from mtsac.store import checkpoint, logs
from mtsac.store.files import OWNER_ONLY, PARTIAL, check_format, explained, write_file

log = logging.getLogger(__name__)

RECORD, CONFIG = "run.json", "config.yaml"

_LOCK = Path("resume", "lock")

StopCause = Literal["stop_at", "on_score"]


class Ending(Struct, frozen=True):
    """How far training got. `seconds` is when it ended, before the last scores."""

    env_steps: int
    seconds: float
    cause: StopCause | None = None  # None: the budget was spent


class Record(Struct, frozen=True):
    """`run.json`. It marks the folder as a run, and holds the config that a resume starts from."""

    config: Config
    finished: Ending | None = None  # once the last scores are in too
    trained: Ending | None = None  # once the last version is saved
    origin: Origin = field(default_factory=Origin)
    format: int = FORMAT
    defaulted: tuple[str, ...] = ()  # the keys that nobody gave when the run began
    signatures: dict[str, list[float]] = field(default_factory=dict)  # a few numbers that each task gave
    outdated: tuple[int, ...] = ()  # the tasks whose code has changed since the last save
    failure: str | None = None  # of the latest start
    id: Annotated[str, Meta(pattern="^[0-9a-f]*$")] = ""  # tells the run from a copy of its folder
    inputs: dict[str, str] = field(default_factory=dict)  # in a sweep: the hash of each file that the config names

    @property
    def as_asked(self) -> Config:
        """Its config, knowing again which values were defaults."""
        settings = keys.flatten(self.config)
        return replace(self.config, defaults={key: settings[key] for key in self.defaulted if key in settings})

    def is_over_under(self, config: Config) -> bool:
        """Whether training has ended, and `config` asks for no more."""
        if self.trained is None:
            return False
        then, now = self.config.train, config.train
        if self.trained.cause == "stop_at" and now.stop_at is not None and now.stop_at <= (then.stop_at or 0):
            return True
        more_time = (now.max_minutes or math.inf) > (then.max_minutes or math.inf)
        if self.trained.cause == "on_score" and now.total_steps <= then.total_steps and not more_time:
            return True
        return now.progress(self.trained.env_steps, self.trained.seconds) >= 1


class RunFolder:
    """While it is held, none of its paths leads into another folder that has taken its place."""

    def __init__(self, path: Path) -> None:
        self.shown, self._path = path, path.absolute()  # the first is as the user wrote it
        self._lock: BinaryIO | None = None
        self._held = -1  # a descriptor of the folder itself

    @property
    def path(self) -> Path:
        if self._lock and not _is(self._path / _LOCK, self._lock.fileno()):
            self._deal_with_loss()
        return self._path

    @property
    def best(self) -> Path:
        return self.path / checkpoint.BEST

    @property
    def final(self) -> Path:
        return self.path / checkpoint.FINAL

    @property
    def top(self) -> Path:
        return self.path / "top"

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

    def record(self) -> Record | None:
        file = self.path / RECORD
        try:
            fields = msgspec.json.decode(file.read_bytes(), type=dict)
            check_format(file, fields.get("format"))
            migrate_record(fields, fields["format"])
            record = msgspec.convert(fields, Record)
            return replace(record, config=private_config.restore_config(record.config, self.path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{file}: cannot read it ({error}). Its checkpoints can still be scored, and used with --init-from."
            ) from None

    def write_record(self, record: Record) -> None:
        if whole := private_config.encode(record.config):
            with explained(self.resume):
                self.resume.mkdir(exist_ok=True)
            write_file(self.path / private_config.FILE, whole, OWNER_ONLY)
        else:
            (self.path / private_config.FILE).unlink(missing_ok=True)
        shared = replace(record, config=privacy.shareable(record.config), format=FORMAT)
        write_file(self.path / RECORD, msgspec.json.format(msgspec.json.encode(shared)) + b"\n")

    def note_failure(self, cause: str) -> None:
        if record := self.record():
            line = privacy.scrub_message(cause, record.config).strip().partition("\n")[0]
            self.write_record(replace(record, failure=line[:300]))

    def write_code(self, copy: dict[str, bytes]) -> None:
        earlier = code.read_copy(self.code)
        with explained(self.code):
            for name in earlier.keys() - copy.keys():
                (self.code / name).unlink()
            for name, source in copy.items() - earlier.items():
                (self.code / name).parent.mkdir(parents=True, exist_ok=True)
                write_file(self.code / name, source)

    def has_state(self) -> bool:
        return any(self.resume.glob("state-*.npz"))

    def read_evaluations(self) -> list[Evaluation]:
        try:
            return msgspec.convert(logs.read_rows(self.evaluations), list[Evaluation])
        except msgspec.ValidationError as error:
            raise InputError(f"{self.evaluations}: a row is not an evaluation: {error}.") from None

    def is_held_before(self) -> bool:
        """Whether a trainer has been here, and one could be now."""
        return os.access(self._path / _LOCK, os.W_OK)

    def hold(self) -> None:
        """Be the folder's only trainer. The system frees the lock however this process ends."""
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
        self._lock, self._held = lock, os.open(self._path, os.O_RDONLY)

    def remove_partial_files(self) -> None:
        ours = f"*.{'[0-9a-f]' * 8}{PARTIAL}"
        for leftover in (
            *self.resume.rglob(f"*{PARTIAL}"),
            *self.top.glob(ours),
            *self.episodes.rglob(ours),
            *self.path.glob(ours),
        ):
            with explained(leftover):
                leftover.unlink()

    def close(self) -> None:
        if self._lock:
            self._lock.close()
            os.close(self._held)
        self._lock = None

    def _deal_with_loss(self) -> None:
        if _is(self._path, self._held) and (self._path / RECORD).exists():
            log.warning(f"{self.shown / 'resume'} was removed while the run is live, and is made again")
            self.close()
            return self.hold()
        with suppress(OSError), chdir(os.curdir):
            os.fchdir(self._held)
            if self._lock and _is(_LOCK, self._lock.fileno()):  # the last save then goes there
                earlier, self.shown, self._path = self.shown, Path.cwd(), Path.cwd()
                raise RunError(
                    f"{earlier} was moved, so the run saves and stops. Resume it with --run-dir {self.shown}"
                )
        raise RunError(f"{self.shown} was deleted or moved to another disk, so the run stops and writes nothing more.")


def _is(path: Path, descriptor: int) -> bool:
    return path.exists() and os.path.samestat(path.stat(), os.fstat(descriptor))


def find_run_folders(path: Path, depth: int = 8) -> Iterator[Path]:
    if (path / RECORD).exists():
        yield path
    elif depth:
        for child in sorted(path.glob("*/")):
            yield from find_run_folders(child, depth - 1)
