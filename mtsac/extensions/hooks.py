"""Refuses a part that would do nothing, or whose method is never called for a slip in its name."""

import difflib
import inspect
from collections.abc import Collection, Iterator
from types import CodeType

from mtsac.errors import InputError

_SYNONYMS = {"policy": "actor", "pi": "actor", "q": "critic", "qf": "critic", "value": "critic", "log": "write"}


def check_hooks(part: object, base: type, hooks: Collection[str], name: str, needs_one: bool = True) -> None:
    """`hooks` are the names by which `base` calls, or reads, what a part brings."""
    own = [kind for kind in type(part).__mro__ if kind not in base.__mro__]
    defined = {key: value for kind in reversed(own) for key, value in vars(kind).items()}
    mentioned = {word for value in defined.values() for word in _names_in(getattr(value, "__code__", None))}
    unused = [
        key
        for key, value in defined.items()
        if inspect.isroutine(value)
        and not (key.startswith("_") or key in mentioned or key in hooks or hasattr(base, key))
    ]
    overridden = set(hooks) & (defined.keys() | vars(part).keys())
    idle = bool(own and needs_one and not overridden)
    for key in unused:
        usual = "_".join(_SYNONYMS.get(word, word) for word in key.split("_"))
        if meant := difflib.get_close_matches(usual, sorted(set(hooks) - overridden), 1, 0.4 if idle else 0.85):
            raise InputError(f"{name} defines `{key}`, which nothing calls. Did you mean `{meant[0]}`?")
    if idle:
        raise InputError(f"{name} overrides nothing, and so would change nothing. It may define {', '.join(hooks)}.")


def _names_in(code: CodeType | None) -> Iterator[str]:
    if code:
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant) if isinstance(constant, CodeType) else ()
