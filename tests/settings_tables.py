"""Makes the reference in docs/reference/configuration.md from the typed settings. Run this file to rewrite it."""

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
    with mock.patch.object(machine, "usable_cpus", lambda: 2):
        gym, arm, a3c = (
            keys.flatten(mtsac.load_config({"tasks": [task], "algorithm": algorithm}))
            for task, algorithm in (({"gym": "any"}, "sac"), ("reach-v3", "sac"), ({"gym": "any"}, "a3c"))
        )
    lines, section = [], None
    for key, kind in keys.TYPES.items():
        if section != (section := key.rpartition(".")[0]):
            title = f"`{section}`" if section else "Top level"
            lines += ["", f"### {title}", "", "| Key | Default | Takes | Meaning |", "| --- | --- | --- | --- |"]
        others = [(name, other[key]) for name, other in (("Meta-World", arm), ("A3C", a3c)) if other[key] != gym[key]]
        default = "; ".join([text(gym[key]), *(f"{name}: {text(value)}" for name, value in others)])
        takes = keys.describe(key)
        if key == "tasks":
            default, takes = "required", "a name or a list"
        fixed = " †" * is_fixed(key)
        lines.append(
            f"| `{key}`{fixed} | {default} | {takes} | {inspect.type_info(kind).extra_json_schema['description']} |"
        )
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def text(value):
    return f"`{json.dumps(value).strip(chr(34))}`"


if __name__ == "__main__":
    PAGE.write_text(page())
