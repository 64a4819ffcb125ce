"""Refuses a user's plug-in that overrides nothing, or whose method is never called because its name is misspelt."""

import difflib
import inspect
from collections.abc import Collection, Iterator
from types import CodeType

from mtsac.errors import InputError

# The words that other libraries use in method names, and mtsac's word for each.
_SYNONYMS = {"policy": "actor", "pi": "actor", "q": "critic", "qf": "critic", "value": "critic", "log": "write"}
# How similar a method's name must be to a hook's name to count as a misspelling, from 0 to 1.
_CLOSE_SIMILARITY = 0.85
_LOOSE_SIMILARITY = 0.4  # for a plug-in that overrides nothing, and so is surely wrong


def check_hooks(plugin: object, base: type, hooks: Collection[str], name: str, needs_one: bool = True) -> None:
    """Check that a plug-in's methods will be used.

    `hooks` names the methods and attributes of `base` that a plug-in may override. With `needs_one`, a subclass must
    override at least one hook. `name` stands for the plug-in in error messages.
    """
    subclasses = [cls for cls in type(plugin).__mro__ if cls not in base.__mro__]
    defined = {key: value for cls in reversed(subclasses) for key, value in vars(cls).items()}
    used_by_itself = {word for value in defined.values() for word in _names_in(getattr(value, "__code__", None))}
    never_called = [
        key
        for key, value in defined.items()
        if inspect.isroutine(value)
        and not (key.startswith("_") or key in used_by_itself or key in hooks or hasattr(base, key))
    ]
    overridden = set(hooks) & (defined.keys() | vars(plugin).keys())
    does_nothing = bool(subclasses and needs_one and not overridden)
    similarity = _LOOSE_SIMILARITY if does_nothing else _CLOSE_SIMILARITY
    for key in never_called:
        in_our_words = "_".join(_SYNONYMS.get(word, word) for word in key.split("_"))
        if meant := difflib.get_close_matches(in_our_words, sorted(set(hooks) - overridden), 1, similarity):
            raise InputError(f"{name} defines `{key}`, which nothing calls. Did you mean `{meant[0]}`?")
    if does_nothing:
        raise InputError(f"{name} overrides nothing, and so would change nothing. It may define {', '.join(hooks)}.")


def _names_in(code: CodeType | None) -> Iterator[str]:
    """Yield the attribute and global names that a function uses, also inside its nested functions."""
    if code:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _names_in(constant)
