"""TensorBoard events."""

import os
import time
from pathlib import Path
from typing import Any

from mtsac.settings.schema import Config
from mtsac.store.sink import Sink


class TensorBoard(Sink):
    extra = "tensorboard", "tensorboard"

    def open(self, config: Config, folder: Path, resumed_at: int | None) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        (folder := folder / "tensorboard").mkdir(exist_ok=True)
        # A file that stays open, and so moves with the run's folder.
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}").open("wb"))
        self._event = event_pb2.Event
        self._add(file_version="brain.Event:2")
        if resumed_at is not None:  # which makes TensorBoard drop what a killed start logged past it
            self._add(step=resumed_at + 1, session_log={"status": event_pb2.SessionLog.START})

    def write(self, step: int, values: dict[str, float]) -> None:
        self._add(step=step, summary={"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]})

    def close(self) -> None:
        self._writer.close()

    def _add(self, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
