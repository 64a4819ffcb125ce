"""A run's logs: files with one JSON object on each line, which stay readable if the run is killed in mid-write."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from mtsac.errors import InputError
from mtsac.store.files import explain_write_errors, write_file

EVALUATIONS, METRICS = "evaluations.jsonl", "metrics.jsonl"
UNDONE_METRICS = "metrics-undone.jsonl"

# The keys that the trainer logs itself. A plug-in may not log a value under any of them.
METRIC_KEYS = frozenset((
    "env_steps", "seconds", "updates", "version", "steps_per_second", "updates_per_second", "debt", "policy_lag",
    "policy_lag_updates", "dropped_steps", "collectors", "evaluators", "eval_backlog", "skipped_candidates",
    "bad_messages", "task_faults", "replaced_workers", "loops", "validation_error", "tasks",
))  # fmt: skip

Row = dict[str, Any]


def append_row(path: Path, row: Any, durable: bool = False) -> None:
    """Append one row to a log. With `durable`, wait until the row is on disk."""
    with explain_write_errors(path), path.open("ab") as file:
        file.write(_encode_line(row))
        if durable:
            file.flush()
            os.fsync(file.fileno())


def read_rows(path: Path) -> list[Row]:
    """Read a log, which may be missing or live. A last line without a newline is incomplete, and is skipped."""
    if not path.exists():
        return []
    *whole_lines, _incomplete = path.read_bytes().split(b"\n")
    rows = []
    for number, line in enumerate(whole_lines, 1):
        try:
            if line.strip():
                rows.append(msgspec.json.decode(line, type=dict))
        except ValueError as error:
            raise InputError(f"{path}:{number}: not a JSON object ({error}). Repair or remove that line.") from None
    return rows


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Replace a whole log atomically."""
    write_file(path, b"".join(map(_encode_line, rows)))


def _encode_line(row: Any) -> bytes:
    plain = msgspec.json.decode(msgspec.json.encode(row))  # msgspec turns NaN and infinity into null
    return json.dumps(plain, ensure_ascii=False).encode() + b"\n"
