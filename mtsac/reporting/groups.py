"""Groups the runs that repeat one experiment, and names each group by what sets it apart."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec import UNSET

from mtsac.core.keys import flatten
from mtsac.core.scores import Evaluation, TaskScore
from mtsac.reporting.runs import Run

# Runs that differ in these alone are repeats of one experiment.
_INCIDENTAL = (
    "seed", "metaworld.goal_seed", "log.", "eval.keep_top", "eval.final_scores", "eval.score_all",
    "train.save_every_seconds", "workers.port", "workers.bind", "workers.advertise", "workers.ray_address",
    "workers.timeout_seconds",
)  # fmt: skip
_SCORING = (
    "tasks", "metaworld.reward_version", "metaworld.goals", "eval.episodes", "eval.max_steps", "eval.stop_at_success",
)  # fmt: skip

Settings = dict[str, Any]


@dataclass(frozen=True)
class Group:
    name: str
    runs: list[Run]
    differences: Settings  # its values of the settings in which the groups differ

    @property
    def complete(self) -> list[Run]:
        """The runs that aggregates count."""
        return [run for run in self.runs if run.finished and run.best]

    @property
    def protocol(self) -> str | None:
        return self.runs[0].config.protocol

    @cached_property
    def measure(self) -> str:
        rows = [row for run in self.runs for row in run.evaluations]
        if any(row.normalised is not UNSET for row in rows):
            return "normalised"
        return "success" if any(row.success is not None for row in rows) else "return"

    def value(self, score: Evaluation | TaskScore) -> float | None:
        return {"normalised": score.value, "success": score.success, "return": score.mean_return}[self.measure]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    members: dict[str, list[Run]] = {}
    for run in runs:
        members.setdefault(json.dumps([run.label, _essentials(run)], sort_keys=True), []).append(run)
    firsts = [(alike[0].label, _essentials(alike[0])) for alike in members.values()]
    differing = _differing([settings for _, settings in firsts])
    groups = []
    for alike, (label, settings) in zip(members.values(), firsts, strict=True):
        rivals = [other for other_label, other in firsts if other_label == label]
        telling = [f"{key}={setting_text(key, settings[key])}" for key in _telling(rivals)]
        name = ", ".join([label, *telling] if label else telling) or _shared_name(alike)
        groups.append(Group(name, alike, {key: settings[key] for key in differing}))
    return groups


def cautions(groups: Sequence[Group]) -> Iterator[str]:
    runs = [run for group in groups for run in group.runs]
    if len({run.config.protocol for run in runs} - {None}) > 1:
        stamps = "; ".join(f"{group.name}: {group.protocol}" for group in groups if group.protocol)
        yield f"The runs mix Meta-World protocols, so their scores are not comparable ({stamps})."
    for key in _SCORING:
        if key in groups[0].differences:
            values = "; ".join(f"{group.name}: {setting_text(key, group.differences[key])}" for group in groups)
            yield f"The runs differ in '{key}', so their scores are not comparable ({values})."
    for group in groups:
        for seed, count in Counter(run.config.seed for run in group.complete).items():
            if count > 1:
                yield f"{count} runs in '{group.name}' share seed {seed}, so its intervals are too narrow."
        if any(run.config.train.stop_at is not None for run in group.complete):
            yield f"'{group.name}' has 'train.stop_at', so its last version, and its official score, were selected too."
    if unscored := [run.name for run in runs if run.finished and not run.last]:
        yield f"No score at the step that the table is for, so it has none for their groups: {', '.join(unscored)}."
    if unfinished := [run.name for run in runs if not run.finished]:
        yield f"Unfinished, and left out of the aggregates: {', '.join(unfinished)}."


def setting_text(key: str, value: Any) -> str:
    if key == "tasks":
        return ", ".join(task["name"] + (json.dumps(task["kwargs"]) if task["kwargs"] else "") for task in value)
    return value if isinstance(value, str) else json.dumps(value)


def _essentials(run: Run) -> Settings:
    return {key: value for key, value in flatten(run.config).items() if not key.startswith(_INCIDENTAL)}


def _differing(everyone: Sequence[Settings]) -> list[str]:
    return [key for key, value in everyone[0].items() if any(other[key] != value for other in everyone)]


def _telling(everyone: Sequence[Settings]) -> list[str]:
    """The differing keys, less those that follow from the ones before, as defaults do from an algorithm."""
    keys: list[str] = []

    def kinds(by: list[str]) -> int:
        return len({json.dumps([settings[key] for key in by], sort_keys=True) for settings in everyone})

    for key in _differing(everyone):
        if kinds([*keys, key]) > kinds(keys):
            keys.append(key)
    return keys


def _shared_name(runs: Sequence[Run]) -> str:
    return os.path.commonpath([run.name for run in runs]) or "all runs"
