"""Turns the keys and values of a config, a recipe or an override into typed settings."""

from collections.abc import Iterator
from typing import Any

import msgspec

from mtsac.config.document import Document
from mtsac.config.paths import set_inside, split_key
from mtsac.config.task_list import parse_sources, parse_tasks
from mtsac.errors import InputError, suggest
from mtsac.settings import keys

_LISTS = {"tasks": parse_tasks, "demonstrations": parse_sources}


def apply_document(document: Document, given: dict[str, Any]) -> set[str]:
    """Put a document's settings into `given`, and return their keys."""
    if not isinstance(document.value, dict):
        found = "is empty" if document.value is None else "holds no 'key: value' lines"
        raise InputError(f"{document.name}: the config {found}. The least it needs is a line such as 'tasks: MT10'.")
    seen: set[str] = set()
    # Whole settings come first, since a key may reach into one.
    for written, value in sorted(dotted_items(document), key=lambda pair: pair[0] not in keys.TYPES):
        place = document.place(written)
        key, inside = split_key(written)
        if key not in keys.TYPES:
            raise InputError(f"{place}: unknown key '{written}'.{_nearest_key(written)}")
        if key in seen and not inside:
            raise InputError(f"{place}: duplicate key '{key}'. Keep one of them.")
        try:
            if inside:
                value = set_inside(key, msgspec.to_builtins(given.get(key)), inside, value)
            given[key] = _LISTS[key](value, document.place) if key in _LISTS else keys.convert(key, value)
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
        seen.add(key)
    return seen


def dotted_items(document: Document) -> Iterator[tuple[str, Any]]:
    """Yield each key of a document with its value, and open the sections into dotted keys."""
    for key, value in document.value.items():
        if key not in keys.SECTIONS:
            yield key, value
        elif isinstance(value, dict):
            yield from ((f"{key}.{name}", item) for name, item in value.items())
        elif value is not None:
            raise InputError(f"{document.place(key)}: '{key}' is a section. Put indented 'name: value' lines under it.")


def _nearest_key(key: str) -> str:
    if key.rpartition(".")[2].isdecimal():  # {discount: 0,99} reads as two keys
        return " If that is the end of a number, write it with a decimal point and no commas."
    elsewhere = [known for known in keys.TYPES if known.split(".")[-1] == key.split(".")[-1]]
    if elsewhere:
        return f" Did you mean '{elsewhere[0]}'?"
    return suggest(key.lower(), [*keys.TYPES, *keys.SECTIONS]) or " docs/reference/configuration.md lists the keys."
