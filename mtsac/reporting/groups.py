"""Groups the runs that repeat one experiment, and names each group by what sets it apart."""

import json
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import UNSET

from mtsac.extensions.code import SCRIPT
from mtsac.records.origin import describe_given
from mtsac.records.scores import Evaluation, TaskScore
from mtsac.reporting.runs import RunLog
from mtsac.settings.experiment import BUDGET, essentials
from mtsac.settings.schema import PROBED

_SCORING = (
    "tasks",
    "metaworld.reward_version",
    "metaworld.goals",
    "eval.episodes",
    "eval.max_steps",
    "eval.stop_at_success",
)

_GIVEN, _FIRST_STEPS = "given", "tasks' first steps"  # what a run finds out only once it begins

Settings = dict[str, Any]


@dataclass(frozen=True)
class Group:
    name: str
    runs: list[RunLog]
    differences: Settings  # its values of the settings in which the groups differ
    measure: str  # "normalised", "success" or "return"

    @property
    def complete(self) -> list[RunLog]:
        """The runs that aggregates count."""
        return [run for run in self.runs if run.finished and run.best]

    @property
    def missing(self) -> str:
        """The others, as in "failed: seed 1"."""
        seeds: dict[str, list[str]] = {}
        for run in self.runs:
            if not run.finished:
                seeds.setdefault(run.status, []).append(str(run.config.seed))
        return "; ".join(f"{status}: seed {', '.join(some)}" for status, some in seeds.items())

    @property
    def title(self) -> str:
        return f"{self.name} ({self.missing})" if self.missing else self.name

    @property
    def given(self) -> str:
        return describe_given(self.runs[0].origin.given)

    @property
    def protocol(self) -> str | None:
        return self.runs[0].config.protocol

    @property
    def bounds(self) -> tuple[float, float]:
        return (0.0, 1.0) if self.measure == "success" else (-np.inf, np.inf)

    def value(self, score: Evaluation | TaskScore) -> float:
        if isinstance(score, Evaluation):
            return float(np.mean([self.value(task) for task in score.tasks.values()]))
        return {"normalised": score.value, "success": score.success or 0.0, "return": score.mean_return}[self.measure]


def group_runs(runs: Sequence[RunLog]) -> list[Group]:
    members: list[list[RunLog]] = []
    for run in sorted(runs, key=lambda run: not run.metrics):  # those that never began go with those that did
        if alike := next((some for some in members if _repeats(run, some[0])), None):
            alike.append(run)
        else:
            members.append([run])
    firsts = [(alike[0].label, _settings(alike[0])) for alike in members]
    differing, groups = _differing([settings for _, settings in firsts]), list[Group]()
    for alike, (label, settings) in zip(members, firsts, strict=True):
        rivals = [other for other_label, other in firsts if other_label == label]
        telling = [f"{key}={setting_text(settings.get(key))}" for key in _telling(rivals)]
        name = ", ".join([label, *telling] if label else telling) or _shared_name(alike)
        while name in (group.name for group in groups):
            name += "'"
        same_tasks = [run for run in runs if run.config.task_names == alike[0].config.task_names]
        groups.append(Group(name, alike, {key: settings.get(key) for key in differing}, _measure(same_tasks)))
    return groups


def cautions(groups: Sequence[Group]) -> Iterator[str]:
    runs, scored = [run for group in groups for run in group.runs], [group for group in groups if group.complete]
    if len({run.config.protocol for run in runs} - {None}) > 1:
        stamps = "; ".join(f"{group.name}: {group.protocol}" for group in groups if group.protocol)
        yield f"The runs mix Meta-World protocols, so their scores are not comparable ({stamps})."
    for key in _differing([group.differences for group in scored]) if scored else ():
        if key.startswith((*_SCORING, *BUDGET)):
            values = "; ".join(f"{group.name}: {setting_text(group.differences[key])}" for group in scored)
            yield f"The runs differ in '{key}', so their scores are not comparable ({values})."
    for group in groups:
        for seed, count in Counter(run.config.seed for run in group.complete).items():
            if count > 1:
                yield f"{count} runs in '{group.name}' share seed {seed}, so its intervals are too narrow."
        if any(run.config.train.stop_at is not None for run in group.complete):
            yield f"'{group.name}' has 'train.stop_at', so its last version, and its official score, were selected too."
    if unscored := [run.name for run in runs if run.finished and not run.last]:
        yield f"No score at the step that the table is for, so it has none for their groups: {', '.join(unscored)}."
    for run in runs:
        if run.status == "failed":
            yield f"{run.name} failed, and is left out of the aggregates: {run.failure}"
        elif any(score.stage for score in run.best.values()):
            yield f"The tasks of {run.name} changed while it trained, so the points of its curve are not comparable."
        elif void := sum(score.void for score in run.last.values()):
            yield f"{run.name} has {void} void episodes behind its figures."
    if unfinished := [run.name for run in runs if run.status == "unfinished"]:
        yield f"Unfinished, and left out of the aggregates: {', '.join(unfinished)}."


