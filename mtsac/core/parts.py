"""Parts: a built-in name or `module:Class`. The one place that turns a name into code."""

import pkgutil
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mtsac.catalog import BUILT_IN, Kind
from mtsac.core.settings import Config
from mtsac.errors import NOT_FAULTS, InputError, MtsacError, is_out_of_memory, suggest


def is_own(name: str) -> bool:
    return ":" in name


def module_of(name: str) -> str:
    return name.partition(":")[0]


def misnaming(kind: Kind, name: str) -> str | None:
    """What is wrong with `name`, judged without importing it."""
    if name in BUILT_IN[kind] or re.fullmatch(r"\w[\w.]*:\w[\w.]*", name):
        return None
    return f"must be one of {', '.join(BUILT_IN[kind])}, or 'module:Class'.{suggest(name, BUILT_IN[kind])}"


def resolve(kind: Kind, name: str, base: type = object) -> Any:
    """Import a part's class, which has to derive from `base`."""
    try:
        found = pkgutil.resolve_name(BUILT_IN[kind].get(name, name))
    except Exception as error:
        raise InputError(
            f"cannot use the {kind} '{name}': {type(error).__name__}: {error}. "
            "Its module must be in this folder or on PYTHONPATH."
        ) from None
    if base is not object and not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"the {kind} '{name}' must be a subclass of mtsac.{base.__name__}.")
    return found


@contextmanager
def blamed(what: str, advice: str = "", kind: type[MtsacError] = InputError) -> Iterator[None]:
    """Turn an exception in a user's code into an error that shows their lines."""
    try:
        yield
    except (MtsacError, MemoryError, *NOT_FAULTS):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError(str(error)) from None
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not re.search(r"/(mtsac|torch)/|contextlib", frame.filename)]
        where = "".join(traceback.format_list(theirs[-3:])).rstrip()
        raise kind(f"{what}: {type(error).__name__}: {error}\n{where}\n{advice}".strip()) from None


def named_parts(config: Config) -> Iterator[tuple[str, Kind, str]]:
    """The key, kind and name of each part of the learner."""
    yield "network.family", "network", config.network.family
    if config.network.critic_family:
        yield "network.critic_family", "network", config.network.critic_family
    yield "sac.objective", "objective", config.sac.objective
    yield "sac.gradient_rule", "gradient rule", config.sac.gradient_rule


def task_modules(config: Config) -> list[str]:
    """The user's modules that making the tasks imports."""
    names = (
        name for task in config.tasks for name in (task.suite, task.gym or "", *(one.kind for one in task.wrappers))
    )
    return sorted({module_of(name) for name in names if is_own(name)} - {"gymnasium.wrappers"})


def own_modules(config: Config) -> list[str]:
    return sorted({*task_modules(config), *(module_of(name) for *_, name in named_parts(config) if is_own(name))})
