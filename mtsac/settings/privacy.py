"""Keeps sink settings, credentials and absolute paths out of what people share. A mark stands in their place."""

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
_FREE_FORM = "kwargs", "path", "init_from", "teacher", "ray_address"  # the ends of such keys


def shareable(config: Config) -> Config:
    return withhold(keys.build(keys.flatten(config) | {"log.sinks": {}}))


def withhold(settings: T) -> T:
    """Of a config, or of a part of one."""
    return msgspec.convert(_scrub_settings(msgspec.to_builtins(settings)), type(settings))


def restore(shared: T, private: T) -> T:
    """With each mark replaced by what `private` has in its place, if it has that."""
    return msgspec.convert(restore_plain(msgspec.to_builtins(shared), msgspec.to_builtins(private)), type(shared))


def marked(value: Any, path: str = "") -> Iterator[str]:
    """The places of the marks in plain values."""
    return (place for place, leaf in _leaves(value, path) if _is_mark(leaf))


def scrub(value: Any, key: str = "") -> Any:
    """Plain values of any shape, which stand under `key`."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", key).lower()
    # A number or a switch is no credential, as in `pad_token: 0`, unless it is a password.
    could_be_secret = isinstance(value, str | dict) or (type(value) is int and "passw" in words)
    if (could_be_secret and value and _SECRET_KEY.search(words)) or _looks_secret(value, words):
        return f"{MARK}>"
    if isinstance(value, dict):
        return {name: scrub(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub(item, key) for item in value]
    if isinstance(value, str) and any(_paths_in(value)):  # the checksum keeps unlike paths apart in a report
        return f"{MARK} {zlib.crc32(value.encode(errors='replace')):08x}>/{os.path.basename(value.rstrip('/'))}"
    return value


def scrub_message(text: str, config: Config) -> str:
    """An error's text, which may quote a task's settings."""
    private = dict(_leaves(keys.flatten(config), ""))
    for place in marked(keys.flatten(withhold(config))):
        for inner, value in private.items():
            if inner.startswith(place) and isinstance(value, str) and value:
                text = text.replace(value, f"{MARK}>")
    for path in sorted(_paths_in(text), key=len, reverse=True):
        text = text.replace(path, os.path.basename(path))
    return text


def _scrub_settings(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: scrub(item) if key.endswith(_FREE_FORM) else _scrub_settings(item) for key, item in value.items()}
    return [_scrub_settings(item) for item in value] if isinstance(value, list | tuple) else value


def _looks_secret(value: Any, key: str) -> bool:
    if not isinstance(value, str):
        return False
    random_key = key.endswith("key") and re.fullmatch(r"(?=.*\d.*\d.*\d)[\w+/=-]{16,}", value)
    return bool(random_key or _SECRET_TEXT.search(value))


def _paths_in(text: str) -> Iterator[str]:
    """A name such as /camera/image is none, since no such folder is there."""
    return (match[0] for match in _PATH.finditer(text) if os.path.exists(match[1]))


def _is_mark(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(MARK)


def restore_plain(shared: Any, private: Any) -> Any:
    if isinstance(shared, dict) and isinstance(private, dict):
        return {key: restore_plain(item, private.get(key, item)) for key, item in shared.items()}
    if isinstance(shared, list | tuple) and isinstance(private, list | tuple):
        return [*map(restore_plain, shared, private), *shared[len(private) :]]
    return private if _is_mark(shared) else shared


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}.{key}".lstrip("."))
    else:
        yield path, value
