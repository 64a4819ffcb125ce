"""The tasks that a saved policy is to play: its own, some of them, changed ones, or ones that it never saw."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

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
            actions = msgspec.structs.replace(spec.spaces.tasks[spec.task_names.index(known)], name=self.name(task))
            if found != msgspec.structs.replace(spec.spaces, tasks=(actions,)):
                raise InputError(
                    f"the spaces of task '{self.name(task)}' are not those that the policy has for '{known}'."
                )
        return {task: traits[self.name(task)] for task in self.played}


def line_up(checkpoint: Checkpoint, path: Path, asked: Sequence[str], trusted: bool) -> Lineup:
    from mtsac.config.document import parse_document
    from mtsac.config.task_list import parse_tasks

    config, known = checkpoint.config, checkpoint.config.task_names
    require_trust(path, parts.task_modules(config) + checkpoint.snapshot.spec.imports, trusted)
    entries: dict[str, Any] = {entry["name"]: entry for entry in msgspec.to_builtins(config.tasks)}
    played = {}
    for text in asked or known:
        where = f"--task {text[:80]}"
        entry = (
            {"name": text} if text in known or not text.startswith("{") else parse_document(text.encode(), where).value
        )
        if not isinstance(entry, dict) or not isinstance(name := entry.get("name", entry.get("gym")), str):
            raise InputError(f"{where}: expected a name, or a mapping that has one.")
        if (acted_as := entry.pop("as", name)) not in known:
            raise InputError(
                f"{where}: the policy has no task '{acted_as}'.{suggest(str(acted_as), known)} "
                f"For a new task, say which one acts in it, as in '{{name: NEW, as: {known[0]}}}'."
            )
        if name in played:
            raise InputError(f"{where}: '{name}' is given twice. Give the second a new name, and 'as: {name}'.")
        # A new name for a task that takes any name is a copy of the one that acts in it.
        source = entries.get(
            name, entries[acted_as] if entries[acted_as]["gym"] and not entry.keys() & {"gym", "suite"} else {}
        )
        changed = source | entry | {"kwargs": source.get("kwargs", {}) | (entry.get("kwargs") or {})}
        entries[name] = msgspec.to_builtins(parse_tasks([changed], lambda _: where)[0])  # noqa: B023
        played[name] = acted_as
    changed_config = keys.amended(config, {"tasks": list(entries.values())})
    indices = {changed_config.task_names.index(name): acted_as for name, acted_as in played.items()}
    return Lineup(
        changed_config, indices, changed_config == config and all(name == one for name, one in played.items())
    )


def checked_seed(given: int | None, recorded: int) -> int:
    if given is not None and not 0 <= given < 2**32:
        raise InputError(f"--seed must be from 0 to {2**32 - 1}, not {given}.")
    return recorded if given is None else given
