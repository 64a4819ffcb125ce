"""Chooses the episodes that an entry of `demonstrations` asks for, and matches each to one of the run's tasks."""

import logging
from collections import defaultdict
from pathlib import Path

from mtsac.datasets.flat_files import aliases_from
from mtsac.datasets.readers import Dataset, number_episodes, require_datasets
from mtsac.datasets.stored import StoredEpisode
from mtsac.errors import InputError, suggest
from mtsac.settings.schema import Config, Source
from mtsac.store.files import file_name

log = logging.getLogger(__name__)

Found = list[tuple[Dataset, StoredEpisode]]
_MOST_LISTED = 8


def tasks_for(source: Source, config: Config) -> list[str]:
    """List the names of the tasks that this entry may give episodes to."""
    return [task.name for task in config.tasks if task.collect and source.task in (None, task.name)]


def select_episodes(source: Source, config: Config) -> list[tuple[str, list[StoredEpisode]]]:
    """Return the entry's episodes in groups. A group is checked as a whole, and comes with the name of its task."""
    datasets = require_datasets(Path(str(source.path)).expanduser())
    found = _narrowed(number_episodes(datasets, "missing" in source.accept, aliases_from(source.keys)), source)
    groups: dict[tuple[Path, str], list[StoredEpisode]] = defaultdict(list)
    for (dataset, episode), task in zip(found, _match(found, source, config), strict=True):
        if task:
            # Some recorders write an HDF5 file for each episode.
            groups[dataset.path.parent if dataset.kind == "HDF5" else dataset.path, task].append(episode)
    if not source.select:
        for task in {task for _, task in groups}:
            chosen = [episode for (_, name), episodes in groups.items() if name == task for episode in episodes]
            _require_one_own_task(chosen, source, task)
    return [(task, episodes) for (_, task), episodes in groups.items()]


def _narrowed(found: Found, source: Source) -> Found:
    """Apply `exclude` and `select`, and leave out the episodes that were dropped from a run."""
    if beyond := [index for index in source.exclude if index >= len(found)]:
        raise InputError(f"{source.path} has {len(found):,} episodes, counted from 0, and 'exclude' names {beyond[0]}.")
    wanted = {source.select} if isinstance(source.select, str) else set(source.select or ())
    names = {name for _, episode in found for name in (episode.task, *episode.subsets)}
    if unknown := wanted - names:
        raise InputError(
            f"{source.path} has no task or subset '{min(unknown)}' for 'select'. It has {_listed(names)}."
            + suggest(min(unknown), names)
        )
    excluded = set(source.exclude)
    return [
        (dataset, episode)
        for dataset, episode in found
        if not (episode.dropped or episode.index in excluded)
        and (not wanted or wanted.intersection((episode.task, *episode.subsets)))
    ]


def _match(found: Found, source: Source, config: Config) -> list[str | None]:
    """Name the run's task for each episode, or None for an episode that is left out."""
    wanted = tasks_for(source, config)
    if not found or (source.select and len(wanted) == 1):
        return [wanted[0] for _ in found]
    known = {spelling: name for name in wanted for spelling in _spellings(name)}
    # Where a dataset's own task names match, those decide. Otherwise the dataset's name does.
    by_own_names = {dataset for dataset, episode in found if episode.task in known}
    names = [episode.task if dataset in by_own_names else dataset.name for dataset, episode in found]
    if any(name in known for name in names):
        if others := set(names) - known.keys():
            log.info(f"{source.path}: leaving out those of {_listed(others, '')}, which match no task that is trained")
        return [known.get(name) for name in names]
    held_out = {spelling for name in config.held_out for spelling in _spellings(name)}
    is_for_another = not source.task and any({episode.task, dataset.name} & held_out for dataset, episode in found)
    datasets = {dataset for dataset, _ in found}
    are_named_for_tasks = len(datasets) > 1 and any(dataset.kind in ("Minari", "run") for dataset in datasets)
    if len(wanted) == 1 and not (is_for_another or are_named_for_tasks):
        return [wanted[0] for _ in found]
    raise InputError(
        f"{source.path} holds episodes of {_listed(set(names), '')}, which is none of {', '.join(wanted)}. "
        f"Name one dataset and its task, as in {{path: {found[0][0].path}, task: {wanted[0]}}}."
    )


def _require_one_own_task(episodes: list[StoredEpisode], source: Source, task: str) -> None:
    own_tasks = {episode.task for episode in episodes if episode.states_task}
    if len(own_tasks) > 1:
        raise InputError(
            f"{source.path} holds several tasks: {_listed(own_tasks)}. Say which is for the task '{task}', as in "
            f"`select: {min(own_tasks)!r}`. A list selects several."
        )


def _spellings(task: str) -> tuple[str, str]:
    """Return a task's name, and the name of its folder in a dataset that mtsac has written."""
    return task, file_name(task, dots=False)


def _listed(names: set[str], quote: str = "'") -> str:
    listed = ", ".join(f"{quote}{name}{quote}" for name in sorted(names)[:_MOST_LISTED])
    return listed + (f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else "")
