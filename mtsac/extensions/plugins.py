"""Turns the name of a plug-in into its class, and says which names need the user's trust.

A plug-in is a replaceable class, such as a network, an algorithm or a suite. Its name is either built in (see
`catalog.py`) or `module:Class`. Importing a module runs its code, so a name from someone else's file needs trust.
"""

import importlib
import pkgutil
import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from mtsac.errors import NOT_FAULTS, InputError, MtsacError, is_out_of_memory, suggest
from mtsac.extensions.catalog import BUILT_IN, Kind
from mtsac.settings.schema import Config, Task, is_callable_name

_ADVICE = "Its module must be in this folder or on PYTHONPATH. A run that has used it has a copy in `code/`."


def is_own(kind: Kind, name: str) -> bool:
    """Return whether a name is not built in, and so stands for the user's own code."""
    return name not in BUILT_IN[kind]


def modules_of(names: Iterable[tuple[Kind, str]]) -> list[str]:
    """List the user's modules that resolving these plug-ins would import."""
    return sorted({name.partition(":")[0] for kind, name in names if is_own(kind, name)})


def require_trust(source: object, needs: Iterable[str], trusted: bool) -> None:
    """Refuse to import the modules `needs` unless the user trusts `source`, the file that names them.

    Call this before resolving any name that comes from a file and not from the user.
    """
    if (named := sorted(set(needs))) and not trusted:
        raise InputError(
            f"{source} needs to import {', '.join(named)}, which runs that code. "
            "If you trust it, pass --trust-imports (in Python, trust_imports=True)."
        )


def problem_with_name(kind: Kind, name: str) -> str | None:
    """Say what is wrong with the form of a plug-in's name, or return None. This imports nothing."""
    if not is_own(kind, name) or re.fullmatch(r"\w[\w.]*:\w[\w.]*", name):
        return None
    if kind == "wrapper":
        return "must be 'module:Class', as in 'gymnasium.wrappers:TimeLimit'."
    if kind == "simulator":
        return "must be 'module:callable', as in 'envpool:make_gymnasium'."
    if kind == "map":
        return "must be 'module:function', as in 'mine:to_radians'."
    return f"must be one of {', '.join(BUILT_IN[kind])}, or 'module:Class'.{suggest(name, BUILT_IN[kind])}"


def resolve(kind: Kind, name: str, base: type = object) -> Any:
    """Import a plug-in's class, and check that it is a subclass of `base`."""
    if problem := problem_with_name(kind, name):
        raise InputError(f"the {kind} '{name}' {problem}")
    try:
        found = pkgutil.resolve_name(BUILT_IN[kind].get(name, name))
    except Exception as error:
        advice = f" {_ADVICE}" if isinstance(error, ImportError) else ""
        raise InputError(f"cannot use the {kind} '{name}': {type(error).__name__}: {error}.{advice}") from None
    if base is not object and not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"the {kind} '{name}' must be a subclass of {_public_name(base)}.")
    return found


def _public_name(base: type) -> str:
    """Return the name under which users know a base class, such as torch.nn.Module."""
    if base.__module__ == "mtsac.agents.td3":
        return "mtsac.TD3.losses"
    package = base.__module__.partition(".")[0]
    if package == "torch":
        package = "torch.nn"
    elif ".vector." in base.__module__:
        package += ".vector"
    return f"{package}.{base.__name__}"


def declared(algorithm: str, attribute: str, default: Any) -> Any:
    """Return an attribute of an algorithm's class, or `default` if the class has no such attribute.

    SAC, A3C and imitation are known to have the default, so they are not imported. That avoids loading torch.
    """
    if algorithm in ("sac", "a3c", "imitation") or problem_with_name("algorithm", algorithm):
        return default
    return getattr(resolve("algorithm", algorithm), attribute, default)


def registered(gym: str) -> str:
    """Import the module of a Gymnasium id such as "module:Task-v0", and return the id without the module."""
    module, _, bare = gym.rpartition(":")
    if module:
        importlib.import_module(module)
    return bare


@contextmanager
def blamed(what: str, advice: str = "", kind: type[MtsacError] = InputError) -> Iterator[None]:
    """Turn an exception in a user's code into an error of the class `kind`, which shows the user's own lines."""
    try:
        yield
    except (MtsacError, MemoryError, *NOT_FAULTS):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError(str(error)) from None
        frames = traceback.extract_tb(error.__traceback__)
        own_frames = [frame for frame in frames if not re.search(r"/(mtsac|torch)/|contextlib", frame.filename)]
        where = "".join(traceback.format_list(own_frames[-3:])).rstrip()
        raise kind(f"{what}: {type(error).__name__}: {error}\n{where}\n{advice}".strip()) from None


def named_plugins(config: Config) -> Iterator[tuple[str, Kind, str]]:
    """Yield the key, kind and name of each plug-in that the learner uses."""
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
    """List the user's modules that the policy needs in order to act."""
    acting = "network.family", "network.encoder"
    networks = modules_of((kind, name) for key, kind, name in named_plugins(config) if key in acting)
    return sorted({*networks, *controller_modules(config.policy.base)})


def controller_modules(name: str | None) -> list[str]:
    """List the module of a base or a teacher, if it is named as "module:callable"."""
    return modules_of([("controller", str(name))]) if is_callable_name(name) else []


def task_modules(config: Config) -> list[str]:
    """List the user's modules that making the tasks imports."""
    return sorted({module for task in config.tasks for module in modules_of_task(task)})


def modules_of_task(task: Task) -> list[str]:
    """List the user's modules that making one task imports: those of its suite, its wrappers and its id."""
    wrappers: list[tuple[Kind, str]] = [("wrapper", wrapper.kind) for wrapper in task.wrappers]
    ids = []
    if task.suite == "gymnasium" or task.vector:
        ids.append(task.id)
    if task.vector:
        ids.append(str(task.kwargs.get("id")))  # `gymnasium.make_vec` imports the module of this id
    id_modules = (name.rpartition(":")[0] for name in ids)
    return [*modules_of([("suite", task.suite), *wrappers]), *filter(None, id_modules)]


def own_modules(config: Config) -> list[str]:
    """List the user's modules that the tasks, the learner, the controllers and the demonstrations need."""
    learner_modules = modules_of((kind, name) for _, kind, name in named_plugins(config))
    map_modules = modules_of(("map", source.map) for source in config.demonstrations if source.map)
    controllers = *controller_modules(config.policy.base), *controller_modules(config.train.teacher)
    return sorted({*task_modules(config), *learner_modules, *map_modules, *controllers})
