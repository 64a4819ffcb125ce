"""Reads recipes. A recipe is a file of default settings, written like a config without tasks."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from mtsac.config.document import Document, read_document
from mtsac.config.parsing import apply_document
from mtsac.errors import InputError, suggest
from mtsac.settings.schema import OwnRecipe

FOLDER = Path(__file__).with_name("recipes")
SHIPPED = tuple(sorted(path.stem for path in FOLDER.glob("*.yaml")))
_ONLY_IN_A_CONFIG = "tasks", "demonstrations", "train.init_tasks", "log.sinks"


@dataclass(frozen=True)
class Layer:
    """Default values by dotted key, with the source that `mtsac config` prints for them."""

    source: str
    values: dict[str, Any] = field(default_factory=dict)


@functools.cache
def read_shipped(name: str) -> tuple[Layer, ...]:
    """Read a shipped recipe as layers. The layers of the recipe that it builds on come first."""
    values = _settings_in(read_document(FOLDER / f"{name}.yaml"))
    base = read_shipped(values.pop("recipe")) if "recipe" in values else ()
    return *base, Layer(f"recipe {name}", values)


@functools.cache
def read_addition(name: str) -> Layer:
    """Read a file of `recipes/additions/`. An addition changes a recipe for one kind of run."""
    return Layer(f"recipe addition {name}", _settings_in(read_document(FOLDER / "additions" / f"{name}.yaml")))


def read_own(path: str, beside: Path, place: str, stored: OwnRecipe | None) -> tuple[OwnRecipe, dict[str, str]]:
    """Read a user's recipe. Return the recipe, and the file and line of each of its keys.

    Look for the file in the folder `beside`, and then in the current folder. If the file is gone, return `stored`,
    which is the copy that a resumed run has kept. `place` says where the recipe was named, for error messages.
    """
    if found := next((file for file in (beside / path, Path(path)) if _is_file(file)), None):
        return _parse_own(read_document(found), path)
    if stored and stored.name == Path(path).name:
        return stored, {}
    raise InputError(
        f"{place}: 'recipe' is '{path}', which is neither a file nor a shipped recipe.{suggest(path, SHIPPED)} "
        f"Shipped: {', '.join(SHIPPED)}."
    )


def check_copy(recipe: OwnRecipe, place: str) -> OwnRecipe:
    """Check the copy of a user's recipe that a stored config holds, in the same way as a recipe file."""
    base = {"recipe": recipe.base} if recipe.base else {}
    if not (base or recipe.settings):
        return recipe
    checked, _ = _parse_own(Document(place, base | recipe.settings), recipe.path)
    return checked


def _parse_own(document: Document, path: str) -> tuple[OwnRecipe, dict[str, str]]:
    if not isinstance(document.value, dict):
        found = "is empty" if document.value is None else "holds no 'key: value' lines"
        raise InputError(f"{document.name}: the recipe {found}. Write settings in it, such as 'sac.n_step: 3'.")
    settings = _settings_in(document)
    for key in _ONLY_IN_A_CONFIG:
        if key in settings:
            raise InputError(f"{document.place(key)}: a recipe cannot set '{key}'. Move it to the config.")
    if (base := settings.pop("recipe", None)) not in (None, *SHIPPED):
        raise InputError(
            f"{document.place('recipe')}: a recipe can build only on a shipped recipe, and '{base}' is not one."
            f"{suggest(str(base), SHIPPED)} Shipped: {', '.join(SHIPPED)}."
        )
    as_stored = msgspec.json.decode(msgspec.json.encode(settings))  # JSON turns tuples into lists, as in a run folder
    return OwnRecipe(path, base, as_stored), {key: document.place(key) for key in settings}


def _settings_in(document: Document) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    apply_document(document, settings)
    return settings


def _is_file(path: Path) -> bool:
    try:
        return path.exists() and not path.is_dir()
    except OSError:  # the name is too long, or this user may not read the folder
        return False
