"""The one file of a run that holds its whole config, with what its other files withhold."""

from pathlib import Path
from typing import Any

import msgspec

from mtsac.errors import InputError
from mtsac.settings import keys, privacy
from mtsac.settings.schema import Config

FILE = Path("resume", "private.json")


def encode(config: Config) -> bytes | None:
    """None if nothing is withheld."""
    whole = keys.build(keys.flatten(config))
    return None if privacy.shareable(config) == whole else msgspec.json.encode(whole)


def restore_config(shared: Config, folder: Path) -> Config:
    """As far as the run's `folder` can."""
    if (private := _read(folder)) is None:
        return shared
    return keys.amended(privacy.restore(shared, private), {"log.sinks": private.log.sinks})


def restore_settings(written: Any, folder: Path) -> Any:
    """Of a config.yaml, as it was read."""
    private = _read(folder) if any(privacy.marked(written)) else None
    return privacy.restore_plain(written, msgspec.to_builtins(private)) if private else written


def _read(folder: Path) -> Config | None:
    try:
        return msgspec.json.decode((folder / FILE).read_bytes(), type=Config)
    except OSError:  # there is none, or it is another user's
        return None
    except ValueError as error:
        raise InputError(
            f"{folder / FILE}: cannot read it ({error}). Remove it, and give its settings again."
        ) from None
