"""Keys that reach inside a setting, such as `tasks.heavy.kwargs.g` or `network.kwargs.sets`."""

import re
from typing import Any

from mtsac.errors import suggest
from mtsac.settings import keys
from mtsac.settings.schema import Task


def split_key(written: str) -> tuple[str, str]:
    """The setting, and the path inside it."""
    dotted = re.sub(r"\[([^\]]*)\]", r".\1", written)
    for key in keys.TYPES:
        if dotted.startswith(f"{key}.") and (key == "tasks" or keys.describe(key).startswith("a mapping")):
            return key, dotted.removeprefix(f"{key}.")
    return written, ""


def set_inside(key: str, whole: Any, path: str, value: Any) -> Any:
    """A ValueError says what is wrong with the path."""
    if key != "tasks":
        return _set(whole, path.split("."), value)
    if not whole:
        raise ValueError("there are no tasks yet to set that in.")
    entries, names = list(whole), [entry["name"] for entry in whole]
    chosen, inside = _chosen(names, path)
    if inside.partition(".")[0] not in (fields := Task.__struct_encode_fields__):
        raise ValueError(f"a task's entry has no '{inside}'.{suggest(inside, fields)} It has {', '.join(fields)}.")
    for index in chosen:
        entries[index] = _set(entries[index], inside.split("."), value)
    return entries


def _chosen(names: list[str], path: str) -> tuple[list[int], str]:
    """A task is chosen by its name or its number. With `*` or neither, all are."""
    first, _, rest = path.partition(".")
    if named := [name for name in names if path.startswith(f"{name}.")]:
        return [names.index(name := max(named, key=len))], path.removeprefix(f"{name}.")
    if first.isdecimal() and int(first) < len(names):
        return [int(first)], rest
    if first == "*" or first in Task.__struct_encode_fields__:
        return list(range(len(names))), rest if first == "*" else path
    raise ValueError(f"there is no task '{first}'.{suggest(first, names)} Write it as tasks.{names[0]}.kwargs.NAME.")


def _set(whole: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    step, *rest = path
    if isinstance(whole, list | tuple) and step.isdecimal() and int(step) < len(whole):
        return [_set(item, rest, value) if index == int(step) else item for index, item in enumerate(whole)]
    if not isinstance(whole, dict | None):
        raise ValueError(f"there is nothing at '{step}' to set.")
    return {**(whole or {}), step: _set((whole or {}).get(step), rest, value)}
