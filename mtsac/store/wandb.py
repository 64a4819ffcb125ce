"""The sink that logs to Weights & Biases."""

import secrets
from pathlib import Path
from typing import Any

import msgspec

from mtsac.settings.experiment import fingerprint
from mtsac.settings.privacy import shareable
from mtsac.settings.schema import Config
from mtsac.store.files import write_file
from mtsac.store.sink import Sink


class WeightsAndBiases(Sink):
    """Logs all starts of a run to one W&B run. The sink's kwargs are passed to `wandb.init`."""

    extra = "wandb", "wandb"

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._finished = False

    def open(self, config: Config, folder: Path, resumed_at: int | None) -> None:
        import wandb

        id_file = folder / "wandb-id"
        if not id_file.exists():
            write_file(id_file, secrets.token_hex(8).encode())
        defaults: dict[str, Any] = {
            "project": "mtsac",
            "name": f"{config.log.label}, seed {config.seed}" if config.log.label else folder.name,
            "group": config.log.label or f"{config.algorithm}-{fingerprint(config)}",
            "dir": folder,
            "id": id_file.read_text(),
            "resume": "allow",
            "reinit": "create_new",  # leave alone any W&B run that the calling program has open
        }
        self._run = wandb.init(**defaults | self._options)
        self._run.config.update(msgspec.to_builtins(shareable(config)), allow_val_change=True)
        # W&B's own step may never decrease, but scores arrive late. So each group gets its own x-axis.
        for group in ("train", "eval"):
            self._run.define_metric(f"{group}/*", step_metric=f"{group}/env_steps")

    def write(self, step: int, values: dict[str, float]) -> None:
        self._run.log(values)

    def finish(self, scores: dict[str, float]) -> None:
        self._run.summary.update(scores)
        self._finished = True

    def close(self) -> None:
        self._run.finish(exit_code=0 if self._finished else 1)
