"""Runs a real `mtsac.train` command for a benchmark, and watches it from outside."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from mtsac.errors import RunError
from mtsac.store.logs import Row, read_rows
from mtsac.store.run_folder import RunFolder


def assignments(settings: Mapping[str, Any]) -> list[str]:
    """Turn settings into the KEY=VALUE words that `--set` takes."""
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


class TrainerProcess:
    """A trainer process and its run folder.

    `peak_bytes` is the largest sum of resident memory over the trainer and its workers. A shared library counts once in
    each process.
    """

    def __init__(self, config: str, run_dir: Path, overrides: Iterable[str], inline: bool = False) -> None:
        self.folder = RunFolder(run_dir)
        self.peak_bytes = 0
        self._log = run_dir.with_name(f"{run_dir.name}.log")
        self._log.parent.mkdir(parents=True, exist_ok=True)
        options = [word for override in overrides for word in ("--set", override)] + ["--inline"] * inline
        command = [sys.executable, "-m", "mtsac.train", "--config", config, "--run-dir", str(run_dir), *options]
        self._began = time.monotonic()
        with self._log.open("wb") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)

    @property
    def age(self) -> float:
        return time.monotonic() - self._began

    @property
    def output(self) -> str:
        return self._log.read_text()

    def rows(self) -> list[Row]:
        return read_rows(self.folder.metrics)

    def latest(self, key: str) -> Any:
        """Return a metric from the latest row, or 0 if there is no row yet."""
        return rows[-1][key] if (rows := self.rows()) else 0

    def wait_until(self, condition: Callable[[], object], every: float = 0.5, patience: float = 3600) -> None:
        """Poll `condition`, and track the peak memory. Raise `RunError` if the trainer ends or `patience` runs out."""
        deadline = time.monotonic() + patience
        while True:
            ended = self.process.poll() is not None
            if condition():
                return
            if ended or time.monotonic() > deadline:
                raise RunError(f"the trainer {'ended early' if ended else 'is stuck'}:\n{self.output[-3000:]}")
            with suppress(psutil.Error):
                family = [self.process, *self.process.children(recursive=True)]
                self.peak_bytes = max(self.peak_bytes, sum(process.memory_info().rss for process in family))
            time.sleep(every)

    def finish(self) -> None:
        self.wait_until(lambda: self.process.poll() == 0, every=1, patience=float("inf"))

    def close(self) -> None:
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()
