"""Time the update on a CUDA device, against the compiled update on this machine's CPU with the default threads."""

import argparse
from typing import Any

import torch

import mtsac
from benchmarks import measuring
from benchmarks.threads import ROUNDS_PER_TIMING
from benchmarks.threads import SIZES as LARGE_SIZES
from benchmarks.update import compiled_updates
from mtsac.errors import InputError

SIZES = {name: (f"{name}.yaml", {"sac.replay_size": 20_000}) for name in ("mt10", "mt10_mtsac")} | LARGE_SIZES
ON_CUDA: dict[str, dict[str, Any]] = {
    "eager": {"train.compile": False},
    "graph": {},
    "graph_bfloat16": {"train.precision": "bfloat16"},
}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise InputError("torch sees no CUDA device.")
    cpu_threads = mtsac.load_config("mt10.yaml").train.threads
    placements = {"cpu": {"train.threads": cpu_threads}} | {
        key: placement | {"train.device": "cuda"} for key, placement in ON_CUDA.items()
    }
    figures: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "cpu_threads": cpu_threads}
    for name in arguments.sizes:
        measuring.tell(f"measuring {name}")
        base, settings = SIZES[name]
        contenders = {
            key: compiled_updates(base, settings | placement, ROUNDS_PER_TIMING)
            for key, placement in placements.items()
        }
        times = measuring.interleave(contenders, arguments.rounds)
        gains = {key: measuring.ratio(times, "cpu", key) for key in ON_CUDA}
        figures[name] = {"milliseconds": measuring.medians(times, 1e3), "gain": gains}
    return figures


if __name__ == "__main__":
    parser = measuring.parser("gpu", __doc__, rounds=5)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    measuring.main(parser, measure)
