"""The owner of a run's life. It alone decides what stage a folder is at, and moves it to the next."""

import enum
import itertools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from mtsac.config.loading import resolved_yaml
from mtsac.config.resuming import resumed
from mtsac.core import keys
from mtsac.core.settings import Config
from mtsac.errors import InputError
from mtsac.service.history import History
from mtsac.store import logs
from mtsac.store.files import FORMAT, explained, write_file
from mtsac.store.resume import Arrays, ResumeStates, VersionNumbers
from mtsac.store.run_folder import CONFIG, RECORD, Ending, Record, RunFolder
from mtsac.suites.task_set import TaskSet

log = logging.getLogger(__name__)


class Stage(enum.Enum):
    NEW = enum.auto()
    RESUME = enum.auto()  # there is a saved state, and budget left
    SCORE = enum.auto()  # training is over, and some of the last scores are missing
    DONE = enum.auto()


class Run:
    """Opening one changes nothing in its folder. `config` is what was asked for, over what the folder holds."""

    def __init__(self, folder: RunFolder, asked: Config) -> None:
        self.folder = folder
        if folder.is_held_before():
            folder.hold()
        self._record = record = folder.record()
        if record is None:
            self._require_empty()
        self.history = History(folder)
        # A start that failed before it saved anything binds the folder to no settings.
        bound = record and (folder.has_state() or record.trained or not self.history.is_empty)
        self.config = resumed(record.config, asked, str(folder.shown)) if record and bound else asked
        self.stage = self._stage_of(record) if record and bound else Stage.NEW
        if self.stage is Stage.RESUME:
            _say_what_is_kept(asked, self.config)

    def claim(self, config: Config) -> None:
        """Take the folder, to go on under `config`."""
        self.folder.hold()
        if self.folder.record() != self._record:
            raise InputError(f"another trainer has just used {self.folder.shown}. Run the command again.")
        self.config, self.tasks = config, TaskSet(config)
        self.folder.remove_partial_files()
        if self.stage is Stage.NEW:
            self._write_settings()

    def restore(self, apply: Callable[[dict[str, Any], Arrays], None]) -> float:
        """Pass the saved state to `apply`, bring the folder in line with it, and return the run's age in seconds."""
        values = ResumeStates(self.folder.resume).restore(apply)
        saved_at = values.get("seconds", 0.0)
        assert self._record is not None
        if self.stage is Stage.RESUME:
            for change in self._record.origin.differences(self.tasks.origin, "before", "now"):
                log.warning(f"the run goes on with other code: {change}")
            self._say_how_rates_move(self._record.config, values["training"]["steps"] if values else 0, saved_at)
            if ended := self._record.trained:
                self._put_aside(f"at-{ended.env_steps}-steps", self.folder.best, self.folder.final)
            self._write_settings()
        self.history.repair_logs(saved_at)
        return max(saved_at, self.history.latest.seconds if self.history.latest else 0.0)

    def save(self, values: dict[str, Any], arrays: Arrays) -> None:
        ResumeStates(self.folder.resume).save(values, arrays)

    def log_metrics(self, row: logs.Row) -> None:
        logs.append_row(self.folder.metrics, row)

    def version_numbers(self) -> VersionNumbers:
        return VersionNumbers(lambda: self.folder.resume / "next-version", self.history.highest_version)

    def end_training(self, ending: Ending) -> None:
        """Call once the state and the last version are saved."""
        self._update_record(trained=ending)
        self.stage = Stage.SCORE

    @property
    def ending(self) -> Ending:
        assert self._record and self._record.trained
        return self._record.trained

    def finish(self) -> None:
        self._update_record(finished=self.ending)
        self.stage = Stage.DONE

    def _stage_of(self, record: Record) -> Stage:
        spent, history, where = record.is_over_under(self.config), self.history, self.folder.shown
        history.require_best()
        if spent and history.final:
            checks, due = history.best.checks if history.best else {}, TaskSet(self.config).final_plans().keys()
            never_due = record.format == 1 and "official" not in due  # then, only a benchmark had final scores
            complete = history.final.evaluation and (never_due or due <= checks.keys())
            return Stage.DONE if complete and record.finished else Stage.SCORE
        if self.folder.has_state():
            return Stage.RESUME
        if record.format == 1 and not record.trained and (self.folder.resume / "next-version").exists():
            return Stage.RESUME  # killed before its first save, which later formats make at once
        lost = "final.safetensors, and no saved state to make it from" if spent else "saved state in resume/"
        raise InputError(
            f"{where} has no {lost}, so it cannot go on. Nothing was changed. To start from its policy, "
            f"use a new --run-dir with --init-from {where}."
        )

    def _require_empty(self) -> None:
        folder = self.folder
        files = folder.best, folder.final, folder.evaluations, folder.metrics, folder.path / CONFIG, folder.top
        for path in (*files, *folder.resume.glob("state-*")):
            if path.exists():
                raise InputError(
                    f"{path} is in the way: {folder.shown} has no {RECORD}, so it is no run to go on with. "
                    "Choose another --run-dir; --init-from starts from a checkpoint."
                )

    def _write_settings(self) -> None:
        file, text = self.folder.path / CONFIG, resolved_yaml(self.config).encode()
        if file.is_file() and file.read_bytes() != text:
            self._put_aside("settings", file)
        self._record = Record(self.config, origin=self.tasks.origin)
        self.folder.write_record(self._record)
        write_file(file, text)

    def _update_record(self, **changes: Ending) -> None:
        assert self._record is not None
        self._record = msgspec.structs.replace(self._record, format=FORMAT, **changes)
        self.folder.write_record(self._record)

    def _put_aside(self, name: str, *files: Path) -> None:
        """Keep a copy of what is about to be replaced."""
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        folder = next(path for one in names if not (path := self.folder.path / "earlier" / one).exists())
        with explained(folder):
            folder.mkdir(parents=True)
            for file in filter(Path.exists, files):
                write_file(folder / file.name, file.read_bytes())
        log.info(f"kept the earlier {' and '.join(file.name for file in files if file.exists())} in {folder}")

    def _say_how_rates_move(self, before: Config, steps: int, seconds: float) -> None:
        old, new = (one.train.learning_rate_share(one.train.progress(steps, seconds)) for one in (before, self.config))
        if new > 1.01 * old:
            log.warning(
                f"schedules follow the new budget, so learning rates go back from {old:.0%} to {new:.0%} of their "
                "first values. Scale the rates down to avoid that."
            )


def _say_what_is_kept(asked: Config, config: Config) -> None:
    fresh = keys.flatten(asked)
    if kept := [f"{key}={value}" for key, value in keys.flatten(config).items() if value != fresh[key]]:
        log.info(f"keeping the run's own {', '.join(kept)}")
