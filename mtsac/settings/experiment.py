"""What makes two runs repeats of one experiment."""

import json
import zlib
from typing import Any

from mtsac.settings import keys, privacy
from mtsac.settings.schema import Config, OwnRecipe

# Repeats may differ in these. A name ending in "." stands for its section.
_INCIDENTAL = (
    "seed", "metaworld.goal_seed", "log.", "eval.keep_top", "eval.final_scores", "eval.score_all",
    "train.save_every_seconds", "workers.port", "workers.bind", "workers.advertise", "workers.ray_address",
    "workers.timeout_seconds",
)  # fmt: skip
BUDGET = "train.total_steps", "train.max_minutes", "train.stop_at"


def essentials(config: Config) -> dict[str, Any]:
    """Return the settings that repeats share, by dotted key and fit to be shared."""
    shared = privacy.shareable(config)
    settings = {key: value for key, value in keys.flatten(shared).items() if not key.startswith(_INCIDENTAL)}
    if isinstance(recipe := shared.recipe, OwnRecipe):  # its content counts, and the folder that it was in does not
        settings["recipe"] = f"{recipe.name} ({_checksum([recipe.base, recipe.settings])})"
    return settings


def fingerprint(config: Config) -> str:
    return _checksum(essentials(config))


def _checksum(value: Any) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
