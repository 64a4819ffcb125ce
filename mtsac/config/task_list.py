"""Parses the two settings that are lists of entries: `tasks` and `demonstrations`."""

from collections.abc import Callable
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

import gymnasium
import msgspec

from mtsac.envs.metaworld.names import BENCHMARKS, MT50
from mtsac.envs.task_set import suite_class
from mtsac.errors import InputError, suggest
from mtsac.extensions import plugins
from mtsac.extensions.catalog import SUITE_BY_KEY, SUITE_BY_NAME, SUITE_OF_BARE_NAMES
from mtsac.settings.schema import Source, Task


def parse_tasks(value: Any, place: Callable[[str], str]) -> tuple[Task, ...]:
    """Parse the setting `tasks`: one entry or a list of entries. `place` says where a key was written."""
    entries = list(value) if isinstance(value, list | tuple) else [value]
    if not entries or value is None:
        raise InputError(f"{place('tasks')}: 'tasks' is empty. Name some, as in 'tasks: MT10'.")
    tasks: dict[str, Task] = {}
    for index, entry in enumerate(entries):
        where = f"{place(f'tasks[{index}]')}: tasks[{index}]"
        try:
            for task in _expand({"name": entry} if isinstance(entry, str) else entry):
                if task.name in tasks:
                    raise ValueError(f"'{task.name}' is listed twice. Each task needs a name of its own.")
                tasks[task.name] = task
        except (ValueError, InputError) as error:
            raise InputError(f"{where}: {error}") from None
    return tuple(tasks.values())


def entry_for(name: str) -> dict[str, str]:
    """Return the entry of a task that is given in one word: a Gymnasium id, a Meta-World name, or dmc:NAME."""
    if name.startswith("dmc:"):
        return {"dmc": name.removeprefix("dmc:")}
    is_benchmark = name.upper() in (*BENCHMARKS, *SUITE_BY_NAME)
    # A near miss of a Meta-World name goes to that suite too, which suggests the right one.
    is_metaworld = name not in gymnasium.registry and get_close_matches(name, MT50, cutoff=0.8)
    return {"name": name} if is_benchmark or is_metaworld else {"gym": name}


def _expand(entry: Any) -> list[Task]:
    """Return the tasks of one entry. The name of a benchmark, such as MT10, gives several."""
    fields = Task.__struct_encode_fields__
    if not isinstance(entry, dict):
        raise ValueError(f"expected a name, or a mapping such as {{name, gym, kwargs}}, not {entry!r}.")
    if unknown := [key for key in entry if key not in fields]:
        raise ValueError(f"unknown key '{unknown[0]}'.{suggest(unknown[0], fields)} An entry has {', '.join(fields)}.")
    entry = {key: value for key, value in entry.items() if value is not None}
    if isinstance(phase := entry.get("collect"), list | tuple):
        with suppress(msgspec.ValidationError):  # accept a step that is written as 2e5
            entry["collect"] = msgspec.convert(phase, list[int | None], strict=False)
    try:
        task = msgspec.convert({"name": "", "suite": _implied_suite(entry)} | entry, Task)
        _check_entry(task)
        # A user's suite may return anything, so its tasks are validated too.
        return msgspec.convert(msgspec.to_builtins(suite_class(task.suite).expand(task)), list[Task])
    except msgspec.ValidationError as error:
        raise ValueError(f"{error}. An entry looks like {{name: swing, gym: Pendulum-v1}}.") from None


def _implied_suite(entry: dict[str, Any]) -> str:
    """Name the suite of an entry that has no `suite` key."""
    for key, suite in SUITE_BY_KEY.items():
        if key in entry:
            return suite
    return SUITE_BY_NAME.get(str(entry.get("name")).upper(), SUITE_OF_BARE_NAMES)


def _check_entry(task: Task) -> None:
    """Raise a ValueError if the fields of a task's entry do not go together."""
    if problem := plugins.problem_with_name("suite", task.suite):
        raise ValueError(f"'suite' {problem}")
    if task.return_range and not task.return_range[0] < task.return_range[1]:
        raise ValueError("'return_range' must be a lower and then a higher return, as in [0, 4000].")
    if task.dmc and task.suite != "dmc":
        raise ValueError("an entry with 'dmc' has no 'gym' and no other 'suite'.")
    if task.collect and not task.phase:
        raise ValueError("'collect' must be false, or a first and then a later step, as in [0, 200_000].")
    if task.acts_as and task.collect:
        raise ValueError("'as' is for a task with 'collect: false'. A task that is trained has its own head.")
    if task.collect is not True and task.is_external:
        raise ValueError("'collect' is not for a task in your own loop, which decides when it runs.")
    if task.vector and task.suite != "vector":
        raise ValueError("an entry with 'vector' has no 'gym', 'dmc', 'external' or other 'suite'.")
    if task.time_limit and (task.vector or task.external or task.suite == "metaworld"):
        raise ValueError("'time_limit' is not for a batched simulator, a Meta-World task, or a task in your own loop.")
    for wrapper in task.wrappers:
        if problem := plugins.problem_with_name("wrapper", wrapper.kind):
            raise ValueError(f"the wrapper '{wrapper.kind}' {problem}")


def parse_sources(value: Any, place: Callable[[str], str]) -> tuple[Source, ...]:
    """Parse the setting `demonstrations`: one entry or a list of entries. An entry is a path or a mapping."""
    if value is None:
        return ()
    sources = []
    for index, entry in enumerate(value if isinstance(value, list | tuple) else [value]):
        try:
            source = msgspec.convert(entry if isinstance(entry, dict) else {"path": str(entry)}, Source, strict=False)
            is_only_scripted = source == Source(task=source.task, scripted=source.scripted)
            if not (is_only_scripted if source.scripted else source.path):
                raise ValueError("An entry has either `path`, with any settings for reading it, or `scripted`")
            if source.map and (problem := plugins.problem_with_name("map", source.map)):
                raise ValueError(f"'map' {problem.removesuffix('.')}")
        except ValueError as error:
            where = f"{place(f'demonstrations[{index}]')}: demonstrations[{index}]"
            raise InputError(
                f"{where}: {error}. It looks like {{path: lift.hdf5, task: lift}} or {{scripted: 5}}."
            ) from None
        sources.append(source)
    return tuple(sources)
