"""Run `mtsac export` as `python -m mtsac.export`."""

from mtsac.cli import common
from mtsac.cli.export import main

if __name__ == "__main__":
    common.main(main)
