"""TensorBoard events, when the extra is installed."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any


class TensorBoard:
    """`first_step` is where training resumes. TensorBoard drops what an earlier one logged past it."""

    def __init__(self, folder: Callable[[], Path], enabled: bool) -> None:
        self.first_step: int | None = None
        self._folder, self._enabled = folder, enabled
        self._writer: Any = None

    def add(self, group: str, row: Mapping[str, Any]) -> None:
        """Write the row's numbers at its own `env_steps`."""
        if not self._enabled:
            return
        try:
            from tensorboard.compat.proto.event_pb2 import Event  # at the first row, so that start-up does not wait

            self._writer = self._writer or self._open()
            event = Event(wall_time=time.time(), step=row["env_steps"])
            for tag, value in scalars(group, row):
                event.summary.value.add(tag=tag, simple_value=value)
            self._writer.write(event.SerializeToString())
            self._writer.flush()
        except (ImportError, OSError):  # the JSON logs hold the same rows, and report a full disk
            self._enabled = False

    def close(self) -> None:
        if self._writer:
            with suppress(OSError):
                self._writer.close()

    def _open(self) -> Any:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._folder().mkdir(exist_ok=True)
        # A file that stays open, and so moves with the run's folder.
        writer = RecordWriter((self._folder() / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}").open("wb"))
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        if self.first_step is not None:
            restart = SessionLog(status=SessionLog.START)
            writer.write(
                Event(wall_time=time.time(), step=self.first_step + 1, session_log=restart).SerializeToString()
            )
        return writer


def scalars(prefix: str, row: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from scalars(f"{prefix}/{name}", value)
        elif isinstance(value, int | float):
            yield f"{prefix}/{name}", value
