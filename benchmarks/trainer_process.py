"""A real `mtsac.train` command, watched from outside."""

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
    return [f"{key}={json.dumps(value)}" for key, value in settings.items()]


class TrainerProcess:
    """`peak_bytes` sums the resident memory of all its processes, so shared libraries count once in each."""

    def __init__(self, config: str, run_dir: Path, overrides: Iterable[str], inline: bool = False) -> None:
        self.folder, self.peak_bytes = RunFolder(run_dir), 0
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
        return rows[-1][key] if (rows := self.rows()) else 0

    def wait_until(self, condition: Callable[[], object], every: float = 0.5, patience: float = 3600) -> None:
        deadline = time.monotonic() + patience
        while True:
            ended = self.process.poll() is not None
            if condition():
                return
            if ended or time.monotonic() > deadline:
                raise RunError(f"the trainer {'ended early' if ended else 'is stuck'}:\n{self.output[-3000:]}")
            with suppress(psutil.Error):
                family = [self.process, *self.process.children(recursive=True)]
                self.peak_bytes = max(self.peak_bytes, sum(member.memory_info().rss for member in family))
            time.sleep(every)

    def finish(self) -> None:
        self.wait_until(lambda: self.process.poll() == 0, every=1, patience=float("inf"))

    def close(self) -> None:
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()
