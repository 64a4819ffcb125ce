"""What the benchmarks share: their command line, interleaved timing, cached results, and printing."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mtsac.cli import common
from mtsac.errors import RunError
from mtsac.machine import package_versions, usable_cpus
from mtsac.records.scores import Evaluation
from mtsac.store.files import write_file

Contender = Callable[[], int]  # one of the things compared: it does some work, and returns how many units it did


def parser(name: str, description: str | None, rounds: int | None = None) -> argparse.ArgumentParser:
    """Make a benchmark's argument parser. It has `--json`, and also `--rounds` if `rounds` gives that a default."""
    parser = common.parser(f"benchmarks.{name}", description)
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    if rounds:
        parser.add_argument(
            "--rounds", type=common.positive_int, default=rounds, help="how many rounds to time (default: %(default)s)"
        )
    return parser


def main(parser: argparse.ArgumentParser, measure: Callable[[argparse.Namespace], dict[str, Any]]) -> None:
    """Run `measure` as a command, and print the figures that it returns with a description of this machine."""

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
    """Print a line of progress to stderr, which leaves stdout to the figures."""
    print(text, file=sys.stderr, flush=True)


def seconds_of(*command: object) -> float:
    """Run a command to its end, and return how long it took. Raise `RunError` with its output if it fails."""
    began = time.perf_counter()
    ended = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    if ended.returncode:
        raise RunError(f"{' '.join(map(str, command))} has failed:\n{ended.stdout[-3000:]}")
    return round(time.perf_counter() - began, 2)


def kept(file: Path, measure: Callable[..., Any], *arguments: Any) -> Any:
    """Return the result stored in `file`. If there is none, measure and store it first, so that benchmarks resume."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_file(file, f"{json.dumps(measure(*arguments))}\n".encode())
    return json.loads(file.read_text())


def curve(evaluations: Sequence[Evaluation]) -> list[list[float]]:
    """Return [steps, seconds, score] for each evaluation. The score is the success rate if any, or else the return."""
    return [
        [row.env_steps, round(row.seconds), round(row.mean_return if row.success is None else row.success, 4)]
        for row in evaluations
    ]


@contextmanager
def on_core(index: int) -> Iterator[None]:
    """Pin this thread to one core inside the block. Threads and processes that start there stay on that core."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[index % len(cores)]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def interleave(contenders: Mapping[str, Contender], rounds: int) -> dict[str, list[float]]:
    """Run each contender once in every round, and return its seconds per unit of work for each round.

    A first round warms up and is not counted. Interleaving lets a slow spell of the machine hit all contenders alike.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, work in contenders.items():
            began = time.perf_counter()
            units = work()
            times[name].append((time.perf_counter() - began) / units)
    return {name: seconds[1:] for name, seconds in times.items()}


def medians(values: Mapping[str, list[float]], scale: float = 1.0) -> dict[str, float]:
    """Return each contender's median over the rounds, multiplied by `scale`."""
    return {name: round(scale * statistics.median(rounds), 2) for name, rounds in values.items()}


def ratio(values: Mapping[str, list[float]], top: str, bottom: str) -> float | None:
    """Return the median over the rounds of `top` / `bottom`, or None if either contender was not measured."""
    if top not in values or bottom not in values:
        return None
    return round(statistics.median(a / b for a, b in zip(values[top], values[bottom], strict=True)), 3)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(?m)^(model name|cpu family)\s*: (.*)$", info.read_text() if info.exists() else ""))
    return f"{fields['model name']}, family {fields['cpu family']}" if len(fields) == 2 else platform.machine()


def _lines(figures: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    """Yield nested figures as indented lines of text."""
    for name, value in figures.items():
        if isinstance(value, Mapping):
            yield f"{indent}{name}"
            yield from _lines(value, indent + "  ")
        else:
            yield f"{indent + name:<36} {'not measured' if value is None else value}"
