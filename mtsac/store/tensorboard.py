"""TensorBoard events, when the extra is installed."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


class TensorBoard:
    def __init__(self, folder: Path, enabled: bool) -> None:
        self._folder, self._enabled = folder, enabled
        self._writer: Any = None

    def add(self, group: str, row: Mapping[str, Any]) -> None:
        """Write the row's numbers at its own `env_steps`."""
        if not self._enabled:
            return
        try:  # at the first row, so that start-up does not wait for it
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError:
            self._enabled = False
            return
        event = Event(wall_time=time.time(), step=row["env_steps"])
        for tag, value in _scalars(group, row):
            event.summary.value.add(tag=tag, simple_value=value)
        try:
            self._writer = self._writer or EventFileWriter(str(self._folder), flush_secs=10)
            self._writer.add_event(event)
        except OSError:  # the JSON logs hold the same rows, and report a full disk
            self._enabled = False

    def close(self) -> None:
        if self._writer and self._enabled:
            self._writer.close()


def _scalars(prefix: str, row: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from _scalars(f"{prefix}/{name}", value)
        elif isinstance(value, int | float):
            yield f"{prefix}/{name}", value
