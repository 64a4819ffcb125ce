"""The owner of a run's life. It alone decides what stage a folder is at, and moves it to the next."""

import enum
import itertools
import json
import logging
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mtsac.config.loading import resolved_yaml
from mtsac.config.resuming import resumed
from mtsac.datasets.inputs import InputHashes
from mtsac.envs.task_set import TaskSet
from mtsac.errors import InputError
from mtsac.extensions import code
from mtsac.records import identity, migration
from mtsac.records.migration import FORMAT
from mtsac.records.origin import Assistance, Origin
from mtsac.service import provenance
from mtsac.settings import keys, privacy
from mtsac.settings.schema import FOLLOW_THE_TASKS, Config, take_turns
from mtsac.store import logs
from mtsac.store.checkpoint import write_checkpoint
from mtsac.store.files import explained, replacing, write_file
from mtsac.store.history import History
from mtsac.store.pending import Pending
from mtsac.store.resume import Arrays, ResumeStates, VersionNumbers
from mtsac.store.run_folder import CONFIG, RECORD, Ending, Record, RunFolder
from mtsac.wire.connection import FILE_NAME
from mtsac.workers import listening

log = logging.getLogger(__name__)


class Stage(enum.Enum):
    NEW = enum.auto()
    RESUME = enum.auto()  # there is a saved state, and budget left
    SCORE = enum.auto()  # training is over, and some of the last scores are missing
    DONE = enum.auto()


