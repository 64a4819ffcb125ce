"""One command for all the others. `mtsac COMMAND --help` says more."""

import importlib
import sys

import mtsac
from mtsac.cli import common

# By name, so that each loads only what it needs.
COMMANDS = {
    "train": "mtsac.cli.train",
    "config": "mtsac.cli.config",
    "sweep": "mtsac.cli.sweep",
    "report": "mtsac.cli.report",
    "inspect": "mtsac.cli.inspect",
    "evaluate": "collectors.evaluate",
    "export": "mtsac.cli.export",
    "record": "collectors.record",
    "convert": "mtsac.cli.convert",
    "collect": "collectors.collect",
    "gradients": "collectors.gradients",
}


def dispatch() -> None:
    parser = common.parser("mtsac", __doc__)
    parser.add_argument("--version", action="version", version=f"mtsac {mtsac.__version__}")
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(sys.argv[1:2]).command
    del sys.argv[1]
    importlib.import_module(COMMANDS[command]).main()


def main() -> None:
    if not sys.flags.safe_path and "" not in sys.path:
        sys.path.insert(0, "")  # own parts in this folder are found, as with `python -m`
    common.main(dispatch)


if __name__ == "__main__":
    main()
