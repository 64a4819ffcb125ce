"""Reads and writes the one file of a run that holds its whole config, including the private values.

The run's other files have placeholders in place of those values. See `privacy.py`.
"""

from pathlib import Path
from typing import Any

import msgspec

from mtsac.errors import InputError
from mtsac.settings import keys, privacy, removed
from mtsac.settings.schema import Config

FILE = Path("resume", "private.json")


def encode(config: Config) -> bytes | None:
    """Return the content of the private file, or None if the config has no private value."""
    whole = keys.build(keys.flatten(config))
    return None if privacy.shareable(config) == whole else msgspec.json.encode(whole)


def restore_config(shared: Config, folder: Path) -> Config:
    """Put the private values back into a config, as far as the run `folder` still has them."""
    if (private := _read(folder)) is None:
        return shared
    return keys.amended(privacy.restore(shared, private), {"log.sinks": private.log.sinks})


def restore_settings(written: Any, folder: Path) -> Any:
    """Put the private values back into the plain values that were read from a run's config.yaml."""
    private = _read(folder) if any(privacy.marked(written)) else None
    return privacy.restore_plain(written, msgspec.to_builtins(private)) if private else written


def _read(folder: Path) -> Config | None:
    try:
        sections = msgspec.json.decode((folder / FILE).read_bytes(), type=dict[str, Any])
        removed.upgrade_sections(sections)  # the file has no format number, and may be of an earlier release
        return msgspec.convert(sections, Config)
    except OSError:  # the file is missing, or it belongs to another user
        return None
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{folder / FILE}: cannot read it ({error}). Remove it, and give its settings again."
        ) from None
