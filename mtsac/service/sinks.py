"""A run's sinks. One that fails is dropped with a warning: the JSON logs hold the same rows."""

import copy
import importlib.util
import logging
from collections.abc import Mapping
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
        kind: type[Sink] = plugins.resolve("sink", name, Sink)
        if kind.extra:
            require_extra(f"the sink '{name}'", *kind.extra)
        with plugins.blamed(f"cannot make the sink '{name}'"):
            sinks[name] = kind(**copy.deepcopy(kwargs or {}))
        check_hooks(sinks[name], Sink, ("open", "write", "finish", "close"), f"the sink '{name}'")
    return sinks


class Sinks:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._unopened = _make_sinks(config)
        self._sinks: dict[str, Sink] = {}

    def open(self, resumed_at: int | None) -> None:
        self._sinks = self._unopened
        self._tell("open", self._config, self._folder.path, resumed_at)

    def add(self, group: str, row: Row) -> None:
        if self._sinks:
            self._tell("write", row["env_steps"], dict(scalars(group, row)))

    def finish(self, scores: Mapping[str, Mapping[str, Evaluation]]) -> None:
        self._tell(
            "finish",
            dict(pair for which, named in scores.items() for pair in scalars(which, msgspec.to_builtins(named))),
        )

    def close(self) -> None:
        self._tell("close")

    def _tell(self, method: str, *arguments: Any) -> None:
        for name, sink in list(self._sinks.items()):
            try:
                getattr(sink, method)(*arguments)
            except NOT_FAULTS:
                raise
            except Exception as error:
                log.warning(f"the sink '{name}' failed, and gets no more: {first_line(error)}")
                del self._sinks[name]
