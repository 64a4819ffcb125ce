"""The tasks that a saved policy is to play: its own, some of them, changed ones, or ones that it never saw."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from mtsac.core import keys, parts
from mtsac.core.settings import Config
from mtsac.core.spec import PolicySpec
from mtsac.errors import InputError, suggest
from mtsac.store.checkpoint import Checkpoint, require_trust

if TYPE_CHECKING:
    from mtsac.suites.probe import Traits

TASK_HELP = (
    "only this task; repeatable. A name; changes, as in '{name: heavy, kwargs: {g: 20}, wrappers: [...]}'; or a new "
    "task that is acted as a known one, as in '{name: push-wall-v3, as: push-v3}'"
)


@dataclass(frozen=True)
class Lineup:
    config: Config  # keeps all of the file's tasks, since a task's goals may depend on those before it
    played: dict[int, str]  # from each task that is played to the policy's task that acts in it
    as_recorded: bool

    def name(self, task: int) -> str:
        return self.config.tasks[task].name

    def checked_traits(self, spec: PolicySpec) -> dict[int, "Traits"]:
        from mtsac.suites.checks import traits_of
        from mtsac.suites.spaces import spaces_of

        traits = traits_of(self.config, list(self.played))
        for task, known in self.played.items():
            found = spaces_of(self.name(task), traits[self.name(task)])
            own = spec.spaces.of(spec.task_names.index(known))
            if found != replace(own, tasks=(replace(own.tasks[0], name=self.name(task)),)):
                raise InputError(
                    f"the spaces of task '{self.name(task)}' are not those that the policy has for '{known}'."
                )
        return {task: traits[self.name(task)] for task in self.played}


def line_up(checkpoint: Checkpoint, path: Path, asked: Sequence[str], trusted: bool) -> Lineup:
    config, known = checkpoint.config, checkpoint.config.task_names
    require_trust(path, parts.task_modules(config) + checkpoint.snapshot.spec.imports, trusted)
    entries: dict[str, Any] = {entry["name"]: entry for entry in msgspec.to_builtins(config.tasks)}
    played = {} if asked else {name: name for name in known}
    for text in asked:
        entry, acted_as = _entry(text, entries, known)
        if entry["name"] in played:
            raise InputError(f"--task {text[:80]}: that name is given twice. Give it a new one, and 'as: {acted_as}'.")
        entries[entry["name"]], played[entry["name"]] = entry, acted_as
    changed = keys.amended(config, {"tasks": list(entries.values())})
    as_recorded = changed == config and all(name == acted_as for name, acted_as in played.items())
    return Lineup(changed, {changed.task_names.index(name): played[name] for name in played}, as_recorded)


def _entry(text: str, entries: dict[str, Any], known: tuple[str, ...]) -> tuple[dict[str, Any], str]:
    """One --task as a config's whole entry, and the policy's task that acts in it."""
    from mtsac.config.document import parse_document
    from mtsac.config.task_list import parse_tasks

    where, is_name = f"--task {text[:80]}", text in known or not text.startswith("{")
    given = {"name": text} if is_name else parse_document(text.encode(), where).value
    if not isinstance(given, dict) or not isinstance(name := given.get("name", given.get("gym")), str):
        raise InputError(f"{where}: expected a name, or a mapping that has one.")
    if (acted_as := given.pop("as", name)) not in known:
        raise InputError(
            f"{where}: the policy has no task '{acted_as}'.{suggest(str(acted_as), known)} "
            f"For a new task, say which one acts in it, as in '{{name: NEW, as: {known[0]}}}'."
        )
    # A new name for a Gymnasium task, with no id of its own, is a copy of the one that acts in it.
    is_copy = entries[acted_as]["gym"] and not given.keys() & {"gym", "suite"}
    base = entries.get(name, entries[acted_as] if is_copy else {})
    entry = base | given | {"kwargs": base.get("kwargs", {}) | (given.get("kwargs") or {})}
    return msgspec.to_builtins(parse_tasks([entry], lambda _: where)[0]), acted_as


def checked_seed(given: int | None, recorded: int) -> int:
    if given is not None and not 0 <= given < 2**32:
        raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {given}.")
    return recorded if given is None else given
