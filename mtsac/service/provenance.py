"""Whose run a folder is, and whether its scores and its replay are from the code that is here now."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mtsac.envs.task_set import TaskSet
from mtsac.errors import InputError
from mtsac.extensions import code, consent, plugins
from mtsac.settings.schema import Config
from mtsac.store.run_folder import Record, RunFolder


def remember_as_own(folder: RunFolder, config: Config) -> None:
    consent.remember(*_facts(folder, config))


def require_own(folder: RunFolder, config: Config, asked: Config | None, trusted: bool) -> None:
    """Refuse what the folder's `config` would do beyond what was `asked`, unless this user has started that run."""
    modules, contacts = _modules(config), _contacts(config)
    if asked:
        modules, contacts = modules - _modules(asked), contacts - _contacts(asked)
    if trusted or not (modules or contacts) or _is_own(folder):
        return
    plugins.require_trust(folder.shown, modules, trusted)
    raise InputError(
        f"{folder.shown} was not started by you in this place, and it sets {', '.join(sorted(dict(contacts)))}, by "
        "which others could reach this run. If you trust it, pass --trust-imports (in Python, trust_imports=True)."
    )


@contextmanager
def on_the_runs_code(folder: RunFolder, trusted: bool) -> Iterator[None]:
    copy = code.read_copy(folder.code) if folder.record() else {}
    plugins.require_trust(folder.shown, [f"{code.FOLDER}/{name}" for name in copy], trusted or _is_own(folder))
    with code.pinned(copy):
        yield


def changed_tasks(record: Record, tasks: TaskSet, signatures: Mapping[str, list[float]]) -> list[int]:
    """Those whose modules or simulators have changed, or that answer otherwise than they did."""
    changed, found = _changed(record), []
    for index, (suite, task) in enumerate(zip(tasks.suite_of, tasks.config.tasks, strict=True)):
        pairs = zip(record.signatures.get(task.name, ()), signatures.get(task.name, ()), strict=False)
        answers_alike = all(math.isclose(then, now, rel_tol=1e-4, abs_tol=1e-9) for then, now in pairs)
        if changed & {*plugins.modules_of_task(task), *suite.packages_of(task)} or not answers_alike:
            found.append(index)
    return found


def network_has_changed(record: Record) -> bool:
    return bool(_changed(record) & {*plugins.acting_modules(record.config)})


def _changed(record: Record) -> set[str]:
    then, now = record.origin, record.origin.here()
    pairs = (then.code.items() - now.code.items()) | (then.packages.items() - now.packages.items())
    return {name for name, _ in pairs} - {code.SCRIPT}  # a script also holds its settings


def _is_own(folder: RunFolder) -> bool:
    return bool((record := folder.record()) and consent.is_remembered(*_facts(folder, record.config)))


def _facts(folder: RunFolder, config: Config) -> tuple[object, ...]:
    return str(folder.path.resolve()), sorted(_modules(config)), sorted(_contacts(config)), code.read_copy(folder.code)


def _modules(config: Config) -> set[str]:
    return {*plugins.own_modules(config), *plugins.modules_of(("sink", name) for name in config.log.sinks)}


def _contacts(config: Config) -> set[tuple[str, str]]:
    workers, sinks = config.workers, {name: one for name, one in config.log.sinks.items() if name != "tensorboard"}
    bind = None if workers.bind.startswith("127.") else workers.bind
    found = {"log.sinks": sinks, "workers.ray_address": workers.ray_address, "workers.bind": bind}
    return {(f"'{key}'", repr(value)) for key, value in found.items() if value}
