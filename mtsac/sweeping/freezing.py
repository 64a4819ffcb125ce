"""Keeps a sweep one experiment, even if the user edits the config or the code while it runs.

Before the first run starts, each run's settings and a copy of the user's code are written into its folder. A sweep
whose folder already holds runs with other settings, code or inputs is refused.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from mtsac.config.resuming import tasks_filled_from
from mtsac.datasets.inputs import InputHashes
from mtsac.envs.task_set import TaskSet
from mtsac.errors import InputError
from mtsac.extensions import code, plugins
from mtsac.service import provenance
from mtsac.settings import keys
from mtsac.settings.experiment import BUDGET, essentials
from mtsac.settings.schema import FOLLOW_THE_TASKS, Config
from mtsac.store.files import OWNER_ONLY, explain_write_errors, write_file
from mtsac.store.run_folder import Record, RunFolder, find_run_folders
from mtsac.sweeping.trials import Trial

SETTINGS = Path("resume", "sweep.json")  # in each run's folder: the file that its command gets as --config

# The defaults of these settings depend on the machine that a run gets, or on how its tasks have to be run.
_MACHINE_KEYS = "workers.", "train.threads", "train.spare_threads", "sac.replay_size"
_NEVER_COMPARED = "workers.chunk_episodes"


def freeze(trials: Sequence[Trial], out: Path) -> None:
    """Check the runs that are in `out` already, and then write the settings and code of each trial into its folder."""
    begun = {path: record for path in find_run_folders(out) if (record := _record_if_begun(RunFolder(path)))}
    hashes = InputHashes()
    for path, record in begun.items():
        if difference := next(_describe_differences(path, record, trials, hashes), None):
            raise InputError(
                f"{path} is a run of another experiment: {difference}. Nothing was changed. Put that back, or choose "
                f"another --out, or move {path.parent} out of this one."
            )
    for trial in trials:
        if trial.folder in begun:
            provenance.require_trusted(RunFolder(trial.folder), begun[trial.folder].config, trial.config, trusted=False)
    for trial in trials:
        _prepare_folder(trial, hashes, is_new=trial.folder not in begun)


def _record_if_begun(folder: RunFolder) -> Record | None:
    """Return the record of a run that has saved or scored something. Any other run may start over with new settings."""
    record = folder.record()
    return record if record and (folder.has_state() or record.trained or folder.evaluations.exists()) else None


def _describe_differences(path: Path, record: Record, trials: Sequence[Trial], hashes: InputHashes) -> Iterator[str]:
    """Describe each way in which the earlier run at `path` does not belong in a sweep of these trials."""
    if changed := hashes.find_changed(record.config, record.inputs):
        yield f"it was given {changed}, which has changed since"
    yield from (change for change in record.origin.changes() if "is not found" not in change)
    if same_method := [trial for trial in trials if trial.folder.parent == path.parent]:
        yield from _describe_other_settings(record, same_method[0].config)
        return

    # The run is of a method that this command does not name. It will share the report, so it must share the budget.
    budgets = {_budget_of(trial.config) for trial in trials}
    budget_is_varied = len(budgets) > 1 or any(f"{key}=" in str(trial.folder) for trial in trials for key in BUDGET)
    stored = _budget_of(record.config)
    if not budget_is_varied and stored not in budgets:
        yield "its budget is " + ", ".join(f"{key}={value}" for key, value in zip(BUDGET, stored, strict=True))


def _budget_of(config: Config) -> tuple[object, ...]:
    settings = keys.flatten(config)
    return tuple(settings[key] for key in BUDGET)


def _describe_other_settings(record: Record, config: Config) -> Iterator[str]:
    stored = essentials(record.config)
    asked = essentials(keys.amended(config, {"tasks": tasks_filled_from(record.config, config)}))
    for key in stored:
        # Some defaults are final only once the run has started, so they cannot be compared yet.
        is_undecided = key in config.defaults and (key in FOLLOW_THE_TASKS or key.startswith(_MACHINE_KEYS))
        if is_undecided and record.may_be_default(key):
            continue
        if key == "tasks" and stored[key] != asked[key]:
            yield "its 'tasks' differ"
        elif stored[key] != asked[key] and key != _NEVER_COMPARED:
            yield f"its '{key}' is {stored[key]}, and not {asked[key]}"
        elif is_undecided and key in FOLLOW_THE_TASKS:
            yield f"it was given '{key}'"


def _prepare_folder(trial: Trial, hashes: InputHashes, is_new: bool) -> None:
    config = trial.config
    with closing(RunFolder(trial.folder)) as folder:
        if is_new and folder.record() is None and any(folder.path.glob("*")):
            raise InputError(f"{trial.folder} is in the way: it holds files, and is no run. Choose another --out.")
        with explain_write_errors(folder.resume):
            folder.resume.mkdir(parents=True, exist_ok=True)
        if is_new:
            folder.hold()
            origin = TaskSet(config).origin
            folder.write_record(
                Record(config, origin=origin, defaulted=tuple(config.defaults), inputs=hashes.of(config))
            )
            folder.write_code(code.take_copy(plugins.own_modules(config)))
        write_file(folder.path / SETTINGS, msgspec.json.encode(keys.given(config)), OWNER_ONLY)