def setting_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _measure(runs: Sequence[RunLog]) -> str:
    """One for all runs on the same tasks, though a task may show its flag only to those that solve it."""
    rows = [row for run in runs for row in run.evaluations]
    if any(row.normalised is not UNSET for row in rows):
        return "normalised"
    return "success" if any(row.success is not None for row in rows) else "return"


def _repeats(run: RunLog, other: RunLog) -> bool:
    own, others = _settings(run), _settings(other)
    keys = own.keys() | others.keys()
    if not run.metrics:  # it may not have made its tasks, and settled its defaults
        keys = {
            key for key in keys - {*run.config.defaults, _GIVEN, _FIRST_STEPS} if key in own or not key.endswith(PROBED)
        }
    return run.label == other.label and all(own.get(key) == others.get(key) for key in keys)


def _settings(run: RunLog) -> Settings:
    """With a key for each detail of a task, and for the code that has run."""
    settings = essentials(run.config)
    found: Settings = {"tasks": ", ".join(run.config.task_names)}
    for entry in settings.pop("tasks"):
        name, wrappers = entry.pop("name"), entry.pop("wrappers")
        entry |= {f"kwargs.{key}": value for key, value in entry.pop("kwargs").items()}
        entry["wrappers"] = (
            ", ".join(
                one["class"].removeprefix("gymnasium.wrappers:")
                + (setting_text(one["kwargs"]) if one["kwargs"] else "")
                for one in wrappers
            )
            or "none"
        )
        found |= {f"tasks.{name}.{key}": value for key, value in entry.items() if value is not None}
    code = {f"code.{name}": digest[:8] for name, digest in run.origin.code.items() if name != SCRIPT}
    packages = {f"packages.{name}": version for name, version in run.origin.packages.items()}
    return found | settings | {_GIVEN: describe_given(run.origin.given)} | code | packages | _first_steps(run)


def _first_steps(run: RunLog) -> Settings:
    """Hash what the tasks gave from one seed. That shows a change in a file that they read, such as a model."""
    own = [run.signatures.get(task.name, ()) for task in run.config.tasks if task.gym or task.vector]
    text = " ".join(f"{round(number, 6) + 0:.4g}" for signature in own for number in signature)
    return {_FIRST_STEPS: f"{zlib.crc32(text.encode()):08x}"} if text else {}


def _differing(everyone: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in everyone for key in settings)
    same_tasks = len({settings.get("tasks") for settings in everyone}) == 1

    def differs(key: str) -> bool:
        """A task's detail, only among the runs that have that task."""
        compared = [one for one in everyone if same_tasks or not key.startswith("tasks.") or _has_its_task(one, key)]
        return any(other.get(key) != compared[0].get(key) for other in compared)

    return list(filter(differs, keys))


def _has_its_task(settings: Settings, key: str) -> bool:
    return any(one.endswith(".suite") and key.startswith(one.removesuffix("suite")) for one in settings)


def _telling(everyone: Sequence[Settings]) -> list[str]:
    """The differing keys, less those that follow from the ones before, as defaults do from an algorithm."""
    keys: list[str] = []

    def kinds(by: list[str]) -> int:
        return len({json.dumps([settings.get(key) for key in by], sort_keys=True) for settings in everyone})

    for key in sorted(_differing(everyone), key=lambda key: key.endswith(PROBED)):
        if kinds([*keys, key]) > kinds(keys):
            keys.append(key)
    return keys


def _shared_name(runs: Sequence[RunLog]) -> str:
    return os.path.commonpath([run.name for run in runs]) or "all runs"
