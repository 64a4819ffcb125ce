"""Two checks before a run resumes: whether this user started the run, and whether its code has changed since.

A run folder's settings can import modules and open network connections. Resuming somebody else's folder would do both
unasked, so that needs `--trust-imports`. A run's scores and replay rows hold only for the code that produced them.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mtsac.envs.task_set import TaskSet
from mtsac.errors import InputError
from mtsac.extensions import code, consent, plugins
from mtsac.settings.schema import Config
from mtsac.store.run_folder import Record, RunFolder


def remember_as_own(folder: RunFolder, config: Config) -> None:
    """Record, outside the folder, that this user started this run. Resuming it then needs no `--trust-imports`."""
    consent.remember(*_trusted_facts(folder, config))


def require_trusted(folder: RunFolder, config: Config, asked: Config | None, trusted: bool) -> None:
    """Refuse a stranger's folder if its `config` imports modules or opens connections that the user has not `asked`."""
    modules = _imported_modules(config)
    connections = _network_settings(config)
    if asked:
        modules -= _imported_modules(asked)
        connections -= _network_settings(asked)
    if trusted or not (modules or connections) or _is_own(folder):
        return
    plugins.require_trust(folder.shown, modules, trusted)
    named = ", ".join(sorted(f"'{key}'" for key, _ in connections))
    raise InputError(
        f"{folder.shown} was not started by you in this place, and it sets {named}, by "
        "which others could reach this run. If you trust it, pass --trust-imports (in Python, trust_imports=True)."
    )


@contextmanager
def using_the_runs_code(folder: RunFolder, trusted: bool) -> Iterator[None]:
    """Import the user's modules from the run's own copy inside this block, as `--run-code` asks."""
    copy = code.read_copy(folder.code) if folder.record() else {}
    plugins.require_trust(folder.shown, [f"{code.FOLDER}/{name}" for name in copy], trusted or _is_own(folder))
    with code.pinned(copy):
        yield


def changed_tasks(record: Record, tasks: TaskSet, signatures: Mapping[str, list[float]]) -> list[int]:
    """List the tasks that have changed since `record` was written: in a module, a package, or their first numbers."""
    changed_code = _changed_modules_and_packages(record)
    changed = []
    for index, (suite, task) in enumerate(zip(tasks.suite_of, tasks.config.tasks, strict=True)):
        pairs = zip(record.signatures.get(task.name, ()), signatures.get(task.name, ()), strict=False)
        same_numbers = all(math.isclose(old, new, rel_tol=1e-4, abs_tol=1e-9) for old, new in pairs)
        if not same_numbers or changed_code & {*plugins.modules_of_task(task), *suite.packages_of(task)}:
            changed.append(index)
    return changed


def network_has_changed(record: Record) -> bool:
    """Return whether a module that the policy needs in order to act has been edited since `record` was written."""
    return bool(_changed_modules_and_packages(record) & set(plugins.acting_modules(record.config)))


def _changed_modules_and_packages(record: Record) -> set[str]:
    old, new = record.origin, record.origin.here()
    changed = (old.code.items() - new.code.items()) | (old.packages.items() - new.packages.items())
    return {name for name, _ in changed} - {code.SCRIPT}  # a script is edited to change any setting, such as the budget


def _is_own(folder: RunFolder) -> bool:
    record = folder.record()
    return bool(record and consent.is_remembered(*_trusted_facts(folder, record.config)))


def _trusted_facts(folder: RunFolder, config: Config) -> tuple[object, ...]:
    """Return what the user's trust covers. If any of it changes, the folder no longer counts as the user's own."""
    modules = sorted(_imported_modules(config))
    connections = sorted((f"'{key}'", value) for key, value in _network_settings(config))
    return str(folder.path.resolve()), modules, connections, code.read_copy(folder.code)


def _imported_modules(config: Config) -> set[str]:
    return {*plugins.own_modules(config), *plugins.modules_of(("sink", name) for name in config.log.sinks)}


def _network_settings(config: Config) -> set[tuple[str, str]]:
    """Return the key and value of each setting that connects the run to other machines."""
    workers = config.workers
    settings = {
        "log.sinks": {name: kwargs for name, kwargs in config.log.sinks.items() if name != "tensorboard"},
        "workers.ray_address": workers.ray_address,
        "workers.bind": None if workers.bind.startswith("127.") else workers.bind,
    }
    return {(key, repr(value)) for key, value in settings.items() if value}
