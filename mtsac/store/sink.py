"""A sink is a plug-in that receives a run's logs, such as TensorBoard or Weights & Biases."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

from mtsac.settings.schema import Config


class Sink:
    """The base class of sinks. Override the methods that you need. `__init__` gets the kwargs from `log.sinks`."""

    extra: ClassVar[tuple[str, str] | None] = None  # a module that the sink needs, and the pip extra that installs it

    def open(self, config: Config, folder: Path, resumed_at: int | None) -> None:
        """Start logging. Training goes on from step `resumed_at`, which is None if only the final scores remain."""

    def write(self, step: int, values: dict[str, float]) -> None:
        """Log one row of metrics or one score, under keys such as `train/q` and `eval/success`.

        A score arrives after training has moved on, so `step` may be lower than in the call before.
        """

    def finish(self, scores: dict[str, float]) -> None:
        """Log the scores of the finished run, under keys such as `best/official/success` and `last/selected/return`."""

    def close(self) -> None:
        """Release what `open` took. This is also called after a stop or an error."""


def scalars(prefix: str, row: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield each number in a nested row, under a key such as "train/tasks/reach/return"."""
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from scalars(f"{prefix}/{name}", value)
        elif isinstance(value, int | float):
            yield f"{prefix}/{name}", value
