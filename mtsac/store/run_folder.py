"""A run folder: reading one, and claiming one to train in."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from mtsac.core.scores import Evaluation
from mtsac.core.settings import Config
from mtsac.errors import InputError
from mtsac.store import checkpoint, logs
from mtsac.store.files import FORMAT, PARTIAL, check_format, write_file

RECORD, CONFIG = "run.json", "config.yaml"


class Ending(Struct, frozen=True):
    """How far a finished run got. `seconds` is when training ended, before the last scores."""

    env_steps: int
    seconds: float


class Record(Struct, frozen=True):
    """`run.json`. It marks the folder as a run, and holds the config that resuming is checked against."""

    config: Config
    finished: Ending | None = None
    format: int = FORMAT

    def is_done_under(self, config: Config) -> bool:
        if self.finished is None:
            return False
        minutes = config.train.max_minutes
        return self.finished.env_steps >= config.train.total_steps or bool(
            minutes and self.finished.seconds >= 60 * minutes
        )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self.final, self.top = path / checkpoint.BEST, path / checkpoint.FINAL, path / "top"
        self.evaluations, self.metrics = path / logs.EVALUATIONS, path / logs.METRICS
        self.resume = path / "resume"

    def record(self) -> Record | None:
        file = self.path / RECORD
        try:
            fields = msgspec.json.decode(file.read_bytes(), type=dict)
            check_format(file, fields.get("format"))
            return msgspec.convert(fields, Record)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            raise InputError(f"{file}: cannot read it: {error}.") from None

    def write_record(self, record: Record) -> None:
        write_file(self.path / RECORD, msgspec.json.format(msgspec.json.encode(record)) + b"\n")

    def has_state(self) -> bool:
        return any(self.resume.glob("state-*.npz"))

    def has_progress(self) -> bool:
        """A start that failed before it saved anything binds the folder to no settings."""
        return self.has_state() or self.best.exists() or self.final.exists()

    def read_evaluations(self) -> list[Evaluation]:
        try:
            return msgspec.convert(logs.read_rows(self.evaluations), list[Evaluation])
        except msgspec.ValidationError as error:
            raise InputError(f"{self.evaluations}: a row is not an evaluation: {error}.") from None

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Be the folder's only trainer. The system frees the lock however this process ends."""
        if self.record() is None:
            for path in (self.best, self.final, self.evaluations, self.metrics, self.path / CONFIG):
                if path.exists():
                    raise InputError(
                        f"{path} is in the way, and {self.path} is not a run folder. Choose another --run-dir."
                    )
        try:
            self.resume.mkdir(parents=True, exist_ok=True)
            lock = (self.resume / "lock").open("ab")
        except OSError as error:
            raise InputError(f"cannot use {self.path} as a run folder: {error.strerror}.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another trainer is running in {self.path}. Stop it, or choose another --run-dir."
                ) from None
            for leftover in (*self.resume.glob(f"*{PARTIAL}"), *self.top.glob(f"*{PARTIAL}")):
                leftover.unlink()
            yield
