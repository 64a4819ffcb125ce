"""Decides which settings two runs must share to count as repeats of one experiment."""

import json
import zlib
from typing import Any

from msgspec.structs import replace

from mtsac.settings import keys, privacy
from mtsac.settings.schema import Config, OwnRecipe

# Repeats may differ in these settings. A name that ends in "." stands for a whole section.
_INCIDENTAL = (
    "seed", "metaworld.goal_seed", "log.", "eval.keep_top", "eval.final_scores", "eval.score_all",
    "train.save_every_seconds", "workers.port", "workers.bind", "workers.advertise", "workers.ray_address",
    "workers.timeout_seconds",
)  # fmt: skip
BUDGET = "train.total_steps", "train.max_minutes", "train.stop_at"


def essentials(config: Config) -> dict[str, Any]:
    """Return the settings that repeats of an experiment share, by dotted key. Private values are withheld."""
    shared = privacy.shareable(config)
    flat = keys.flatten(replace(shared, network=shared.network.canonical))
    settings = {key: value for key, value in flat.items() if not key.startswith(_INCIDENTAL)}
    if isinstance(recipe := shared.recipe, OwnRecipe):  # the file's name and content count, but not its folder
        settings["recipe"] = f"{recipe.name} ({_checksum([recipe.base, recipe.settings])})"
    return settings


def fingerprint(config: Config) -> str:
    """Return a short checksum that is the same for all repeats of an experiment."""
    return _checksum(essentials(config))


def _checksum(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
