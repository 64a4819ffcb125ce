"""Writes the tables in docs/reference/configuration.md from the typed settings. Run this file to update that page."""

import itertools
import json
from pathlib import Path
from unittest import mock

from msgspec import inspect

import mtsac
from mtsac import machine
from mtsac.config.resuming import is_fixed
from mtsac.settings import keys

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "configuration.md"
MARK = "<!-- Made by tests/settings_tables.py from here on. -->\n"


def page():
    """Return the page's text, with its tables made afresh."""
    general = defaults_of({"gym": "any"}, "sac")
    others = {"Meta-World": defaults_of("reach-v3", "sac"), "A3C": defaults_of({"gym": "any"}, "a3c")}
    lines = []
    for section, section_keys in itertools.groupby(keys.TYPES, lambda key: key.rpartition(".")[0]):
        title = f"`{section}`" if section else "Top level"
        lines += ["", f"### {title}", "", "| Key | Default | Takes | Meaning |", "| --- | --- | --- | --- |"]
        lines += [row(key, general, others) for key in section_keys]
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def defaults_of(task, algorithm):
    with mock.patch.object(machine, "usable_cpus", lambda: 2):
        return keys.flatten(mtsac.load_config({"tasks": [task], "algorithm": algorithm}))


def row(key, general, others):
    """Return one setting's row. It lists the general default, and then the other defaults that differ."""
    defaults = [as_code(general[key])]
    for name, values in others.items():
        is_unused = name == "A3C" and key.startswith("sac.")
        if values[key] != general[key] and not is_unused:
            defaults.append(f"{name}: {as_code(values[key])}")
    default, takes = ("required", "a name or a list") if key == "tasks" else ("; ".join(defaults), keys.describe(key))
    dagger = " †" if is_fixed(key) else ""
    description = inspect.type_info(keys.TYPES[key]).extra_json_schema["description"]
    return f"| `{key}`{dagger} | {default} | {takes} | {description} |"


def as_code(value):
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


if __name__ == "__main__":
    PAGE.write_text(page())
