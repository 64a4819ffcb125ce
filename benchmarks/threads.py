"""Measure how much faster the update is on several threads than on one, while no worker runs.

The sizes are those of mt50.yaml, of SAC from one 64 px image, and of mt10_cameras.yaml's student with three images.
"""

import argparse
from typing import Any

from benchmarks import measuring
from benchmarks.cameras import FROM_PIXELS
from benchmarks.update import compiled_updates
from mtsac.cli import common

SIZES: dict[str, tuple[Any, dict[str, Any]]] = {
    "mt50": ("mt50.yaml", {"sac.replay_size": 20_000}),
    "sac_from_pixels": (FROM_PIXELS, {}),
    "student": ("mt10_cameras.yaml", {"sac.replay_size": 1000}),
}
ROUNDS_PER_TIMING = 30


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    figures = {}
    for name in arguments.sizes:
        measuring.tell(f"measuring {name}")
        base, settings = SIZES[name]
        contenders = {
            key: compiled_updates(base, settings | {"train.threads": threads}, ROUNDS_PER_TIMING)
            for key, threads in (("one", 1), ("several", arguments.threads))
        }
        times = measuring.interleave(contenders, arguments.rounds)
        figures[name] = {
            "milliseconds": measuring.medians(times, 1e3),
            "gain": measuring.ratio(times, "one", "several"),
        }
    return figures


if __name__ == "__main__":
    parser = measuring.parser("threads", __doc__, rounds=15)
    parser.add_argument("--threads", type=common.positive_int, default=2, help="(default: %(default)s)")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    measuring.main(parser, measure)
