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

# Scores cannot be compared if the runs differ in one of these settings.
_SCORING_KEYS = (
    "tasks",
    "metaworld.reward_version",
    "metaworld.goals",
    "eval.episodes",
    "eval.max_steps",
    "eval.stop_at_success",
)

# These two are compared like settings, but are known only once a run has begun.
_GIVEN = "given"
_FIRST_STEPS = "tasks' first steps"

Settings = dict[str, Any]  # by dotted key


@dataclass(frozen=True)
class Group:
    """The runs of one method: they differ only in their seed, and in settings that cannot change a result."""

    name: str
    runs: list[RunLog]
    differences: Settings  # this group's values of the settings in which the report's groups differ
    measure: str  # what the group is scored by: "normalised", "success" or "return"

    @property
    def complete(self) -> list[RunLog]:
        """The runs that have finished with a score. Only these count in means and intervals."""
        return [run for run in self.runs if run.finished and run.best]

    @property
    def left_out(self) -> str:
        """A description of the runs that have not finished, such as "failed: seed 1"."""
        seeds_by_status: dict[str, list[str]] = {}
        for run in self.runs:
            if not run.finished:
                seeds_by_status.setdefault(run.status, []).append(str(run.config.seed))
        return "; ".join(f"{status}: seed {', '.join(seeds)}" for status, seeds in seeds_by_status.items())

    @property
    def title(self) -> str:
        """The name, followed by the runs that are left out."""
        return f"{self.name} ({self.left_out})" if self.left_out else self.name

    @property
    def given(self) -> str:
        """A description of the demonstrations and other help that the runs had."""
        return describe_given(self.runs[0].origin.given)

    @property
    def protocol(self) -> str | None:
        return self.runs[0].config.protocol

    @property
    def bounds(self) -> tuple[float, float]:
        """The range that an interval of the group's measure is clipped to."""
        return (0.0, 1.0) if self.measure == "success" else (-np.inf, np.inf)

    def value(self, score: Evaluation | TaskScore) -> float:
        """Return a task's score in the group's measure, or an evaluation's mean over its trained tasks."""
        if isinstance(score, Evaluation):
            return float(np.mean([self.value(task) for task in score.tasks.values()]))
        return {"normalised": score.value, "success": score.success or 0.0, "return": score.mean_return}[self.measure]


def group_runs(runs: Sequence[RunLog]) -> list[Group]:
    """Sort runs into groups. A group's name is its label, and the settings that tell it from others of that label."""
    repeats = _partition(runs)
    labels = [same[0].label for same in repeats]
    all_settings = [_comparable_settings(same[0]) for same in repeats]
    differing = _differing_keys(all_settings)

    groups: list[Group] = []
    for same, label, settings in zip(repeats, labels, all_settings, strict=True):
        with_this_label = [
            other for other_label, other in zip(labels, all_settings, strict=True) if other_label == label
        ]
        words = [label] if label else []
        words += [f"{key}={setting_text(settings.get(key))}" for key in _distinguishing_keys(with_this_label)]
        name = ", ".join(words) or os.path.commonpath([run.name for run in same]) or "all runs"
        while name in (group.name for group in groups):
            name += "'"
        on_same_tasks = [run for run in runs if run.config.task_names == same[0].config.task_names]
        groups.append(Group(name, same, {key: settings.get(key) for key in differing}, _choose_measure(on_same_tasks)))
    return groups


