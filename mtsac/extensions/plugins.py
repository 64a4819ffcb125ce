"""Parts: a built-in name or `module:Class`. The one place that turns a name into code, and says what needs trust."""

import importlib
import pkgutil
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from mtsac.errors import NOT_FAULTS, InputError, MtsacError, is_out_of_memory, suggest
from mtsac.extensions.catalog import BUILT_IN, Kind
from mtsac.settings.schema import Config, Task

_ADVICE = "Its module must be in this folder or on PYTHONPATH."


def is_own(kind: Kind, name: str) -> bool:
    """Whatever is not built in, however it is spelled."""
    return name not in BUILT_IN[kind]


def modules_of(names: Iterable[tuple[Kind, str]]) -> list[str]:
    """The user's modules that resolving these would import."""
    return sorted({name.partition(":")[0] for kind, name in names if is_own(kind, name)})


def require_trust(source: object, needs: Iterable[str], trusted: bool) -> None:
    """Call before resolving any name that `source`, and not the user, has given."""
    if (named := sorted(set(needs))) and not trusted:
        raise InputError(
            f"{source} needs to import {', '.join(named)}, which runs that code. "
            "If you trust it, pass --trust-imports (in Python, trust_imports=True)."
        )


def misnaming(kind: Kind, name: str) -> str | None:
    """What is wrong with `name`, judged without importing it."""
    if not is_own(kind, name) or re.fullmatch(r"\w[\w.]*:\w[\w.]*", name):
        return None
    if kind == "wrapper":
        return "must be 'module:Class', as in 'gymnasium.wrappers:TimeLimit'."
    if kind == "simulator":
        return "must be 'module:callable', as in 'envpool:make_gymnasium'."
    return f"must be one of {', '.join(BUILT_IN[kind])}, or 'module:Class'.{suggest(name, BUILT_IN[kind])}"


def resolve(kind: Kind, name: str, base: type = object) -> Any:
    """Import a part's class, which has to derive from `base`."""
    if problem := misnaming(kind, name):
        raise InputError(f"the {kind} '{name}' {problem}")
    try:
        found = pkgutil.resolve_name(BUILT_IN[kind].get(name, name))
    except Exception as error:
        raise InputError(f"cannot use the {kind} '{name}': {type(error).__name__}: {error}. {_ADVICE}") from None
    if base is not object and not (isinstance(found, type) and issubclass(found, base)):
        home = base.__module__.partition(".")[0].replace("torch", "torch.nn")
        home += ".vector" * (".vector." in base.__module__)
        public = "TD3.losses" if base.__module__ == "mtsac.agents.td3" else base.__name__
        raise InputError(f"the {kind} '{name}' must be a subclass of {home}.{public}.")
    return found


def declared(algorithm: str, attribute: str, usual: Any) -> Any:
    """An attribute of an algorithm's class. The usual ones have it as `usual`, which saves loading torch to ask."""
    if algorithm in ("sac", "a3c", "imitation") or misnaming("algorithm", algorithm):
        return usual
    return getattr(resolve("algorithm", algorithm), attribute, usual)


def registered(gym: str) -> str:
    """A Gymnasium id without its module, which is imported here, so that Gymnasium imports none."""
    module, _, bare = gym.rpartition(":")
    if module:
        importlib.import_module(module)
    return bare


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
    if config.network.encoder:
        yield "network.encoder", "encoder", config.network.encoder
    yield "algorithm", "algorithm", config.algorithm
    yield "sac.optimizer", "optimizer", config.sac.optimizer
    yield "sac.sampler", "sampler", config.sac.sampler
    yield "sac.objective", "objective", config.sac.objective
    yield "sac.gradient_rule", "gradient rule", config.sac.gradient_rule


def acting_modules(config: Config) -> list[str]:
    """List the user's modules that the policy acts with."""
    acting = "network.family", "network.encoder"
    return modules_of((kind, name) for key, kind, name in named_parts(config) if key in acting)


def task_modules(config: Config) -> list[str]:
    """The user's modules that making the tasks imports."""
    return sorted({module for task in config.tasks for module in modules_of_task(task)})


def modules_of_task(task: Task) -> list[str]:
    wrappers: list[tuple[Kind, str]] = [("wrapper", one.kind) for one in task.wrappers]
    named = [task.id] * (task.suite == "gymnasium" or bool(task.vector))
    named += [str(task.kwargs.get("id"))] * bool(task.vector)  # which `gymnasium.make_vec` imports
    registering = (name.rpartition(":")[0] for name in named)
    return [*modules_of([("suite", task.suite), *wrappers]), *filter(None, registering)]


def own_modules(config: Config) -> list[str]:
    """Those of the tasks and of the learner."""
    return sorted({*task_modules(config), *modules_of((kind, name) for _, kind, name in named_parts(config))})
