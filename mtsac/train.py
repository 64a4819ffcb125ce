"""Run `mtsac train` as `python -m mtsac.train`."""

from mtsac.cli import common
from mtsac.cli.train import main

if __name__ == "__main__":
    common.main(main)
