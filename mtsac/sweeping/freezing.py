"""Makes a sweep one experiment: each run's settings and code are fixed before the first starts, and never mixed."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import msgspec

from mtsac.config.resuming import completed_like
from mtsac.datasets.inputs import InputHashes
from mtsac.envs.task_set import TaskSet
from mtsac.errors import InputError
from mtsac.extensions import code, plugins
from mtsac.records import migration
from mtsac.service import provenance
from mtsac.settings import keys
from mtsac.settings.experiment import BUDGET, essentials
from mtsac.settings.schema import FOLLOW_THE_TASKS, Config
from mtsac.store.files import OWNER_ONLY, explained, write_file
from mtsac.store.run_folder import Record, RunFolder, find_run_folders
from mtsac.sweeping.trials import Trial

SETTINGS = Path("resume", "sweep.json")  # in each run's folder: what its command is given as --config
# These follow the machine that a run gets, or how its tasks have to be run.
_PLACED = "workers.", "train.threads", "sac.replay_size"


def freeze(trials: Sequence[Trial], out: Path) -> None:
    """Refuse to add to runs of another experiment. Then give each new run its folder."""
    earlier = {path: record for path in find_run_folders(out) if (record := _begun(RunFolder(path)))}
    hashes = InputHashes()
    for path, record in earlier.items():
        if difference := next(_differences(path, record, trials, hashes), None):
            raise InputError(
                f"{path} is a run of another experiment: {difference}. Nothing was changed. Put that back, or choose "
                f"another --out, or move {path.parent} out of this one."
            )
    for trial in trials:
        if trial.folder in earlier:
            provenance.require_own(RunFolder(trial.folder), earlier[trial.folder].config, trial.config, trusted=False)
    for trial in trials:
        _prepare(trial, hashes, is_new=trial.folder not in earlier)


def _begun(folder: RunFolder) -> Record | None:
    """One that has failed before it saved or scored anything is no result, and may start again as another."""
    record = folder.record()
    return record if record and (folder.has_state() or record.trained or folder.evaluations.exists()) else None


def _differences(path: Path, record: Record, trials: Sequence[Trial], hashes: InputHashes) -> Iterator[str]:
    if changed := hashes.find_changed(record.config, record.inputs):
        yield f"it was given {changed}, which has changed since"
    yield from (change for change in record.origin.changes() if "is not found" not in change)
    stored = keys.flatten(record.config)
    if same_method := [trial for trial in trials if trial.folder.parent == path.parent]:
        yield from _other_settings(record, same_method[0].config)
        return
    budgets = {tuple(map(keys.flatten(trial.config).get, BUDGET)) for trial in trials}
    varied = any(f"{key}=" in str(trial.folder) for trial in trials for key in BUDGET)
    if not varied and len(budgets) == 1 and tuple(map(stored.get, BUDGET)) not in budgets:
        yield "its budget is " + ", ".join(f"{key}={stored[key]}" for key in BUDGET)


def _other_settings(record: Record, config: Config) -> Iterator[str]:
    then = essentials(record.config)
    now = essentials(keys.amended(config, {"tasks": completed_like(record.config, config)}))
    for key in then:
        is_open = key in config.defaults and (key in FOLLOW_THE_TASKS or key.startswith(_PLACED))
        if is_open and (key in record.defaulted or not migration.listed_its_defaults(record.format)):
            continue
        if key == "tasks" and then[key] != now[key]:
            yield "its 'tasks' differ"
        elif then[key] != now[key] and key not in ("workers.chunk_episodes", "workers.turn_steps"):
            yield f"its '{key}' is {then[key]}, and not {now[key]}"
        elif is_open and key in FOLLOW_THE_TASKS:
            yield f"it was given '{key}'"


def _prepare(trial: Trial, hashes: InputHashes, is_new: bool) -> None:
    config = trial.config
    with closing(RunFolder(trial.folder)) as folder:
        if is_new and folder.record() is None and any(folder.path.glob("*")):
            raise InputError(f"{trial.folder} is in the way: it holds files, and is no run. Choose another --out.")
        with explained(folder.resume):
            folder.resume.mkdir(parents=True, exist_ok=True)
        if is_new:
            folder.hold()
            origin, inputs = TaskSet(config).origin, hashes.of(config)
            folder.write_record(Record(config, origin=origin, defaulted=tuple(config.defaults), inputs=inputs))
            folder.write_code(code.take_copy(plugins.own_modules(config)))
        write_file(folder.path / SETTINGS, msgspec.json.encode(keys.given(config)), OWNER_ONLY)
