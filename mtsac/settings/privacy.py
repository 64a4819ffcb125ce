"""Keeps credentials, absolute paths and the settings of log sinks out of the files that people share.

A private value is replaced by a placeholder that starts with "<withheld". `private_config.py` stores the real values.
"""

import os
import re
import zlib
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from mtsac.settings import keys
from mtsac.settings.schema import Config

T = TypeVar("T", bound=msgspec.Struct)

MARK = "<withheld"
_SECRET_KEY = re.compile(
    r"(^|_)(token|secret|pass(word|wd|phrase)?|pwd|credentials?|auth|authorization|bearer|cookies?|dsn|webhook)(_|$)"
    r"|(api|access|private|secret|auth|licen[cs]e|account|wandb)_?(key|token)"
)
_SECRET_TEXT = re.compile(
    r"://[^/\s]*@|[?&\s;-](\w*token|\w*key|secret|password|sig\w*)=|^Bearer |^(hf_|ghp_|sk-|AKIA)[\w-]{16}", re.I
)
_PATH = re.compile(r"""(?:^|(?<=[\s=:,'"(])|(?<=file://))(/[^/\s'",)]+)[^\s'",)]*""")
_FREE_FORM = "kwargs", "path", "init_from", "teacher", "base", "ray_address"  # how the keys of free text end


def shareable(config: Config) -> Config:
    """Return a copy of a config that has no log sinks and no private values."""
    return withhold(keys.build(keys.flatten(config) | {"log.sinks": {}}))


def withhold(settings: T) -> T:
    """Replace the private values of a config, or of one of its sections, with placeholders."""
    return msgspec.convert(_scrub_settings(msgspec.to_builtins(settings)), type(settings))


def restore(shared: T, private: T) -> T:
    """Replace each placeholder in `shared` with the value that `private` has at the same place, if it has one."""
    return msgspec.convert(restore_plain(msgspec.to_builtins(shared), msgspec.to_builtins(private)), type(shared))


def marked(value: Any, path: str = "") -> Iterator[str]:
    """Yield the dotted path of each placeholder in nested plain values."""
    return (place for place, leaf in _leaves(value, path) if _is_placeholder(leaf))


def scrub(value: Any, key: str = "") -> Any:
    """Replace the credentials and absolute paths in nested plain values. `key` is the name that `value` has."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", key).lower()  # apiKey and api-key become api_key
    # A number or a boolean, as in `pad_token: 0`, is not a credential. A number that is a password is the exception.
    could_be_secret = isinstance(value, str | dict) or (type(value) is int and "passw" in words)
    if (could_be_secret and value and _SECRET_KEY.search(words)) or _looks_secret(value, words):
        return f"{MARK}>"
    if isinstance(value, dict):
        return {name: scrub(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub(item, key) for item in value]
    if isinstance(value, str) and any(_paths_in(value)):
        checksum = zlib.crc32(value.encode(errors="replace"))  # lets a report tell different paths apart
        return f"{MARK} {checksum:08x}>/{os.path.basename(value.rstrip('/'))}"
    return value


def scrub_message(text: str, config: Config) -> str:
    """Remove a config's private values, and the folders of any paths, from the text of an error."""
    private = dict(_leaves(keys.flatten(config), ""))
    for place in marked(keys.flatten(withhold(config))):
        for inner, value in private.items():
            if inner.startswith(place) and isinstance(value, str) and value:
                text = text.replace(value, f"{MARK}>")
    for path in sorted(_paths_in(text), key=len, reverse=True):
        text = text.replace(path, os.path.basename(path))
    return text


def _scrub_settings(value: Any) -> Any:
    """Scrub only the settings that take free text. No other setting can hold a secret."""
    if isinstance(value, dict):
        return {key: scrub(item) if key.endswith(_FREE_FORM) else _scrub_settings(item) for key, item in value.items()}
    return [_scrub_settings(item) for item in value] if isinstance(value, list | tuple) else value


def _looks_secret(value: Any, key: str) -> bool:
    """Return whether a text looks like a credential, such as a URL with a password or a long random key."""
    if not isinstance(value, str):
        return False
    random_key = key.endswith("key") and re.fullmatch(r"(?=.*\d.*\d.*\d)[\w+/=-]{16,}", value)
    return bool(random_key or _SECRET_TEXT.search(value))


def _paths_in(text: str) -> Iterator[str]:
    """Yield the absolute paths in a text. A name such as /camera/image is no path, since /camera does not exist."""
    return (match[0] for match in _PATH.finditer(text) if os.path.exists(match[1]))


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(MARK)


def restore_plain(shared: Any, private: Any) -> Any:
    """Do what `restore` does, for nested plain values."""
    if isinstance(shared, dict) and isinstance(private, dict):
        return {key: restore_plain(item, private.get(key, item)) for key, item in shared.items()}
    if isinstance(shared, list | tuple) and isinstance(private, list | tuple):
        return [*map(restore_plain, shared, private), *shared[len(private) :]]
    return private if _is_placeholder(shared) else shared


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each value inside nested mappings and lists, with its dotted path."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}.{key}".lstrip("."))
    else:
        yield path, value
