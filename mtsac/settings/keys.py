"""Reads and builds configs by dotted key, such as "sac.tau", and converts a user's values to the right types."""

import re
from collections.abc import Iterator
from typing import Any, get_type_hints

import msgspec
from msgspec import inspect

from mtsac.settings.schema import Config, Section

SECTIONS: dict[str, type[Section]] = {
    name: kind for name, kind in get_type_hints(Config).items() if isinstance(kind, type) and issubclass(kind, Section)
}


def _types_by_key() -> Iterator[tuple[str, Any]]:
    for name, kind in get_type_hints(Config, include_extras=True).items():
        if name in SECTIONS:
            yield from ((f"{name}.{field.name}", field.type) for field in msgspec.structs.fields(kind))
        elif name != "defaults":
            yield name, kind


TYPES = dict(_types_by_key())  # every setting's annotated type, by dotted key

_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False, "none": None}


def flatten(config: Config) -> dict[str, Any]:
    """Return every setting of a config as a plain value, by dotted key."""
    plain = msgspec.to_builtins(config)
    settings = {}
    for key in TYPES:
        section, _, name = key.rpartition(".")
        settings[key] = plain[section][name] if section else plain[name]
    return settings


def nest(settings: dict[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into sections: {"sac.tau": 0.1} becomes {"sac": {"tau": 0.1}}."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        *path, name = key.split(".")
        parent = nested
        for section in path:
            parent = parent.setdefault(section, {})
        parent[name] = value
    return nested


def build(given: dict[str, Any], defaults: dict[str, Any] | None = None) -> Config:
    """Make a config from settings by dotted key.

    If `defaults` is passed, the config records every value that is not in `given` as a default.
    """
    nested: dict[str, Any] = {section: {} for section in SECTIONS} | nest((defaults or {}) | given)
    config = msgspec.convert(msgspec.to_builtins(nested), Config)
    if defaults is None:
        return config
    filled = {key: value for key, value in flatten(config).items() if key not in given}
    return msgspec.structs.replace(config, defaults=filled)


def given(config: Config) -> dict[str, Any]:
    """Return the settings that the user gave. A default that was replaced afterwards counts as given."""
    settings, defaults = flatten(config), config.defaults
    return {
        key: value
        for key, value in settings.items()
        if key not in defaults or msgspec.json.encode(defaults[key]) != msgspec.json.encode(value)
    }


def amended(config: Config, changes: dict[str, Any]) -> Config:
    """Return a copy of a config with some settings changed. This computes no default again, and finds no conflict."""
    return msgspec.structs.replace(build(flatten(config) | changes), defaults=config.defaults)


def convert(key: str, value: Any) -> Any:
    """Convert `value` to the type of the setting `key`. Raise a ValueError that says what the setting takes."""
    for spelling in _spellings(value):
        try:
            return msgspec.convert(spelling, TYPES[key], strict=not isinstance(spelling, str | float | list))
        except msgspec.ValidationError:
            continue
    advice = ""
    if isinstance(value, str) and re.fullmatch(r"[-+]?[\d., ]*\d[, ]\d[\d.,e -]*", value):
        advice = " Write numbers with a decimal point and no commas or spaces, as in 0.99 or 20_000."
    raise ValueError(f"'{key}' must be {describe(key)}, not {repr(value)[:60]}.{advice}")


def describe(key: str) -> str:
    """Say in words which values a setting takes, such as "a whole number >= 1"."""
    if key == "recipe":  # only stored configs hold it as a mapping
        return "a shipped recipe's name, or a file"
    return describe_type(TYPES[key])


def describe_type(annotation: Any) -> str:
    """Say in words which values have this annotated type."""
    return _describe(inspect.type_info(annotation))


def _spellings(value: Any) -> Iterator[Any]:
    """Yield the values that the user may have meant: "yes" may mean True, and "20_000" may mean 20000."""
    if not isinstance(value, str):
        yield value
        return
    word = value.strip().lower()
    if word in _WORDS:
        yield _WORDS[word]
    yield from (value, word, word.replace("_", ""))


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.Metadata():
            return _describe(kind.type)
        case inspect.UnionType():
            return ", or ".join(_describe(member) for member in kind.types)
        case inspect.LiteralType():
            return " or ".join(map(str, kind.values))
        case inspect.IntType() | inspect.FloatType():
            bounds = [(">=", kind.ge), (">", kind.gt), ("<=", kind.le), ("<", kind.lt)]
            limits = " and ".join(
                f"{sign} {bound:.10g}" for sign, bound in bounds if bound is not None and bound < 1e15
            )
            return f"{'a whole number' if isinstance(kind, inspect.IntType) else 'a number'} {limits}".rstrip()
        case inspect.VarTupleType():
            return f"a list, each {_describe(kind.item_type)}"
        case inspect.BoolType():
            return "true or false"
        case inspect.NoneType():
            return "null"
        case inspect.StrType():
            return "text"
        case _:
            return "a mapping"
