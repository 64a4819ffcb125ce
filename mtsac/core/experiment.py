"""What makes two runs repeats of one experiment."""

import json
import zlib
from typing import Any

from mtsac.core import keys, privacy
from mtsac.core.settings import Config

# Repeats may differ in these. A name ending in "." stands for its section.
_INCIDENTAL = (
    "seed", "metaworld.goal_seed", "log.", "eval.keep_top", "eval.final_scores", "eval.score_all",
    "train.save_every_seconds", "workers.port", "workers.bind", "workers.advertise", "workers.ray_address",
    "workers.timeout_seconds",
)  # fmt: skip
BUDGET = "train.total_steps", "train.max_minutes", "train.stop_at"


def essentials(config: Config) -> dict[str, Any]:
    """By dotted key, and fit to be shared."""
    return {
        key: value for key, value in keys.flatten(privacy.shareable(config)).items() if not key.startswith(_INCIDENTAL)
    }


def fingerprint(config: Config) -> str:
    return f"{zlib.crc32(json.dumps(essentials(config), sort_keys=True).encode()):08x}"
