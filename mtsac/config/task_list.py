"""The `tasks` setting, from any of its written forms to a tuple of tasks."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from mtsac.core.settings import Task
from mtsac.errors import InputError, suggest
from mtsac.suites.metaworld.names import BENCHMARKS, MT50


def parse_tasks(value: Any, place: Callable[[str], str]) -> tuple[Task, ...]:
    entries = list(value) if isinstance(value, list | tuple) else [value]
    if not entries or value is None:
        raise InputError(f"{place('tasks')}: 'tasks' is empty. Name some, as in 'tasks: MT10'.")
    tasks: dict[str, Task] = {}
    for index, entry in enumerate(entries):
        where = f"{place(f'tasks[{index}]')}: tasks[{index}]"
        try:
            for task in _expand(entry):
                if task.name in tasks:
                    raise ValueError(f"'{task.name}' is listed twice. Each task needs a name of its own.")
                tasks[task.name] = task
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
    return tuple(tasks.values())


def _expand(entry: Any) -> list[Task]:
    if isinstance(entry, str):
        names = BENCHMARKS.get(entry.strip().upper(), (entry.strip(),))
        return [_metaworld_task(name) for name in names]
    if not isinstance(entry, dict):
        raise ValueError(f"expected a Meta-World name or {{name, gym, kwargs}}, not {entry!r}.")
    for key in entry.keys() - Task.__struct_fields__:
        raise ValueError(f"unknown key '{key}'.{suggest(key, Task.__struct_fields__)} An entry has name, gym, kwargs.")
    try:
        task = msgspec.convert({"name": entry.get("gym"), **entry, "kwargs": entry.get("kwargs") or {}}, Task)
    except msgspec.ValidationError as error:
        raise ValueError(f"{error}. An entry looks like {{name: swing, gym: Pendulum-v1}}.") from None
    if task.gym is not None:
        return [task]
    if task.kwargs:
        raise ValueError(f"'{task.name}' has kwargs but no 'gym'. Meta-World tasks take the 'metaworld' settings.")
    return [_metaworld_task(task.name)]


def _metaworld_task(name: str) -> Task:
    if name in MT50:
        return Task(name=name)
    if (current := re.sub(r"-v[12]$", "-v3", name)) in MT50:
        raise ValueError(f"'{name}' is an old Meta-World name. Use '{current}'.")
    advice = suggest(name, [*MT50, *BENCHMARKS])
    raise ValueError(f"'{name}' is not a Meta-World task.{advice} For a Gymnasium task, write {{gym: {name}}}.")
