"""The life cycle of a run folder: new, resuming, waiting for its final scores, or done.

A start of the trainer uses a `Run` in this order:

    run = Run(folder, config)   # reads the folder and decides the stage; changes nothing
    run.claim(...)              # once every check has passed; writes from here on
    run.restore(...)            # then run.save(...) as training goes on
    run.end_training(...)
    run.finish()                # once the final scores are in
"""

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

from mtsac.config.defaults import stated_settings
from mtsac.config.loading import resolved_yaml
from mtsac.config.resuming import resumed
from mtsac.datasets.inputs import InputHashes
from mtsac.envs.task_set import TaskSet
from mtsac.errors import InputError
from mtsac.extensions import code
from mtsac.records import identity
from mtsac.records.origin import Assistance, Origin
from mtsac.service import provenance
from mtsac.settings import keys, privacy
from mtsac.settings.schema import FOLLOW_THE_TASKS, Config, has_phases
from mtsac.store import logs
from mtsac.store.checkpoint import Checkpoint, write_checkpoint
from mtsac.store.files import explain_write_errors, replacing, write_file
from mtsac.store.history import History
from mtsac.store.pending import PendingCheckpoints
from mtsac.store.resume import Arrays, ResumeStates, VersionNumbers
from mtsac.store.run_folder import CONFIG, RECORD, Ending, Record, RunFolder
from mtsac.wire.connection import FILE_NAME
from mtsac.workers import listening

log = logging.getLogger(__name__)


class Stage(enum.Enum):
    """What a start of the trainer has left to do."""

    NEW = enum.auto()
    RESUME = enum.auto()  # there is a saved state, and some budget is left
    SCORE = enum.auto()  # training is over, and some of the final scores are missing
    DONE = enum.auto()


