"""Loads a config from a file, a shipped name or a mapping, and writes a config back as YAML."""

import io
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from ruamel.yaml import YAML

from mtsac.config.conflicts import conflicts
from mtsac.config.defaults import defaults_for
from mtsac.config.document import Document, parse_document, read_document
from mtsac.config.idle import idle_settings, undecided_rules
from mtsac.config.parsing import apply_document, dotted_items, split_key
from mtsac.config.recipe_files import SHIPPED, check_copy, read_own
from mtsac.envs.probe import TaskTraits
from mtsac.errors import InputError, suggest
from mtsac.settings import keys, privacy, removed
from mtsac.settings.private_config import restore_settings
from mtsac.settings.schema import Config, OwnRecipe

_GOAL_SEED = "metaworld.goal_seed"

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config


class _Base(NamedTuple):
    """A config before its overrides are applied."""

    document: Document
    folder: Path = Path()  # where a recipe file that the config names is looked for first
    is_written_by_mtsac: bool = False  # a shipped config, or the config.yaml of a run
    is_loaded: bool = False  # a `Config`, whose settings have been checked before


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | Iterable[str] = ()) -> Config:
    """Load a config, fill in its defaults and check it. Raise an `InputError` if the config cannot be used.

    `source` is a path, the name of a shipped config, a mapping or a `Config`. `overrides` maps dotted keys to
    values, or lists them as "KEY=VALUE". Defaults that depend on the tasks, such as the discount, are provisional
    until a run makes the tasks.
    """
    config, _ = load_with_places(source, overrides)
    return config


def load_with_places(
    source: ConfigSource, overrides: Mapping[str, Any] | Iterable[str], stored_recipe: OwnRecipe | None = None
) -> tuple[Config, dict[str, str]]:
    """Load a config. Also return where each of the user's settings was written, such as "mine.yaml:3".

    `stored_recipe` is the recipe of the run that is being resumed. It is used if the recipe's file is gone.
    """
    base = _read_base(source)
    documents = [base.document, *_parse_overrides(overrides)]
    given: dict[str, Any] = {}
    places: dict[str, str] = {}
    overridden: set[str] = set()
    for document in documents:
        applied = apply_document(document, given)
        places |= {key: document.place(key) for key in applied}
        if document is not base.document:
            overridden |= applied
    if "tasks" not in given:
        raise InputError(f"{base.document.name}: 'tasks' is missing. Add a line such as 'tasks: MT10'.")
    # Only the keys that the user has chosen in this call are refused for having no effect.
    chosen = overridden if base.is_written_by_mtsac or base.is_loaded else set(given)

    recipe = given.get("recipe")
    if recipe not in (None, *SHIPPED):
        if isinstance(recipe, OwnRecipe):
            recipe = check_copy(recipe, places["recipe"])
        else:
            folder = Path() if "recipe" in overridden else base.folder
            recipe, places_in_recipe = read_own(str(recipe), folder, places["recipe"], stored_recipe)
            places = places_in_recipe | places
        given |= {"recipe": recipe} | _merge_into_recipe_mappings(recipe, documents, given.keys())

    config = resolve(given, place=lambda key: places.get(key, base.document.name))
    if idle := idle_settings(config, chosen):
        key = min(idle)
        raise InputError(f"{places[key]}: '{key}' {idle[key]}")
    if base.is_written_by_mtsac:
        # Drop the file's keys that have no effect. Otherwise they would be refused once the tasks are made.
        dropped = {key for idle_keys, _ in undecided_rules(config) for key in idle_keys} & (given.keys() - chosen)
        if dropped:
            config = resolve({key: value for key, value in given.items() if key not in dropped})
    return config, places


def _read_base(source: ConfigSource) -> _Base:
    if isinstance(source, Mapping) and "defaults" in source:  # a `Config` that was turned into plain values
        with suppress(msgspec.ValidationError):
            source = msgspec.convert(source, Config)
    if isinstance(source, Config):
        return _Base(_from_python("config", keys.given(source)), is_loaded=True)
    if isinstance(source, Mapping):
        return _Base(_from_python("config", source))
    path = _locate(Path(source))
    document = read_document(path)
    _upgrade_if_stored(document, path)
    document.value = restore_settings(document.value, path.parent)
    is_from_a_run = path.name == "config.yaml" and path.with_name("run.json").exists()
    return _Base(document, path.parent, is_written_by_mtsac=is_from_a_run or path in shipped_configs().values())


