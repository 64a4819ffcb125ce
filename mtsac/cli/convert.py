"""Turn one of Soft-Module's JSON configs into an mtsac config, and list each key as kept, changed or dropped."""

import os
from pathlib import Path
from typing import Any

from mtsac.cli import common
from mtsac.config import soft_module
from mtsac.config.document import read_document
from mtsac.config.loading import load_config, to_yaml
from mtsac.errors import InputError
from mtsac.settings.keys import nest
from mtsac.store.files import write_file


def main() -> None:
    parser = common.parser("mtsac.convert", __doc__)
    parser.add_argument("source", type=Path, metavar="CONFIG.json")
    parser.add_argument("out", type=Path, metavar="OUT.yaml")
    parser.add_argument("--heads", choices=("one", "many"), help="of a plain network, which the file does not say")
    arguments = parser.parse_args()
    if os.path.lexists(arguments.out):
        raise InputError(f"{arguments.out} exists. Remove it, or choose another name.")

    settings, fates = soft_module.convert(read_document(arguments.source), arguments.heads)
    try:
        load_config(settings)
    except InputError as error:
        raise InputError(f"{arguments.source} does not give a valid {error}") from None
    write_file(arguments.out, to_yaml(nest(settings)).encode())

    for fate in fates:
        result = f" -> {_pairs(fate.settings)}" if fate.settings else ""
        common.print_result(f"{fate.verdict:<8} {fate.key}{result}{f' ({fate.note})' if fate.note else ''}")
    added = {key: value for key, value in settings.items() if not any(key in fate.settings for fate in fates)}
    common.print_result(f"\nadded, as Soft-Module does it: {_pairs(added)}\n\nwrote {arguments.out}")


def _pairs(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())
