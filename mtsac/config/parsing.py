"""Turns the keys and values of a config, a recipe or an override into typed settings.

A key may reach inside a setting, as `tasks.heavy.kwargs.g` and `network.kwargs.sets` do.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from mtsac.config.document import Document
from mtsac.config.task_list import parse_sources, parse_tasks
from mtsac.errors import InputError, suggest
from mtsac.settings import keys
from mtsac.settings.removed import UPGRADE_STEPS
from mtsac.settings.schema import Task

_LIST_PARSERS = {"tasks": parse_tasks, "demonstrations": parse_sources}


def apply_document(document: Document, given: dict[str, Any]) -> set[str]:
    """Put a document's settings into `given`, and return their keys."""
    if not isinstance(document.value, dict):
        found = "is empty" if document.value is None else "holds no 'key: value' lines"
        raise InputError(f"{document.name}: the config {found}. It needs at least a line such as 'tasks: MT10'.")
    seen: set[str] = set()
    # Whole settings are applied first, because another key may reach inside them.
    for written, value in sorted(dotted_items(document), key=lambda pair: pair[0] not in keys.TYPES):
        place = document.place(written)
        key, inside = split_key(written)
        if key in UPGRADE_STEPS:
            raise InputError(f"{place}: '{key}' {UPGRADE_STEPS[key]}")
        if key not in keys.TYPES:
            raise InputError(f"{place}: unknown key '{written}'.{_advice_on_key(written)}")
        if key in seen and not inside:
            raise InputError(f"{place}: duplicate key '{key}'. Keep one of them.")
        try:
            if inside:
                value = _set_inside(key, msgspec.to_builtins(given.get(key)), inside, value)
            parse_list = _LIST_PARSERS.get(key)
            given[key] = parse_list(value, document.place) if parse_list else keys.convert(key, value)
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
        seen.add(key)
    return seen


def dotted_items(document: Document) -> Iterator[tuple[str, Any]]:
    """Yield each key of a document with its value. The keys inside a section are yielded as dotted keys."""
    for key, value in document.value.items():
        if key not in keys.SECTIONS:
            yield key, value
        elif isinstance(value, dict):
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        elif value is not None:
            raise InputError(f"{document.place(key)}: '{key}' is a section. Put indented 'name: value' lines under it.")


def split_key(written: str) -> tuple[str, str]:
    """Split a key into a setting and the path inside that setting, such as "network.kwargs" and "sets"."""
    dotted = re.sub(r"\[([^\]]*)\]", r".\1", written)  # tasks[0] becomes tasks.0
    for key in keys.TYPES:
        if dotted.startswith(f"{key}.") and (key == "tasks" or keys.describe(key).startswith("a mapping")):
            return key, dotted.removeprefix(f"{key}.")
    return written, ""


def _set_inside(key: str, setting: Any, path: str, value: Any) -> Any:
    """Return a copy of a setting that has `value` at `path`. Raise a ValueError if the path leads nowhere."""
    if key != "tasks":
        return _with_value(setting, path.split("."), value)
    if not setting:
        raise ValueError("there are no tasks yet to set that in.")
    entries = list(setting)
    indices, inside = _select_tasks([entry["name"] for entry in entries], path)
    fields = Task.__struct_encode_fields__
    if inside.partition(".")[0] not in fields:
        raise ValueError(f"a task's entry has no '{inside}'.{suggest(inside, fields)} It has {', '.join(fields)}.")
    for index in indices:
        entries[index] = _with_value(entries[index], inside.split("."), value)
    return entries


def _select_tasks(names: list[str], path: str) -> tuple[list[int], str]:
    """Return the indices of the tasks that `path` selects, and the rest of the path.

    A path that starts with a task's name or number selects that task. A path that starts with `*`, or directly with
    a field such as `kwargs`, selects every task.
    """
    if matching := [name for name in names if path.startswith(f"{name}.")]:
        name = max(matching, key=len)  # a name may contain dots
        return [names.index(name)], path.removeprefix(f"{name}.")
    first, _, rest = path.partition(".")
    if first.isdecimal() and int(first) < len(names):
        return [int(first)], rest
    if first == "*" or first in Task.__struct_encode_fields__:
        return list(range(len(names))), rest if first == "*" else path
    raise ValueError(f"there is no task '{first}'.{suggest(first, names)} Write it as tasks.{names[0]}.kwargs.NAME.")


def _with_value(nested: Any, path: list[str], value: Any) -> Any:
    """Return a copy of nested lists and mappings that has `value` at `path`. Missing mappings are created."""
    if not path:
        return value
    step, *rest = path
    if isinstance(nested, list | tuple) and step.isdecimal() and int(step) < len(nested):
        items = list(nested)
        items[int(step)] = _with_value(items[int(step)], rest, value)
        return items
    if not isinstance(nested, dict | None):
        raise ValueError(f"there is nothing at '{step}' to set.")
    mapping = nested or {}
    return {**mapping, step: _with_value(mapping.get(step), rest, value)}


def _advice_on_key(key: str) -> str:
    """Guess what the user meant by an unknown key."""
    if key.rpartition(".")[2].isdecimal():  # {discount: 0,99} reads as two keys
        return " If that is the end of a number, write it with a decimal point and no commas."
    same_name = [known for known in keys.TYPES if known.split(".")[-1] == key.split(".")[-1]]
    if same_name:
        return f" Did you mean '{same_name[0]}'?"
    return suggest(key.lower(), [*keys.TYPES, *keys.SECTIONS]) or " docs/reference/configuration.md lists the keys."
