"""The sink that writes TensorBoard event files."""

import os
import time
from pathlib import Path
from typing import Any

from mtsac.settings.schema import Config
from mtsac.store.sink import Sink


class TensorBoard(Sink):
    """Writes one event file for each start of the run, into the run's tensorboard/ folder."""

    extra = "tensorboard", "tensorboard"

    def open(self, config: Config, folder: Path, resumed_at: int | None) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        path = folder / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        path.parent.mkdir(exist_ok=True)
        self._writer = RecordWriter(path.open("wb"))  # the file stays open, so it follows a run folder that is moved
        self._event = event_pb2.Event
        self._write_event(file_version="brain.Event:2")
        if resumed_at is not None:  # this event makes TensorBoard hide what a killed start logged after that step
            self._write_event(step=resumed_at + 1, session_log={"status": event_pb2.SessionLog.START})

    def write(self, step: int, values: dict[str, float]) -> None:
        self._write_event(
            step=step, summary={"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
        )

    def close(self) -> None:
        self._writer.close()

    def _write_event(self, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
