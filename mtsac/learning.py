"""`mtsac.learn`, the shortest way from a task to a policy. It writes a config, and starts an ordinary run."""

import importlib
import io
import logging
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cloudpickle

from mtsac.acting.policy import Policy
from mtsac.cli.common import LogLines
from mtsac.config.loading import load_config
from mtsac.config.task_list import entry_for
from mtsac.errors import InputError, first_line
from mtsac.extensions.code import SCRIPT
from mtsac.policy_files import load_policy
from mtsac.score_text import score_lines
from mtsac.service.start import Setup, start
from mtsac.store.checkpoint import read_checkpoint

log = logging.getLogger(__name__)

Factory = Callable[[], Any]
TaskSource = str | Factory

# Workers are other processes, which can reach a function only through a module. The run keeps a copy of this one.
_MODULE = "learned_tasks"
_MODULE_TEXT = '''"""The functions that `mtsac.learn` was given. Those of a script are pickled."""

import pickle
import pkgutil

import mtsac

FACTORIES = {{{entries}}}


class Factories(mtsac.Suite):
    def make(self, name, **kwargs):
        return FACTORIES[name](**kwargs)
'''


def learn(
    tasks: TaskSource | Mapping[str, TaskSource],
    *,
    minutes: float | None = None,
    steps: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Policy:
    """Train one policy with the default recipe, and return its best version.

    `tasks` is a name as `mtsac train --task` takes it, a function that makes a Gymnasium environment, or a mapping from
    names of your choice to those. Training ends after `minutes` or `steps`, whichever comes first. `settings` maps
    dotted keys to values. The run goes to `run_dir`, or to a new folder under runs/.
    """
    entries, factories = _entries_for(tasks)
    budget = {"train.max_minutes": minutes, "train.total_steps": steps}
    budget = {key: value for key, value in budget.items() if value is not None}
    with _as_a_module(factories), _showing_progress():
        config = load_config({"tasks": entries} | dict(settings or {}), budget)
        result = start(config, None if run_dir is None else Path(run_dir), Setup(name="learn"))
        file = result.best_file or result.final_file
        log.info(f"the policy is in {file}\n{score_lines(read_checkpoint(file))}".rstrip())
    return load_policy(file, trust_imports=True)  # all that it may import was named by the caller


def _entries_for(tasks: Any) -> tuple[list[dict[str, Any]], dict[str, Factory]]:
    """Return the config's entries for the tasks, and the functions among them by name."""
    entries: list[dict[str, Any]] = []
    factories = {}
    for name, source in tasks.items() if isinstance(tasks, Mapping) else [(None, tasks)]:
        if isinstance(source, str):
            entry = entry_for(source)
            if name not in (None, entry.get("name", name)):
                raise InputError(f"'{source}' keeps its own name, so list it as {{'{source}': '{source}'}}.")
            entries.append(entry | {"name": name} if name else entry)
        elif callable(source):
            factories[name or "task"] = source
            entries.append({"name": name or "task", "suite": f"{_MODULE}:Factories"})
        else:
            raise InputError(
                f"`learn` takes a task's name, a function that makes the task, or a dict of those, and not a "
                f"{type(source).__name__}. Each worker makes environments of its own, as from `lambda: MyEnv()`."
            )
    return entries, factories


@contextmanager
def _as_a_module(factories: Mapping[str, Factory]) -> Iterator[None]:
    """Make the module of these functions importable inside the block."""
    entries = ", ".join(f"{name!r}: {_expression_for(name, factory)}" for name, factory in factories.items())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"{_MODULE}.py").write_text(_MODULE_TEXT.format(entries=entries), encoding="utf-8")
        sys.path.insert(0, folder)
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.path.remove(folder)
            sys.modules.pop(_MODULE, None)


def _expression_for(name: str, factory: Factory) -> str:
    """Return Python code that gives the function in another process."""
    module, attribute = getattr(factory, "__module__", SCRIPT), getattr(factory, "__qualname__", "")
    if module != SCRIPT and getattr(sys.modules.get(module), attribute, None) is factory:
        return f"pkgutil.resolve_name({f'{module}:{attribute}'!r})"  # the run then copies and hashes that module too
    pickled = io.BytesIO()
    try:
        _RepeatablePickler(pickled).dump(factory)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"the function of task '{name}' cannot be sent to the workers ({first_line(error)}). Let it make all that "
            "the environment needs, and use nothing that is already open."
        ) from None
    return f"pickle.loads({pickled.getvalue()!r})"


class _RepeatablePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a script's class without cloudpickle's random id, which a resume would take for a change of the task."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:  # a class with its code
            make, (*arguments, _random_id, extra), *state = reduced
            return make, (*arguments, None, extra), *state
        return reduced


@contextmanager
def _showing_progress() -> Iterator[None]:
    """Print the run's log as the command does, unless the program has set up logging itself."""
    logger = logging.getLogger("mtsac")
    with ExitStack() as stack:
        if not logger.hasHandlers():
            logger.addHandler(handler := LogLines())
            stack.callback(logger.removeHandler, handler)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.INFO)
        yield
