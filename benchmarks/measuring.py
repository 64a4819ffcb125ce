"""What the benchmarks share: taking turns, medians, keeping results, and printing."""

import argparse
import json
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mtsac.cli import common
from mtsac.machine import package_versions, usable_cpus
from mtsac.records.scores import Evaluation
from mtsac.store.files import write_file

Contender = Callable[[], int]  # does some work, and returns how many units


def parser(name: str, description: str | None, rounds: int | None = None) -> argparse.ArgumentParser:
    parser = common.parser(f"benchmarks.{name}", description)
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    if rounds:
        parser.add_argument(
            "--rounds", type=common.positive_int, default=rounds, help="timed turns (default: %(default)s)"
        )
    return parser


def main(parser: argparse.ArgumentParser, measure: Callable[[argparse.Namespace], dict[str, Any]]) -> None:
    def command() -> None:
        arguments = parser.parse_args()
        with common.reserved_stdout() as stdout:
            machine = {"cpu": _cpu_name(), "cores": usable_cpus(), "packages": package_versions()}
            figures = measure(arguments) | {"machine": machine}
            if arguments.json:
                common.print_json(figures, stdout)
            else:
                print("\n".join(_lines(figures)), file=stdout)

    common.main(command)


def tell(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def kept(file: Path, measure: Callable[..., Any], *arguments: Any) -> Any:
    """What `file` holds. It is measured and written first if there is none, so a long benchmark resumes."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_file(file, f"{json.dumps(measure(*arguments))}\n".encode())
    return json.loads(file.read_text())


def curve(evaluations: Sequence[Evaluation]) -> list[list[float]]:
    """Steps, seconds, and the selection's success or else its return."""
    return [
        [row.env_steps, round(row.seconds), round(row.mean_return if row.success is None else row.success, 4)]
        for row in evaluations
    ]


@contextmanager
def on_core(index: int) -> Iterator[None]:
    """Threads and processes that start inside stay on that core."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[index % len(cores)]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def interleave(contenders: Mapping[str, Contender], rounds: int) -> dict[str, list[float]]:
    """Seconds for each unit of work, round by round, after one round of burn-in."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            began = time.perf_counter()
            units = work()
            times[name].append((time.perf_counter() - began) / units)
    return {name: seconds[1:] for name, seconds in times.items()}


def medians(values: Mapping[str, list[float]], scale: float = 1.0) -> dict[str, float]:
    return {name: round(scale * statistics.median(rounds), 2) for name, rounds in values.items()}


def ratio(values: Mapping[str, list[float]], top: str, bottom: str) -> float | None:
    """The median of each round's ratio, so a slow spell of the machine cancels. None for a peer that is missing."""
    if top not in values or bottom not in values:
        return None
    return round(statistics.median(a / b for a, b in zip(values[top], values[bottom], strict=True)), 3)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(?m)^(model name|cpu family)\s*: (.*)$", info.read_text() if info.exists() else ""))
    return f"{fields['model name']}, family {fields['cpu family']}" if len(fields) == 2 else platform.machine()


def _lines(figures: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in figures.items():
        if isinstance(value, Mapping):
            yield f"{indent}{name}"
            yield from _lines(value, indent + "  ")
        else:
            yield f"{indent + name:<36} {'not measured' if value is None else value}"