class Run:
    """Opening one changes nothing in its folder. `config` is what was asked for, over what the folder holds."""

    def __init__(self, folder: RunFolder, asked: Config, trusted: bool = False) -> None:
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
        provenance.require_own(folder, self.config, asked, trusted)
        self.known_tasks = record.config.task_names if record and bound else ()
        # Scores over other tasks, or with other heads, do not compare.
        self.tasks_changed = bool(record and bound and _scored_tasks(record.config) != _scored_tasks(self.config))
        self.stage = self._stage_of(record) if record and bound else Stage.NEW
        if self.stage is Stage.RESUME:
            _say_what_is_kept(asked, self.config)

    def require_same_inputs(self) -> None:
        """Refuse to begin a sweep's run with other demonstrations, or another teacher, than the sweep began with."""
        if self._record and (path := InputHashes().find_changed(self.config, self._record.inputs)):
            raise InputError(f"{path} has changed since the sweep that {self.folder.shown} is part of began.")

    def changed_tasks(self, config: Config, signatures: dict[str, list[float]]) -> list[int]:
        """List the tasks that have changed since the run's saved state was made."""
        if self.stage is Stage.NEW:
            return []
        return sorted({*self.record.outdated, *provenance.changed_tasks(self.record, TaskSet(config), signatures)})

    @property
    def earlier_help(self) -> Origin:
        """The origin that says what the run has been given before this start."""
        return Origin() if self.stage is Stage.NEW else self.record.origin

    @property
    def repeatable_tasks(self) -> Collection[str]:
        """The names of the tasks in which a seed decides everything."""
        return self._next.signatures.keys()

    def claim(self, config: Config, copy: code.Copy, signatures: dict[str, list[float]], helped: Origin) -> None:
        """Take the folder, to go on under `config`, with this copy of the user's modules, and with this help."""
        self.folder.hold()
        if self.folder.record() != self._record:
            raise InputError(f"another trainer has just used {self.folder.shown}. Run the command again.")
        defaulted = tuple(self.config.defaults) if self.stage is Stage.NEW else self.record.defaulted
        self.config, self.tasks, self._copy = config, TaskSet(config), copy
        self.tasks.origin = replace(self.tasks.origin, given=helped.given, demonstrated_seeds=helped.demonstrated_seeds)
        self.folder.remove_partial_files()
        run_id = self._take_id()
        inputs = self._record.inputs if self._record else {}
        self._next = Record(
            config, origin=self.tasks.origin, defaulted=defaulted, signatures=signatures, id=run_id, inputs=inputs
        )
        if self.stage is Stage.NEW:
            self._write_settings()
        else:
            self._retire_scores()
            if config.external or self.record.id:  # workers and loops go by the id as soon as they join
                self._update_record(id=run_id)

    @property
    def record(self) -> Record:
        assert self._record is not None
        return self._record

    def restore(self, apply: Callable[[dict[str, Any], Arrays], None]) -> float:
        """Pass the saved state to `apply`, bring the folder in line with it, and return the run's age in seconds."""
        values = ResumeStates(self.folder.resume).restore(apply, self.record.config)
        saved_at = values.get("seconds", 0.0)
        if self.stage is Stage.RESUME:
            self._say_how_rates_move(self.record.config, values["training"]["steps"] if values else 0, saved_at)
            if ended := self.record.trained:
                self._put_aside(f"at-{ended.env_steps}-steps", self.folder.best, self.folder.final)
            self._write_settings()
        self.history.repair_logs(saved_at)
        return max(saved_at, self.history.latest.seconds if self.history.latest else 0.0)

    def save(self, values: dict[str, Any], arrays: Arrays) -> None:
        ResumeStates(self.folder.resume).save(values, arrays)
        if self.record.outdated:
            self._update_record(outdated=())

    def add_given(self, given: Iterable[Assistance]) -> None:
        """Record help that has come in while the run trains."""
        if (origin := self.record.origin.with_given(given)) != self.record.origin:
            self._update_record(origin=origin)

    def log_metrics(self, row: logs.Row) -> None:
        logs.append_row(self.folder.metrics, row)

    def version_numbers(self) -> VersionNumbers:
        return VersionNumbers(self.folder, self.history.highest_version)

    def end_training(self, ending: Ending) -> None:
        """Call once the state and the last version are saved."""
        self._update_record(trained=ending)
        self.stage = Stage.SCORE

    @property
    def ending(self) -> Ending:
        assert self.record.trained
        return self.record.trained

    def finish(self) -> None:
        self._update_record(finished=self.ending)
        self.stage = Stage.DONE

    def _stage_of(self, record: Record) -> Stage:
        spent, history, where = record.is_over_under(self.config), self.history, self.folder.shown
        history.require_best()
        if self.tasks_changed and (ended := record.trained):
            if self.config.train.progress(ended.env_steps, ended.seconds) >= 1:
                raise InputError(
                    f"{where} has spent its budget, so it cannot go on with other tasks. "
                    "Raise 'train.total_steps' or 'train.max_minutes' too."
                )
            spent = False
        if spent and history.final:
            checks = history.best.checks if history.best else {}
            due = TaskSet(self.config).final_plans(record.origin.demonstrated_seeds).keys()
            never_due = not migration.had_final_scores(record.format, is_benchmark="official" in due)
            scored = history.final.evaluation or not self.config.eval.episodes
            complete = scored and (never_due or due <= checks.keys())
            return Stage.DONE if complete and record.finished else Stage.SCORE
        if self.folder.has_state():
            return Stage.RESUME
        if not (migration.saved_at_the_start(record.format) or record.trained) and self.folder.next_version.exists():
            return Stage.RESUME  # killed before its first save
        lost = "final.safetensors, and no saved state to make it from" if spent else "saved state in resume/"
        raise InputError(
            f"{where} has no {lost}, so it cannot go on. Nothing was changed. To start from its policy, "
            f"use a new --run-dir with --init-from {where}."
        )

    def _take_id(self) -> str:
        """Return the run's id, and make this folder its home. A copy gets a new id, new keys and a new port."""
        folder, homes = self.folder, identity.read_homes(self.folder.path)
        run_id = self._record.id if self._record else ""
        if not run_id and (key := listening.earlier_trainer_key(folder)):
            run_id = identity.id_from_key(key)
        if run_id and (original := identity.find_original(folder.path, run_id)):
            log.info(f"{folder.shown} is a copy of {original}, so it goes on as a run of its own")
            listening.forget_keys(folder)
            homes[run_id], run_id = str(original), ""
        run_id = run_id or secrets.token_hex(8)
        write_file(folder.path / identity.HOMES, json.dumps(homes | {run_id: str(folder.path.resolve())}).encode())
        identity.remember_home(run_id, folder.path)
        return run_id

    def _require_empty(self) -> None:
        folder = self.folder
        files = folder.best, folder.final, folder.evaluations, folder.metrics, folder.path / CONFIG, folder.top
        for path in (*files, folder.code, folder.episodes, folder.path / FILE_NAME, *folder.resume.glob("state-*")):
            if path.exists():
                raise InputError(
                    f"{path} is in the way: {folder.shown} has no {RECORD}, so it is no run to go on with. "
                    "Choose another --run-dir; --init-from starts from a checkpoint."
                )

    def _retire_scores(self) -> None:
        """Those of other code or other tasks go to earlier/. Where the tasks are the same, the best is scored again."""
        folder, record, best, last = self.folder, self.record, self.history.best, self.history.final
        changed = provenance.changed_tasks(record, self.tasks, self._next.signatures)
        counted_otherwise = (
            not migration.counted_voids_as_today(record.format) and best and best.evaluation and best.evaluation.void
        )
        if not (self.tasks_changed or changed or provenance.network_has_changed(record) or counted_otherwise):
            return
        names = ", ".join(f"'{self.config.task_names[task]}'" for task in changed)
        why = "other tasks, so" if self.tasks_changed else "other code, so its best version is scored again, and"
        log.info(
            f"the run goes on with {why} no earlier score competes"
            + f". Replay starts afresh for {names}." * bool(changed)
        )
        scored = [folder.best, folder.final, folder.evaluations, *folder.top.glob("version-*.safetensors")]
        if self.tasks_changed:  # those that wait for a score have no head for a new task
            scored += [path for name in ("waiting", "tied") for path in Pending(folder, name).files]
        states = sorted(folder.resume.glob("state-*.npz"))[-1:] if changed else []
        self._put_aside("other-tasks" if self.tasks_changed else "other-code", *scored, *states)
        if best and not self.tasks_changed:
            Pending(folder, "waiting").put(replace(best, evaluation=None, checks={}))
        if last and self.stage is Stage.SCORE:
            write_checkpoint(folder.final, replace(last, evaluation=None, checks={}, origin=self.tasks.origin))
            scored.remove(folder.final)
        with explained(folder.path):
            for file in reversed(scored):  # rows without their best file would be taken for damage
                file.unlink(missing_ok=True)
        self.history = History(folder, self.history.highest_version)
        self._update_record(
            origin=self.tasks.origin,
            signatures=self._next.signatures,
            finished=None,
            outdated=tuple({*record.outdated, *changed}),
        )
        self._write_code()

    def _write_settings(self) -> None:
        file, text = self.folder.path / CONFIG, resolved_yaml(self.config).encode()
        if file.is_file() and file.read_bytes() != text:
            self._put_aside("settings", file)
        self._record = replace(self._next, outdated=self._record.outdated if self._record else ())
        self.folder.write_record(self._record)
        write_file(file, text)
        self._write_code()

    def _write_code(self) -> None:
        if not (earlier := code.read_copy(self.folder.code)).items() <= self._copy.items():
            self._put_aside("code", *(self.folder.code / name for name in earlier))
        self.folder.write_code(self._copy)
        provenance.remember_as_own(self.folder, self.record.config)

    def _update_record(self, **changes: Any) -> None:
        self._record = replace(self.record, format=FORMAT, **changes)
        self.folder.write_record(self._record)

    def _put_aside(self, name: str, *files: Path) -> None:
        """Keep a copy of what is about to be replaced."""
        if not (found := [file.relative_to(self.folder.path) for file in files if file.exists()]):
            return
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        folder = next(path for one in names if not (path := self.folder.path / "earlier" / one).exists())
        for file in found:
            with explained(folder), (self.folder.path / file).open("rb") as source:
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                with replacing(folder / file) as target:
                    shutil.copyfileobj(source, target)
        log.info(f"kept the earlier {', '.join(dict.fromkeys(file.parts[0] for file in found))} in {folder}")

    def _say_how_rates_move(self, before: Config, steps: int, seconds: float) -> None:
        old, new = (one.train.learning_rate_share(one.train.progress(steps, seconds)) for one in (before, self.config))
        if new > 1.01 * old and not take_turns(self.config.tasks):
            log.info(f"schedules follow the new budget: learning rates go from {old:.0%} to {new:.0%} of their first")


def _scored_tasks(config: Config) -> object:
    return config.task_names, config.held_out


def _say_what_is_kept(asked: Config, config: Config) -> None:
    fresh, stored = (keys.flatten(privacy.shareable(one)) for one in (asked, config))
    if kept := [
        f"{key}={stored[key]}" for key in asked.defaults.keys() - FOLLOW_THE_TASKS if stored[key] != fresh[key]
    ]:
        log.info(f"keeping the run's own {', '.join(sorted(kept))}")
