"""Reads run folders, live ones too, and groups them by config."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtsac.core.keys import flatten
from mtsac.core.scores import Evaluation, TaskScore
from mtsac.core.settings import Config
from mtsac.errors import InputError
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.logs import Row, read_rows
from mtsac.store.run_folder import RECORD, RunFolder

# Runs that differ in these alone are repeats of one experiment.
_INCIDENTAL = (
    "seed", "metaworld.goal_seed", "log.", "eval.keep_top", "eval.final_scores", "train.save_every_seconds",
    "workers.port", "workers.bind", "workers.advertise", "workers.ray_address", "workers.timeout_seconds",
)  # fmt: skip
_PROTOCOL = (
    "tasks", "metaworld.reward_version", "metaworld.goals", "eval.episodes", "eval.max_steps", "eval.stop_at_success",
)  # fmt: skip


@dataclass(frozen=True)
class Run:
    name: str
    config: Config
    finished: bool
    evaluations: list[Evaluation]
    metrics: list[Row]
    scores: dict[str, Evaluation]  # of the best checkpoint


@dataclass(frozen=True)
class Group:
    name: str
    runs: list[Run]
    differences: dict[str, Any]  # its values of the settings in which the groups differ

    @property
    def complete(self) -> list[Run]:
        """The runs that aggregates count."""
        return [run for run in self.runs if run.finished and run.scores]

    @property
    def measure(self) -> str:
        reported = any(row.success is not None for run in self.runs for row in run.evaluations)
        return "success" if reported else "return"

    def value(self, score: Evaluation | TaskScore) -> float | None:
        return score.success if self.measure == "success" else score.mean_return


def read_runs(paths: Sequence[Path]) -> list[Run]:
    """A folder that holds run folders stands for them."""
    folders = list(dict.fromkeys(folder.resolve() for path in paths for folder in _run_folders(path)))
    shared = Path(os.path.commonpath([folder.parent for folder in folders]))
    return [_read_run(RunFolder(folder), str(folder.relative_to(shared))) for folder in folders]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    distinct: list[dict[str, Any]] = []
    for run in runs:
        if (settings := _essentials(run)) not in distinct:
            distinct.append(settings)
    differing = [key for key in distinct[0] if any(other[key] != distinct[0][key] for other in distinct)]
    groups = []
    for settings in distinct:
        members = [run for run in runs if _essentials(run) == settings]
        name = members[0].name + (f" and {len(members) - 1} more" if len(members) > 1 else "")
        groups.append(Group(name, members, {key: settings[key] for key in differing}))
    return groups


def cautions(groups: Sequence[Group]) -> Iterator[str]:
    for key in _PROTOCOL:
        if key in groups[0].differences:
            values = "; ".join(f"{group.name}: {setting_text(key, group.differences[key])}" for group in groups)
            yield f"The runs differ in '{key}', so their scores are not comparable ({values})."
    for group in groups:
        for seed, count in Counter(run.config.seed for run in group.complete).items():
            if count > 1:
                yield f"{count} runs in '{group.name}' share seed {seed}, so its intervals are too narrow."
    if unfinished := [run.name for group in groups for run in group.runs if not run.finished]:
        yield f"Unfinished, and left out of the aggregates: {', '.join(unfinished)}."


def setting_text(key: str, value: Any) -> str:
    return ", ".join(task["name"] for task in value) if key == "tasks" else str(value)


def _essentials(run: Run) -> dict[str, Any]:
    return {key: value for key, value in flatten(run.config).items() if not key.startswith(_INCIDENTAL)}


def _run_folders(path: Path) -> list[Path]:
    found = [path] if (path / RECORD).exists() else sorted(record.parent for record in path.glob(f"*/{RECORD}"))
    if not found:
        raise InputError(f"{path} is not a run folder, and holds none: it has no {RECORD}.")
    return found


def _read_run(folder: RunFolder, name: str) -> Run:
    record = folder.record()
    assert record is not None
    evaluations, metrics = folder.read_evaluations(), read_rows(folder.metrics)
    scores = read_checkpoint(folder.best).scores if folder.best.exists() else {}
    return Run(name, record.config, record.finished is not None, evaluations, metrics, scores)
