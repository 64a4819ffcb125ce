"""Reads `--task`: a saved policy can play its own tasks, some of them, changed ones, or ones that it never saw."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from mtsac.errors import InputError, suggest
from mtsac.extensions import code, plugins
from mtsac.records.spec import PolicySpec
from mtsac.settings import keys, privacy
from mtsac.settings.schema import Config, Task
from mtsac.store.checkpoint import Checkpoint, read_checkpoint, run_folder_of, with_private_settings
from mtsac.store.run_folder import RECORD

if TYPE_CHECKING:
    from mtsac.envs.probe import TaskTraits

TASK_HELP = (
    "only this task; repeatable. A name; changes, as in '{name: heavy, kwargs: {g: 20}, wrappers: [...]}'; or a new "
    "task that is acted as a known one, as in '{name: push-wall-v3, as: push-v3}'"
)
_DROPPED = (
    "If the policy that this run started from had that task, score it there: a run keeps the heads of only the tasks "
    "that it lists, with 'collect: false' if need be."
)


@dataclasses.dataclass(frozen=True)
class ChosenTasks:
    """The tasks that a command will play."""

    config: Config  # keeps all of the file's tasks, since a task's goals may depend on those before it
    played: dict[int, str]  # from each task that is played to the policy's task that acts in it
    as_recorded: bool  # no task has been changed, so the file's scores apply

    def name(self, task: int) -> str:
        return self.config.tasks[task].name

    @property
    def held_out(self) -> dict[str, str]:
        """The played tasks that were never trained, each with the task whose head acts in it."""
        heads = {self.name(task): acted_as for task, acted_as in self.played.items()}
        return {
            name: head if heads[name] == name else heads[name]
            for name, head in self.config.held_out.items()
            if name in heads
        }

    def checked(self, spec: PolicySpec) -> tuple["ChosenTasks", dict[int, "TaskTraits"]]:
        """Make each played task, and check it against the policy. Return the completed entries, and the traits."""
        from mtsac.envs.checks import completed, undisturbed
        from mtsac.envs.key_order import ordered_like
        from mtsac.envs.spaces import spaces_of
        from mtsac.envs.task_set import TaskSet

        config = ordered_like(self.config, spec, {self.name(task): known for task, known in self.played.items()})
        suites, tasks, traits = TaskSet(config).suite_of, list(config.tasks), {}
        for index, known in self.played.items():
            suite, task = suites[index], tasks[index]
            with undisturbed(), _hinting_at_what_is_withheld(task):
                task, traits[index] = completed(suite, task) if task.unwrap is None else (task, suite.traits(task))
            own = spec.spaces.of(spec.task_names.index(known))
            found = spaces_of(task, traits[index], encodes=bool(own.images))
            if not found.fit(own):
                raise InputError(f"the spaces of task '{task.name}' are not those that the policy has for '{known}'.")
            tasks[index] = task
        return dataclasses.replace(self, config=keys.amended(self.config, {"tasks": tasks})), traits


@contextmanager
def opened(path: Path, trusted: bool, run_code: bool = False) -> Iterator[Checkpoint]:
    """Open a checkpoint, and allow its modules. The run's copy of them is used if asked for, or if one is missing."""
    checkpoint = with_private_settings(read_checkpoint(path), path)
    modules = plugins.task_modules(checkpoint.config) + checkpoint.snapshot.spec.imports
    plugins.require_trust(path, modules, trusted)
    folder, copy = run_folder_of(path) / code.FOLDER, {}
    if modules and (run_code or code.MISSING in map(code.code_hash, modules)):
        copy = code.read_copy(folder) if folder.with_name(RECORD).exists() else {}
        if run_code and not copy:
            raise InputError(f"--run-code needs the run's copy of its modules, and {folder} has none.")
    with code.pinned(copy):
        yield checkpoint


def choose_tasks(checkpoint: Checkpoint, asked: Sequence[str]) -> ChosenTasks:
    """Apply the `--task` options to the checkpoint's tasks. Without any, choose all that are simulated."""
    config, known = checkpoint.config, checkpoint.config.task_names
    entries: dict[str, Any] = {entry["name"]: entry for entry in msgspec.to_builtins(config.tasks)}
    played = {} if asked else {known[task]: known[task] for task in config.simulated}
    if not (asked or played):
        raise InputError(
            "this policy's tasks ran in a user's own loop or with 'instances: 1', which only a training run plays."
        )
    for text in asked:
        entry, acted_as = _entry(text, entries, known, config.train.init_from is not None)
        if entry["name"] in played:
            raise InputError(f"--task {text[:80]}: that name is given twice. Give it a new one, and 'as: {acted_as}'.")
        entries[entry["name"]], played[entry["name"]] = entry, acted_as
    changed = keys.amended(config, {"tasks": list(entries.values())})
    as_recorded = changed == privacy.restore(config, changed) and all(
        name == acted_as for name, acted_as in played.items()
    )
    return ChosenTasks(changed, {changed.task_names.index(name): played[name] for name in played}, as_recorded)


@contextmanager
def _hinting_at_what_is_withheld(task: Task) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if not (key := next(privacy.marked(task.kwargs), None)):
            raise
        given = f"--task '{{name: {task.name}, kwargs: {{{key.partition('.')[0]}: ...}}}}'"
        raise InputError(f"{error}\nThe file withholds its '{key}'. Give it with {given}.") from None


def _entry(text: str, entries: dict[str, Any], known: tuple[str, ...], inherited: bool) -> tuple[dict[str, Any], str]:
    """Return one --task option as a whole task entry, and the policy's task that acts in it."""
    from mtsac.config.document import parse_document
    from mtsac.config.task_list import parse_tasks

    where, is_name = f"--task {text[:80]}", text in known or not text.startswith("{")
    given = {"name": text} if is_name else parse_document(text.encode(), where).value
    if not isinstance(given, dict) or not isinstance(name := given.get("name", given.get("gym")), str):
        raise InputError(f"{where}: expected a name, or a mapping that has one.")
    if (acted_as := given.pop("as", name)) not in known:
        hint = _DROPPED if inherited else ""
        raise InputError(
            f"{where}: the policy has no task '{acted_as}'.{suggest(str(acted_as), known)} "
            f"For a new task, say which one acts in it, as in '{{name: NEW, as: {known[0]}}}'. {hint}".strip()
        )
    # A new name for a Gymnasium task, with no id of its own, is a copy of the one that acts in it.
    is_copy = any(map(entries[acted_as].get, ("gym", "vector"))) and not given.keys() & {"gym", "vector", "suite"}
    base = entries.get(name, entries[acted_as] if is_copy else {})
    base = base if name in entries else base | {"collect": True, "as": None}
    entry = base | given | {"kwargs": base.get("kwargs", {}) | (given.get("kwargs") or {})}
    if base.get("suite") == "dmc" and given.keys() & {"kwargs", "wrappers"}:  # its range follows those
        entry |= {"return_range": given.get("return_range"), "unwrap": None}
    elif "wrappers" in given:
        entry["unwrap"] = given.get("unwrap")
    return msgspec.to_builtins(parse_tasks([entry], lambda _: where)[0]), acted_as


def checked_seed(given: int | None, recorded: int) -> int:
    if given is not None and not 0 <= given < 2**32:
        raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {given}.")
    return recorded if given is None else given
