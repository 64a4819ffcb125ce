"""From a file, a shipped name or a mapping, plus overrides, to a checked `Config`, and back to text."""

import io
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec
from ruamel.yaml import YAML

from mtsac.config.defaults import defaults_for
from mtsac.config.document import Document, parse_document, read_document
from mtsac.config.rules import conflicts
from mtsac.config.task_list import parse_tasks
from mtsac.core import keys
from mtsac.core.settings import Config
from mtsac.errors import InputError, suggest

log = logging.getLogger(__name__)

_SEED, _GOAL_SEED = "seed", "metaworld.goal_seed"


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | Config, overrides: Mapping[str, Any] | Iterable[str] = ()
) -> Config:
    """Resolve and check a config.

    `source` is a path, the name of a shipped config, a mapping or a `Config`. `overrides` maps dotted keys to
    values, or lists them as "KEY=VALUE".
    """
    if isinstance(source, Mapping | Config):
        documents = [_from_python("config", source)]
    else:
        documents = [read_document(_locate(Path(source)))]
    if isinstance(overrides, Mapping):
        documents.append(_from_python("overrides", overrides))
    else:
        documents.extend(_parse_override(text) for text in overrides)

    filled_in = keys.defaulted(source) if isinstance(source, Config) else frozenset()  # these follow the overrides
    given = {key: value for key, value in _settings(documents[0]).items() if key not in filled_in}
    places = {key: documents[0].place(key) for key in given}
    changed = {}
    for document in documents[1:]:
        for key, value in _settings(document).items():
            changed[key], places[key] = value, document.place(key)
    if _SEED in changed and _GOAL_SEED in given.keys() - changed.keys() and changed[_SEED] != given.get(_SEED, 0):
        log.warning(
            f"{places[_GOAL_SEED]} pins '{_GOAL_SEED}' to {given[_GOAL_SEED]}, so goals and start states do not "
            f"follow seed {changed[_SEED]}. Remove it, or set it too."
        )
    given |= changed
    if "tasks" not in given:
        raise InputError(f"{documents[0].name}: 'tasks' is missing. Add a line such as 'tasks: MT10'.")

    config = keys.build(defaults_for(given) | given, keys.TYPES.keys() - given.keys())
    if conflict := next(conflicts(config), None):
        key, problem = conflict
        raise InputError(f"{places.get(key, documents[0].name)}: '{key}' {problem}")
    return config


def resolved_yaml(config: Config) -> str:
    """Every setting, except a goal seed that only follows the seed."""
    settings = keys.flatten(config)
    if settings[_GOAL_SEED] == config.seed:
        del settings[_GOAL_SEED]
    return to_yaml(keys.nest(settings))


def to_yaml(value: Any) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(msgspec.json.decode(msgspec.json.encode(value)), text)
    return text.getvalue()


def shipped_configs() -> dict[str, Path]:
    folder = Path(str(resources.files("mtsac.configs")))
    return {path.name: path for path in sorted(folder.glob("*.yaml"))}


def _locate(path: Path) -> Path:
    if path.exists() and not path.is_dir():
        return path
    shipped = shipped_configs()
    for name in (str(path).lower(), f"{path}.yaml".lower()):
        if name in shipped:
            return shipped[name]
    raise InputError(f"{path}: no such config file.{suggest(path.name, shipped)} Shipped: {', '.join(shipped)}.")


def _from_python(name: str, value: Mapping[str, Any] | Config) -> Document:
    try:
        plain = msgspec.to_builtins(
            value if isinstance(value, Config) else dict(value), str_keys=True, enc_hook=os.fspath
        )
    except TypeError as error:
        raise InputError(f"{name}: settings must be plain values that YAML can hold ({error}).") from None
    return Document(name, plain)


def _parse_override(text: str) -> Document:
    key, equals, value = text.partition("=")
    name = f"--set {text[:80]}"
    if not equals:
        raise InputError(f"{name}: expected KEY=VALUE, as in train.total_steps=1e6.")
    return Document(name, {key.strip(): parse_document(os.fsencode(value), name).value})


def _settings(document: Document) -> dict[str, Any]:
    if not isinstance(document.value, dict):
        found = "is empty" if document.value is None else "holds no 'key: value' lines"
        raise InputError(f"{document.name}: the config {found}. The least it needs is a line such as 'tasks: MT10'.")
    settings: dict[str, Any] = {}
    for key, value in _dotted(document):
        place = document.place(key)
        if key not in keys.TYPES:
            raise InputError(f"{place}: unknown key '{key}'.{_nearest_key(key)}")
        if key in settings:
            raise InputError(f"{place}: duplicate key '{key}'. Keep one of them.")
        try:
            settings[key] = parse_tasks(value, document.place) if key == "tasks" else keys.convert(key, value)
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
    return settings


def _dotted(document: Document) -> Iterator[tuple[str, Any]]:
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
    return suggest(key.lower(), [*keys.TYPES, *keys.SECTIONS]) or " docs/configuration.md lists the keys."
