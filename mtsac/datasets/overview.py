"""What `mtsac inspect` shows of a dataset."""

from typing import Any

from mtsac.datasets.columns import USUAL_KEYS, find_role, name_observations
from mtsac.datasets.readers import Dataset, warn_of_damage
from mtsac.datasets.stored import DamagedEpisode, StoredEpisode, reading
from mtsac.score_text import counted
from mtsac.spaces.action_tree import join_parts


def overview(dataset: Dataset) -> dict[str, Any]:
    """Gather a dataset's facts as plain values. This reads no observations."""
    listing = dataset.list_episodes()
    readable, lengths, extremes, successes = [], [], [], []
    for stored in listing.episodes:
        if stored.dropped:
            continue
        try:
            episode = stored.read(lambda columns: {}).episode
        except DamagedEpisode as error:
            warn_of_damage(error)
            continue
        readable.append(stored)
        lengths.append(len(episode))
        extremes += [join_parts(episode.actions).min(), join_parts(episode.actions).max()]
        if episode.success is not None:
            successes.append(episode.success)
    return {
        "path": str(dataset.path),
        "format": listing.format,
        "task": dataset.name,
        "own_tasks": sorted({stored.task for stored in readable if stored.states_task}),
        "subsets": sorted({name for stored in readable for name in stored.subsets}),
        "fps": readable[0].fps if readable else None,
        "episodes": len(lengths),
        "steps": sum(lengths),
        "missing": listing.missing,
        "successes": sum(successes) if successes else None,
        "action_range": [float(min(extremes, default=0)), float(max(extremes, default=0))],
        "keys": _describe_keys(readable[0]) if readable else {},
    }


def describe(facts: dict[str, Any]) -> str:
    """Put the facts of `overview` into words."""
    flags = "no success flags" if facts["successes"] is None else f"{facts['successes']:,} with a success flag"
    rate = f", {facts['fps']:g} steps a second" if facts["fps"] else ""
    lines = [f"{facts['path']}: {facts['format']}, for a task named '{facts['task']}' or the one that you name"]
    lines.append(f"  {counted(facts['episodes'], 'episode')}, {counted(facts['steps'], 'step')}, {flags}{rate}")
    if facts["missing"]:
        lines.append(f"  incomplete: {facts['missing']}")
    for label, names in (("its own tasks", facts["own_tasks"]), ("subsets", facts["subsets"])):
        if names:
            lines.append(f"  {label}: {', '.join(map(repr, names))}")
    lines.append("  actions from {:.3g} to {:.3g}".format(*facts["action_range"]))
    lines += [f"  {name} {list(key['shape'])}: {key['read_as'] or 'not read'}" for name, key in facts["keys"].items()]
    return "\n".join(lines)


def _describe_keys(stored: StoredEpisode) -> dict[str, Any]:
    with reading(stored.where), stored.open() as contents:
        columns = contents.columns
    read_as = {key: role for role in USUAL_KEYS for key in find_role(columns, role)}
    read_as |= {key: "observation" for (key,) in name_observations(columns).values()}
    return {key: {"shape": column.shape[1:], "read_as": read_as.get(key)} for key, column in columns.items()}