def find_cautions(groups: Sequence[Group]) -> Iterator[str]:
    """Yield a warning for each thing that could mislead a reader of the report."""
    runs = [run for group in groups for run in group.runs]
    scored = [group for group in groups if group.complete]
    if len({run.config.protocol for run in runs} - {None}) > 1:
        protocols = "; ".join(f"{group.name}: {group.protocol}" for group in groups if group.protocol)
        yield f"The runs mix Meta-World protocols, so their scores are not comparable ({protocols})."
    for key in _differing_keys([group.differences for group in scored]):
        if key.startswith((*_SCORING_KEYS, *BUDGET)):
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
    """Write a setting's value as a user would type it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _partition(runs: Sequence[RunLog]) -> list[list[RunLog]]:
    """Split runs into lists that each repeat one experiment."""
    repeats: list[list[RunLog]] = []
    for run in sorted(runs, key=lambda run: not run.metrics):  # runs that never began come last, to join the others
        if same := next((same for same in repeats if _is_repeat(run, same[0])), None):
            same.append(run)
        else:
            repeats.append([run])
    return repeats


def _is_repeat(run: RunLog, other: RunLog) -> bool:
    ours, theirs = _comparable_settings(run), _comparable_settings(other)
    keys = ours.keys() | theirs.keys()
    if not run.metrics:  # the run may not have built its tasks, so what follows from the tasks is not yet known
        keys -= {*run.config.defaults, _GIVEN, _FIRST_STEPS}
        keys = {key for key in keys if key in ours or not key.endswith(PROBED)}
    return run.label == other.label and all(ours.get(key) == theirs.get(key) for key in keys)


def _choose_measure(runs: Sequence[RunLog]) -> str:
    """Choose one measure for all runs on the same tasks. A task may show its flag only in runs that solve it."""
    evaluations = [evaluation for run in runs for evaluation in run.evaluations]
    if any(evaluation.normalised is not UNSET for evaluation in evaluations):
        return "normalised"
    return "success" if any(evaluation.success is not None for evaluation in evaluations) else "return"


def _comparable_settings(run: RunLog) -> Settings:
    """Return all that can change a run's result: settings, each detail of each task, help, code and packages."""
    settings = essentials(run.config)
    found: Settings = {"tasks": ", ".join(run.config.task_names)}
    for entry in settings.pop("tasks"):
        found |= _task_details(entry)
    found |= settings
    found[_GIVEN] = describe_given(run.origin.given)
    found |= {f"code.{name}": digest[:8] for name, digest in run.origin.code.items() if name != SCRIPT}
    found |= {f"packages.{name}": version for name, version in run.origin.packages.items()}
    return found | _first_steps(run)


def _task_details(entry: dict[str, Any]) -> Settings:
    """Flatten a task's entry into keys such as "tasks.reach.kwargs.goal"."""
    details = {key: value for key, value in entry.items() if key not in ("name", "kwargs", "wrappers")}
    details |= {f"kwargs.{key}": value for key, value in entry["kwargs"].items()}
    details["wrappers"] = ", ".join(map(_describe_wrapper, entry["wrappers"])) or "none"
    return {f"tasks.{entry['name']}.{key}": value for key, value in details.items() if value is not None}


def _describe_wrapper(wrapper: dict[str, Any]) -> str:
    name: str = wrapper["class"].removeprefix("gymnasium.wrappers:")
    return name + setting_text(wrapper["kwargs"]) if wrapper["kwargs"] else name


def _first_steps(run: RunLog) -> Settings:
    """Hash the tasks' first numbers from a fixed seed. This reveals an edit to a file that a task reads."""
    signatures = [run.signatures.get(task.name, ()) for task in run.config.tasks if task.gym or task.vector]
    numbers = [round(number, 6) + 0 for signature in signatures for number in signature]  # adding 0 turns -0.0 into 0.0
    text = " ".join(f"{number:.4g}" for number in numbers)
    return {_FIRST_STEPS: f"{zlib.crc32(text.encode()):08x}"} if text else {}


def _differing_keys(all_settings: Sequence[Settings]) -> list[str]:
    """List the keys whose values differ. A task's details are compared only among the runs that have that task."""
    same_tasks = len({settings.get("tasks") for settings in all_settings}) == 1
    differing = []
    for key in dict.fromkeys(key for settings in all_settings for key in settings):
        compared = all_settings
        if key.startswith("tasks.") and not same_tasks:
            compared = [settings for settings in all_settings if _has_task_of(key, settings)]
        if any(settings.get(key) != compared[0].get(key) for settings in compared):
            differing.append(key)
    return differing


def _has_task_of(detail: str, settings: Settings) -> bool:
    """Return whether `settings` has the task that a key such as "tasks.reach.wrappers" belongs to."""
    task_prefixes = tuple(key.removesuffix("suite") for key in settings if key.endswith(".suite"))
    return detail.startswith(task_prefixes)


def _distinguishing_keys(all_settings: Sequence[Settings]) -> list[str]:
    """Pick just enough keys to tell all groups apart. So `algorithm` is named, and not each default that follows it."""

    def count_distinct(keys: list[str]) -> int:
        return len({json.dumps([settings.get(key) for key in keys], sort_keys=True) for settings in all_settings})

    chosen: list[str] = []
    for key in sorted(_differing_keys(all_settings), key=lambda key: key.endswith(PROBED)):  # the user's own keys first
        if count_distinct([*chosen, key]) > count_distinct(chosen):
            chosen.append(key)
    return chosen