class Run:
    """A run folder that has been opened to train in. Only this class decides its stage, and moves it to the next.

    `config` is the folder's stored config, with the settings that the user gave in `asked` on top.
    """

    def __init__(self, folder: RunFolder, asked: Config, trusted: bool = False) -> None:
        self.folder = folder
        if folder.has_lock_file():
            folder.hold()
        self._record = folder.record()
        if self._record is None:
            self._require_empty()
        self.history = History(folder)

        # If an earlier start failed before it saved anything, the folder may begin again with any settings.
        earlier = self._record
        if earlier and not (folder.has_state() or earlier.trained) and self.history.is_empty:
            earlier = None
        self.config = resumed(earlier.config, asked, str(folder.shown)) if earlier else asked
        provenance.require_trusted(folder, self.config, asked, trusted)
        self.known_tasks = earlier.config.task_names if earlier else ()
        # Scores over other tasks, or with other heads for held-out tasks, cannot be compared with new scores.
        self.tasks_changed = bool(earlier and _scored_tasks(earlier.config) != _scored_tasks(self.config))
        self.stage = self._find_stage(earlier) if earlier else Stage.NEW
        if self.stage is Stage.RESUME:
            _log_kept_settings(asked, self.config)

    @property
    def record(self) -> Record:
        """The contents of run.json. A new run has none until it is claimed."""
        assert self._record is not None
        return self._record

    @property
    def ending(self) -> Ending:
        """How far training got. Use this only once training has ended."""
        assert self.record.trained
        return self.record.trained

    @property
    def earlier_assistance(self) -> Origin:
        """The origin that lists the demonstrations and other help that the run had before this start."""
        return Origin() if self.stage is Stage.NEW else self.record.origin

    @property
    def repeatable_tasks(self) -> Collection[str]:
        """The names of the tasks that give the same episode for the same seed and actions. Use this after `claim`."""
        return self._new_record.signatures.keys()

    def require_same_inputs(self) -> None:
        """Refuse to begin a sweep's run with other demonstrations, or another teacher, than the sweep began with."""
        if self._record and (path := InputHashes().find_changed(self.config, self._record.inputs)):
            raise InputError(f"{path} has changed since the sweep that {self.folder.shown} is part of began.")

    def changed_tasks(self, config: Config, signatures: dict[str, list[float]]) -> list[int]:
        """List the tasks that have changed since the run last saved its state."""
        if self.stage is Stage.NEW:
            return []
        return sorted({*self.record.outdated, *provenance.changed_tasks(self.record, TaskSet(config), signatures)})

    def claim(self, config: Config, copy: code.Copy, signatures: dict[str, list[float]], helped: Origin) -> None:
        """Lock the folder and begin to write in it. Call this once it is certain that the run goes on.

        `copy` holds the user's modules, `signatures` each task's first numbers, and `helped` all help so far.
        """
        self.folder.hold()
        if self.folder.record() != self._record:
            raise InputError(f"another trainer has just used {self.folder.shown}. Run the command again.")
        defaulted = tuple(self.config.defaults) if self.stage is Stage.NEW else self.record.defaulted
        self.config = config
        self._code_copy = copy
        self.tasks = TaskSet(config)
        self.tasks.origin = replace(self.tasks.origin, given=helped.given, demonstrated_seeds=helped.demonstrated_seeds)
        self.folder.remove_partial_files()
        run_id = self._take_id()
        # A resumed run writes this record only after its saved state has loaded.
        self._new_record = Record(
            config,
            origin=self.tasks.origin,
            defaulted=defaulted,
            signatures=signatures,
            id=run_id,
            inputs=self._record.inputs if self._record else {},
        )
        if self.stage is Stage.NEW:
            self._write_settings()
        else:
            self._retire_stale_scores()
            if config.external or self.record.id:  # workers and clients need the id as soon as they join
                self._update_record(id=run_id)

    def restore(self, apply: Callable[[dict[str, Any], Arrays], None]) -> float:
        """Pass the saved state to `apply`, roll the logs back to that state, and return the run's age in seconds."""
        values = ResumeStates(self.folder.resume).restore(apply, self.record.config)
        saved_at = values.get("seconds", 0.0)
        if self.stage is Stage.RESUME:
            steps = values["training"]["steps"] if values else 0
            self._log_learning_rate_jump(self.record.config, steps, saved_at)
            if ending := self.record.trained:
                self._archive(f"at-{ending.env_steps}-steps", self.folder.best, self.folder.final)
            self._write_settings()
        self.history.repair_logs(saved_at)
        return max(saved_at, self.history.latest.seconds if self.history.latest else 0.0)

    def save(self, values: dict[str, Any], arrays: Arrays) -> None:
        """Save the trainer's state, for a later resume."""
        ResumeStates(self.folder.resume).save(values, arrays)
        if self.record.outdated:
            self._update_record(outdated=())

    def add_given(self, given: Iterable[Assistance]) -> None:
        """Record help, such as corrections, that has come in while the run trains."""
        origin = self.record.origin.with_given(given)
        if origin != self.record.origin:
            self._update_record(origin=origin)

    def log_metrics(self, row: logs.Row) -> None:
        """Append a row to metrics.jsonl."""
        logs.append_row(self.folder.metrics, row)

    def version_numbers(self) -> VersionNumbers:
        """Open the counter of policy versions, which goes on above every number that the run has used."""
        return VersionNumbers(self.folder, self.history.highest_version)

    def end_training(self, ending: Ending) -> None:
        """Record that training is over. Call this after the state and the last version are saved."""
        self._update_record(trained=ending)
        self.stage = Stage.SCORE

    def finish(self) -> None:
        """Record that the final scores are in."""
        self._update_record(finished=self.ending)
        self.stage = Stage.DONE

    def _find_stage(self, record: Record) -> Stage:
        """Decide the stage of a run that has begun. Refuse a folder that has lost what that stage needs."""
        where = self.folder.shown
        self.history.require_best()
        training_is_over = record.has_trained_enough(self.config)
        if self.tasks_changed and record.trained:
            if self.config.train.progress(record.trained.env_steps, record.trained.seconds) >= 1:
                raise InputError(
                    f"{where} has spent its budget, so it cannot go on with other tasks. "
                    "Raise 'train.total_steps' or 'train.max_minutes' too."
                )
            training_is_over = False

        if training_is_over and self.history.final:
            return Stage.DONE if record.finished and self._has_all_scores(self.history.final) else Stage.SCORE
        killed_before_first_save = not (record.saved_at_start or record.trained) and self.folder.next_version.exists()
        if self.folder.has_state() or killed_before_first_save:
            return Stage.RESUME
        lost = "final.safetensors, and no saved state to make it from" if training_is_over else "saved state in resume/"
        raise InputError(
            f"{where} has no {lost}, so it cannot go on. Nothing was changed. To start from its policy, "
            f"use a new --run-dir with --init-from {where}."
        )

    def _has_all_scores(self, last: Checkpoint) -> bool:
        """Return whether the last version is scored, and the best version has the final scores that are due."""
        if self.config.is_scored and not last.evaluation:
            return False
        due = TaskSet(self.config).final_plans(self.record.origin.demonstrated_seeds)
        done = self.history.best.checks if self.history.best else {}
        return not self.ending.has_final_scores or due.keys() <= done.keys()

    def _take_id(self) -> str:
        """Return the run's id, and register this folder as the run's home. A copy gets a new id, keys and port."""
        folder = self.folder
        homes = identity.read_homes(folder.path)
        run_id = self._record.id if self._record else ""
        if not run_id and (key := listening.earlier_trainer_key(folder)):
            run_id = identity.id_from_key(key)
        if run_id and (original := identity.find_original(folder.path, run_id)):
            log.info(f"{folder.shown} is a copy of {original}, so it goes on as a run of its own")
            listening.forget_keys(folder)
            homes[run_id] = str(original)
            run_id = ""
        run_id = run_id or secrets.token_hex(8)
        homes[run_id] = str(folder.path.resolve())
        write_file(folder.path / identity.HOMES, json.dumps(homes).encode())
        identity.remember_home(run_id, folder.path)
        return run_id

    def _require_empty(self) -> None:
        """Refuse a folder that is not a run, if a new run would overwrite any of its files."""
        folder = self.folder
        files = folder.best, folder.final, folder.evaluations, folder.metrics, folder.path / CONFIG, folder.top
        for path in (*files, folder.code, folder.episodes, folder.path / FILE_NAME, *folder.resume.glob("state-*")):
            if path.exists():
                raise InputError(
                    f"{path} is in the way: {folder.shown} has no {RECORD}, so it is no run to go on with. "
                    "Choose another --run-dir; --init-from starts from a checkpoint."
                )

    def _retire_stale_scores(self) -> None:
        """Move scores that other code or other tasks earned to earlier/, so that they compete with no new score.

        If the run still has the same list of tasks, its best version is queued to be scored again.
        """
        folder, record = self.folder, self.record
        changed = provenance.changed_tasks(record, self.tasks, self._new_record.signatures)
        if not (self.tasks_changed or changed or record.stale_scores or provenance.network_has_changed(record)):
            return
        self._log_retirement(changed)

        scored = [folder.best, folder.final, folder.evaluations, *folder.top_files()]
        if self.tasks_changed:  # versions that wait for a score have no head for a new task
            scored += [*PendingCheckpoints(folder, "waiting").files, *PendingCheckpoints(folder, "tied").files]
        newest_state = sorted(folder.resume.glob("state-*.npz"))[-1:] if changed else []  # it has the old replay rows
        self._archive("other-tasks" if self.tasks_changed else "other-code", *scored, *newest_state)

        best, last = self.history.best, self.history.final
        if best and not self.tasks_changed:
            PendingCheckpoints(folder, "waiting").put(replace(best, evaluation=None, checks={}))
        if last and self.stage is Stage.SCORE:
            write_checkpoint(folder.final, replace(last, evaluation=None, checks={}, origin=self.tasks.origin))
            scored.remove(folder.final)
        with explain_write_errors(folder.path):
            for file in reversed(scored):  # the best file goes last: a log without it would look like damage
                file.unlink(missing_ok=True)

        self.history = History(folder, retired_version=self.history.highest_version)
        self._update_record(
            origin=self.tasks.origin,
            signatures=self._new_record.signatures,
            finished=None,
            stale_scores=False,
            outdated=tuple({*record.outdated, *changed}),
        )
        self._write_code()

    def _log_retirement(self, changed_tasks: list[int]) -> None:
        if self.tasks_changed:
            message = "the run goes on with other tasks, so no earlier score competes"
        else:
            message = (
                "the run goes on with other code, so its best version is scored again, and no earlier score competes"
            )
        names = {task: f"'{self.config.task_names[task]}'" for task in changed_tasks}
        if simulated := [name for task, name in names.items() if task not in self.config.external]:
            message += f". Replay starts afresh for {', '.join(simulated)}"
        if external := [name for task, name in names.items() if task in self.config.external]:
            message += (
                f". The stored episodes of {', '.join(external)} stay in replay, "
                "unless the next episodes show that the rewards have changed"
            )
        log.info(f"{message}." if changed_tasks else message)

    def _write_settings(self) -> None:
        """Write this start's run.json, config.yaml and code/."""
        file = self.folder.path / CONFIG
        text = resolved_yaml(self.config).encode()
        if file.is_file() and file.read_bytes() != text:
            self._archive("settings", file)
        self._record = replace(self._new_record, outdated=self._record.outdated if self._record else ())
        self.folder.write_record(self._record)
        write_file(file, text)
        self._write_code()

    def _write_code(self) -> None:
        earlier = code.read_copy(self.folder.code)
        if any(self._code_copy.get(name) != source for name, source in earlier.items()):
            self._archive("code", *(self.folder.code / name for name in earlier))
        self.folder.write_code(self._code_copy)
        provenance.remember_as_own(self.folder, self.record.config)

    def _update_record(self, **changes: Any) -> None:
        self._record = replace(self.record, **changes)
        self.folder.write_record(self._record)

    def _archive(self, name: str, *files: Path) -> None:
        """Copy files that are about to be replaced into earlier/NAME, or into earlier/NAME-2 if that exists."""
        root = self.folder.path
        existing = [file.relative_to(root) for file in files if file.exists()]
        if not existing:
            return
        archive = root / "earlier" / name
        numbers = itertools.count(2)
        while archive.exists():
            archive = archive.with_name(f"{name}-{next(numbers)}")
        for file in existing:
            with explain_write_errors(archive), (root / file).open("rb") as source:
                (archive / file).parent.mkdir(parents=True, exist_ok=True)
                with replacing(archive / file) as target:
                    shutil.copyfileobj(source, target)
        log.info(f"kept the earlier {', '.join(dict.fromkeys(file.parts[0] for file in existing))} in {archive}")

    def _log_learning_rate_jump(self, old_config: Config, steps: int, seconds: float) -> None:
        """Tell the user if a larger budget moves the run back to an earlier point of its learning rate schedule."""
        old = old_config.train.learning_rate_share(old_config.train.progress(steps, seconds))
        new = self.config.train.learning_rate_share(self.config.train.progress(steps, seconds))
        if new > 1.01 * old and not has_phases(self.config.tasks):
            log.info(f"schedules follow the new budget: learning rates go from {old:.0%} to {new:.0%} of their first")


def _scored_tasks(config: Config) -> object:
    return config.task_names, config.held_out


def _log_kept_settings(asked: Config, config: Config) -> None:
    """Name the settings that the user left out, and whose stored values differ from today's defaults."""
    defaults = keys.flatten(privacy.shareable(asked))
    stored = keys.flatten(privacy.shareable(config))
    provisional = FOLLOW_THE_TASKS - stated_settings(asked).keys()
    left_out = asked.defaults.keys() - provisional
    if kept := [f"{key}={stored[key]}" for key in left_out if stored[key] != defaults[key]]:
        log.info(f"keeping the run's own {', '.join(sorted(kept))}")
