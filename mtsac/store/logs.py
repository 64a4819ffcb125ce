"""JSON-lines logs that read as one run, however often it was killed."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from mtsac.errors import InputError
from mtsac.store.files import explained, write_file

EVALUATIONS, METRICS = "evaluations.jsonl", "metrics.jsonl"
UNDONE_METRICS = "metrics-undone.jsonl"

# What the service logs itself, and so no part may.
METRIC_KEYS = frozenset((
    "env_steps", "seconds", "updates", "version", "steps_per_second", "updates_per_second", "debt", "policy_lag",
    "policy_lag_updates", "dropped_steps", "collectors", "evaluators", "eval_backlog", "skipped_candidates",
    "bad_messages", "task_faults", "replaced_workers", "loops", "tasks",
))  # fmt: skip

Row = dict[str, Any]


def append_row(path: Path, row: Any, durable: bool = False) -> None:
    with explained(path), path.open("ab") as file:
        file.write(_line(row))
        if durable:
            file.flush()
            os.fsync(file.fileno())


def read_rows(path: Path) -> list[Row]:
    """A last line without its newline was half written, or is being written, and is left out."""
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            if line.strip():
                rows.append(msgspec.json.decode(line, type=dict))
        except ValueError as error:
            raise InputError(f"{path}:{number}: not a JSON object ({error}). Repair or remove that line.") from None
    return rows


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    write_file(path, b"".join(map(_line, rows)))


def _line(row: Any) -> bytes:
    # Through msgspec first, which writes null for a non-finite number.
    return json.dumps(msgspec.json.decode(msgspec.json.encode(row)), ensure_ascii=False).encode() + b"\n"
