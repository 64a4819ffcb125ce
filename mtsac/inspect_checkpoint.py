"""Run `mtsac inspect` as `python -m mtsac.inspect_checkpoint`."""

from mtsac.cli import common
from mtsac.cli.inspect import main

if __name__ == "__main__":
    common.main(main)
