"""Sends a run's metrics and scores to its sinks, such as TensorBoard or Weights & Biases."""

import copy
import importlib.util
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from mtsac.errors import NOT_FAULTS, first_line, require_extra
from mtsac.extensions import plugins
from mtsac.extensions.hooks import check_hooks
from mtsac.records.scores import Evaluation
from mtsac.settings.schema import Config
from mtsac.store.logs import Row
from mtsac.store.run_folder import RunFolder
from mtsac.store.sink import Sink, scalars

log = logging.getLogger(__name__)


def _make_sinks(config: Config) -> dict[str, Sink]:
    named = dict(config.log.sinks)
    if config.log.tensorboard and importlib.util.find_spec("tensorboard"):
        named.setdefault("tensorboard", None)
    sinks = {}
    for name, kwargs in named.items():
        sink_class: type[Sink] = plugins.resolve("sink", name, Sink)
        if sink_class.extra:
            require_extra(f"the sink '{name}'", *sink_class.extra)
        with plugins.blamed(f"cannot make the sink '{name}'"):
            sinks[name] = sink_class(**copy.deepcopy(kwargs or {}))
        check_hooks(sinks[name], Sink, ("open", "write", "finish", "close"), f"the sink '{name}'")
    return sinks


class Sinks:
    """All of a run's sinks. A sink that fails is dropped with a warning, since the JSON logs hold the same rows."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config = config
        self._folder = folder
        self._unopened = _make_sinks(config)
        self._open_sinks: dict[str, Sink] = {}

    def open(self, resumed_at: int | None) -> None:
        """Open each sink. `resumed_at` is the step at which training goes on, or None if only scoring is left."""
        self._open_sinks = self._unopened
        self._call_each("open", self._config, self._folder.path, resumed_at)

    def add(self, group: str, row: Row) -> None:
        """Write a row's numbers, with `group` in front of their names."""
        if self._open_sinks:
            self._call_each("write", row["env_steps"], dict(scalars(group, row)))

    def finish(self, scores: Mapping[str, Mapping[str, Evaluation]]) -> None:
        """Write the final scores. They are given by checkpoint ("best" or "last"), and then by the plan's name."""
        values: dict[str, float] = {}
        for checkpoint, evaluations in scores.items():
            values.update(scalars(checkpoint, msgspec.to_builtins(evaluations)))
        self._call_each("finish", values)

    def close(self) -> None:
        self._call_each("close")

    def _call_each(self, method: str, *arguments: Any) -> None:
        for name, sink in list(self._open_sinks.items()):
            try:
                getattr(sink, method)(*arguments)
            except NOT_FAULTS:
                raise
            except Exception as error:
                log.warning(f"the sink '{name}' failed, and gets no more: {first_line(error)}")
                del self._open_sinks[name]
                if method != "close":
                    with suppress(Exception):  # it may hold a file or a connection
                        sink.close()
