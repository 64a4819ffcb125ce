"""Run `mtsac report` as `python -m mtsac.report`."""

from mtsac.cli import common
from mtsac.cli.report import main

if __name__ == "__main__":
    common.main(main)
