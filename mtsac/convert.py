"""Run `mtsac convert` as `python -m mtsac.convert`."""

from mtsac.cli import common
from mtsac.cli.convert import main

if __name__ == "__main__":
    common.main(main)