def _upgrade_if_stored(document: Document, path: Path) -> None:
    """Take the removed settings out of a file that an earlier release wrote. In a user's file, they are refused."""
    is_frozen_by_a_sweep = path.name == "sweep.json" and (path.absolute().parent.parent / "run.json").exists()
    if is_frozen_by_a_sweep and isinstance(document.value, dict):
        document.value = keys.nest(document.value)
        removed.upgrade_sections(document.value)
    elif removed.is_earlier_run_config(document.value):
        removed.upgrade_sections(document.value)


def _merge_into_recipe_mappings(
    recipe: OwnRecipe, documents: Iterable[Document], given: Collection[str]
) -> dict[str, Any]:
    """Apply the documents to the mappings that both they and the recipe set, and return those mappings.

    An override of `network.kwargs.width` then keeps the other entries of the recipe's `network.kwargs`.
    """
    mappings = {key: value for key, value in recipe.settings.items() if isinstance(value, dict) and key in given}
    if not mappings:
        return {}
    settings = dict(mappings)
    for document in documents:
        apply_document(document, settings)
    return {key: settings[key] for key in mappings}


def resolve(
    given: dict[str, Any], traits: Mapping[str, TaskTraits] = {}, place: Callable[[str], str] = lambda key: "config"
) -> Config:
    """Add the defaults to the `given` settings, and refuse settings that conflict.

    Without `traits`, the defaults that depend on the tasks are provisional. `place` says where a key was written.
    """
    config = keys.build(given, defaults_for(given, traits))
    if conflict := next(conflicts(config), None):
        key, problem = conflict
        raise InputError(f"{place(key)}: '{key}' {problem}")
    return config


def keys_set_by(override: str) -> set[str]:
    """Return the settings that a "KEY=VALUE" override changes. An override of a section may change several."""
    return {split_key(key)[0] for key, _ in dotted_items(_parse_override(override))}


def resolved_yaml(config: Config) -> str:
    """Return the text of a run's config.yaml, which has every setting that may be shared.

    A goal seed that equals the seed is left out, so that it follows the seed when the file is used again.
    """
    settings = keys.flatten(privacy.shareable(config))
    del settings["log.sinks"]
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
    """Map the file name of each config that comes with mtsac to its path."""
    folder = Path(str(resources.files("mtsac.configs")))
    return {path.name: path for path in sorted(folder.glob("*.yaml"))}


def _locate(path: Path) -> Path:
    """Find a config. A file of the user's wins over a shipped config with the same name."""
    if path.exists() and not path.is_dir():
        return path
    shipped = shipped_configs()
    for name in (str(path).lower(), f"{path}.yaml".lower()):
        if name in shipped:
            return shipped[name]
    raise InputError(f"{path}: no such config file.{suggest(path.name, shipped)} Shipped: {', '.join(shipped)}.")


def _from_python(name: str, value: Mapping[str, Any]) -> Document:
    try:
        plain = msgspec.to_builtins(dict(value), str_keys=True, enc_hook=os.fspath)
    except TypeError as error:
        raise InputError(f"{name}: settings must be plain values that YAML can hold ({error}).") from None
    return Document(name, plain)


def _parse_overrides(overrides: Mapping[str, Any] | Iterable[str]) -> list[Document]:
    if isinstance(overrides, Mapping):
        return [_from_python("overrides", overrides)]
    return [_parse_override(text) for text in overrides]


def _parse_override(text: str) -> Document:
    key, equals, value = text.partition("=")
    name = f"--set {text[:80]}"
    if not equals:
        raise InputError(f"{name}: expected KEY=VALUE, as in train.total_steps=1e6.")
    return Document(name, {key.strip(): parse_document(os.fsencode(value), name).value})
