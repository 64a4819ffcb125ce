"""What `mtsac inspect` shows of a dataset."""

from typing import Any

import numpy as np

from mtsac.datasets.columns import USUAL_KEYS, Reading
from mtsac.datasets.readers import Dataset
from mtsac.errors import InputError


def overview(dataset: Dataset) -> dict[str, Any]:
    facts: dict[str, Any] = {"path": str(dataset.path), "format": dataset.format, "task": dataset.name}
    lengths, lows, highs, successes = [], [], [], []
    for where, columns in dataset.episodes():
        reading = Reading(columns)
        read_as = {key: role for role in USUAL_KEYS for key in reading.key_of(role)}
        read_as |= dict.fromkeys(reading.observed_keys(), "observation")
        facts["keys"] = {
            key: {"shape": np.shape(column)[1:], "read_as": read_as.get(key)} for key, column in columns.items()
        }
        try:
            actions = reading.actions(width=None)
            flags = reading.by_step("success", len(actions))
        except ValueError as error:
            raise InputError(f"{where}: {error}.") from None
        lengths.append(len(actions))
        lows.append(actions.min())
        highs.append(actions.max())
        successes += [] if flags is None else [bool(flags.any())]
    facts |= {"episodes": len(lengths), "steps": sum(lengths), "successes": sum(successes) if successes else None}
    return {"keys": {}} | facts | {"action_range": [float(min(lows, default=0)), float(max(highs, default=0))]}


def describe(facts: dict[str, Any]) -> str:
    flags = "no success flags" if facts["successes"] is None else f"{facts['successes']:,} with a success flag"
    lines = [f"{facts['path']}: {facts['format']}, for a task named '{facts['task']}' or the one that you name"]
    lines.append(f"  {facts['episodes']:,} episodes, {facts['steps']:,} steps, {flags}")
    lines.append("  actions from {:.3g} to {:.3g}".format(*facts["action_range"]))
    lines += [f"  {key} {list(one['shape'])}: {one['read_as'] or 'not read'}" for key, one in facts["keys"].items()]
    return "\n".join(lines)
