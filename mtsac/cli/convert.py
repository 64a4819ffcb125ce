"""Turn a JSON config of Soft-Module (the code of Soft Modularization) into an mtsac config.

The command lists each of the file's keys as kept, changed or dropped.
"""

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
    parser = common.parser("mtsac convert", __doc__)
    parser.add_argument("source", type=Path, metavar="CONFIG.json", help="Soft-Module's config")
    parser.add_argument("out", type=Path, metavar="OUT.yaml", help="the file to write, which must not exist yet")
    parser.add_argument(
        "--heads",
        choices=("one", "many"),
        help="for a network without modules: one shared head, or a head for each task",
    )
    arguments = parser.parse_args()
    if os.path.lexists(arguments.out):
        raise InputError(f"{arguments.out} exists. Remove it, or choose another name.")

    settings, conversions = soft_module.convert(read_document(arguments.source), arguments.heads)
    try:
        load_config(settings)
    except InputError as error:
        raise InputError(f"{arguments.source} does not give a valid {error}") from None
    write_file(arguments.out, to_yaml(nest(settings)).encode())

    for conversion in conversions:
        result = f" -> {_format_settings(conversion.settings)}" if conversion.settings else ""
        note = f" ({conversion.note})" if conversion.note else ""
        common.print_result(f"{conversion.verdict:<8} {conversion.key}{result}{note}")
    converted = {key for conversion in conversions for key in conversion.settings}
    added = {key: value for key, value in settings.items() if key not in converted}
    common.print_result(f"\nadded, as Soft-Module does it: {_format_settings(added)}\n\nwrote {arguments.out}")


def _format_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())
