"""From a file, a shipped name or a mapping, plus overrides, to a checked `Config`, and back to text."""

import io
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec
from ruamel.yaml import YAML

from mtsac.config.conflicts import conflicts
from mtsac.config.defaults import defaults_for
from mtsac.config.document import Document, parse_document, read_document
from mtsac.config.idle import idle_settings, undecided_rules
from mtsac.config.parsing import apply_document, dotted_items
from mtsac.config.paths import split_key
from mtsac.config.recipe_files import SHIPPED, check_copy, read_own
from mtsac.envs.probe import TaskTraits
from mtsac.errors import InputError, suggest
from mtsac.settings import keys, privacy
from mtsac.settings.private_config import restore_settings
from mtsac.settings.schema import Config, OwnRecipe

_GOAL_SEED = "metaworld.goal_seed"

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config


def load_config(source: ConfigSource, overrides: Mapping[str, Any] | Iterable[str] = ()) -> Config:
    """Resolve and check a config.

    `source` is a path, the name of a shipped config, a mapping or a `Config`. `overrides` maps dotted keys to
    values, or lists them as "KEY=VALUE".
    """
    return load_with_places(source, overrides)[0]


def load_with_places(
    source: ConfigSource, overrides: Mapping[str, Any] | Iterable[str], stored_recipe: OwnRecipe | None = None
) -> tuple[Config, dict[str, str]]:
    """Load a config, and say where each of the user's settings was written.

    `stored_recipe` is that of the run that is being resumed. It stands in for a recipe file that is gone.
    """
    if isinstance(source, Mapping) and "defaults" in source:  # a Config as plain values
        with suppress(msgspec.ValidationError):
            source = msgspec.convert(source, Config)
    if isinstance(source, Mapping | Config):
        base = _from_python("config", keys.given(source) if isinstance(source, Config) else source)
        is_ours, folder = False, Path()
    else:
        base = read_document(path := _locate(Path(source)))
        base.value = restore_settings(base.value, path.parent)
        is_runs = path.name == "config.yaml" and path.with_name("run.json").exists()
        is_ours = is_runs or path in shipped_configs().values()
        folder = path.parent
    documents = [base]
    documents += (
        [_from_python("overrides", overrides)] if isinstance(overrides, Mapping) else map(_parse_override, overrides)
    )
    given: dict[str, Any] = {}
    places: dict[str, str] = {}
    chosen: set[str] = set()  # by the user, in this call. A shipped config or a run's may hold settings that are idle.
    for document in documents:
        for key in apply_document(document, given):
            places[key] = document.place(key)
            if document is not base or not (is_ours or isinstance(source, Config)):
                chosen.add(key)
            if key == "recipe" and document is not base:
                folder = Path()  # only a config file names a recipe beside itself
    if "tasks" not in given:
        raise InputError(f"{base.name}: 'tasks' is missing. Add a line such as 'tasks: MT10'.")
    if isinstance(recipe := given.get("recipe"), OwnRecipe):
        given["recipe"] = check_copy(recipe, places["recipe"])
    elif recipe not in (None, *SHIPPED):
        given["recipe"], places_in_recipe = read_own(str(recipe), folder, places["recipe"], stored_recipe)
        places = places_in_recipe | places
    if isinstance(recipe := given.get("recipe"), OwnRecipe):
        given |= _mappings_over(recipe, documents, given.keys())
    config = resolve(given, place=lambda key: places.get(key, base.name))
    if idle := idle_settings(config, chosen):
        raise InputError(f"{places[key := min(idle)]}: '{key}' {idle[key]}")
    undecided = {key for rule, _ in undecided_rules(config) for key in rule if key in given.keys() - chosen}
    if is_ours and undecided:
        config = resolve({key: given[key] for key in given if key not in undecided})
    return config, places


def _mappings_over(recipe: OwnRecipe, documents: Iterable[Document], given: Collection[str]) -> dict[str, Any]:
    """Apply the documents to the recipe's mappings, so that `network.kwargs.width` keeps the recipe's other kwargs."""
    mappings = {key: value for key, value in recipe.settings.items() if isinstance(value, dict) and key in given}
    settings = dict(mappings)
    for document in documents if mappings else ():
        apply_document(document, settings)
    return {key: settings[key] for key in mappings}


def resolve(
    given: dict[str, Any], traits: Mapping[str, TaskTraits] = {}, place: Callable[[str], str] = lambda key: "config"
) -> Config:
    """`given` settings with their defaults. Without the tasks' `traits`, those that follow them only stand in."""
    config = keys.build(given, defaults_for(given, traits))
    if conflict := next(conflicts(config), None):
        key, problem = conflict
        raise InputError(f"{place(key)}: '{key}' {problem}")
    return config


def keys_set_by(override: str) -> set[str]:
    return {split_key(key)[0] for key, _ in dotted_items(_parse_override(override))}


def resolved_yaml(config: Config) -> str:
    """Every setting that may be shared, except a goal seed that only follows the seed."""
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


def _from_python(name: str, value: Mapping[str, Any]) -> Document:
    try:
        plain = msgspec.to_builtins(dict(value), str_keys=True, enc_hook=os.fspath)
    except TypeError as error:
        raise InputError(f"{name}: settings must be plain values that YAML can hold ({error}).") from None
    return Document(name, plain)


def _parse_override(text: str) -> Document:
    key, equals, value = text.partition("=")
    name = f"--set {text[:80]}"
    if not equals:
        raise InputError(f"{name}: expected KEY=VALUE, as in train.total_steps=1e6.")
    return Document(name, {key.strip(): parse_document(os.fsencode(value), name).value})
