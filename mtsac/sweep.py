"""Run `mtsac sweep` as `python -m mtsac.sweep`."""

from mtsac.cli import common
from mtsac.cli.sweep import main

if __name__ == "__main__":
    common.main(main)
