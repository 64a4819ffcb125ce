"""Where a run's logs go, besides its JSON files."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from mtsac.settings.schema import Config


class Sink:
    """Override what you need. `__init__` gets the kwargs from `log.sinks`."""

    extra: ClassVar[tuple[str, str] | None] = None  # a module that it needs, and the extra that brings it

    def open(self, config: Config, folder: Path, resumed_at: int | None) -> None:
        """Training goes on from step `resumed_at`. It is None where only the last scores are left."""

    def write(self, step: int, values: dict[str, float]) -> None:
        """A row of either log, under keys such as `train/q` and `eval/success`. Scores come late, at earlier steps."""

    def finish(self, scores: dict[str, float]) -> None:
        """The run is over. The keys are such as `best/official/success` and `last/selected/return`."""

    def close(self) -> None:
        """However the run ends."""


def scalars(prefix: str, row: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from scalars(f"{prefix}/{name}", value)
        elif isinstance(value, int | float):
            yield f"{prefix}/{name}", value
