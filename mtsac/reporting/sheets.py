"""The report's tables, and their CSV form."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mtsac.reporting import statistics
from mtsac.reporting.groups import Group
from mtsac.reporting.runs import Scores
from mtsac.store.logs import Row

SCORES = ("selected", "official", "unseen")

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def summary(groups: Sequence[Group]) -> Iterator[Row]:
    """A row for each group and each score that all its finished runs have. Without `last_`, a figure is the best's."""
    for group in groups:
        for score in SCORES:
            best, last = (
                _matrix(group, [getattr(run, which) for run in group.complete], score) for which in ("best", "last")
            )
            if best is None:
                continue
            row: Row = {"group": group.name, "score": score, "measure": group.measure, "runs": len(best)}
            for prefix, matrix in (("", best), ("last_", last)):
                for name, statistic in ((f"{prefix}mean", statistics.mean), (f"{prefix}iqm", statistics.iqm)):
                    reported = None if matrix is None else matrix[:, ~np.isnan(matrix).any(axis=0)]
                    estimate = (None,) * 3 if reported is None else statistics.estimate(statistic, reported)
                    row[name], row[f"{name}_low"], row[f"{name}_high"] = estimate
            minutes = [run.last["selected"].seconds / 60 for run in group.complete if run.last]
            took = round(float(np.mean(minutes)), 2) if last is not None else None
            yield row | {"at_steps": group.runs[0].at_steps, "last_minutes": took, "protocol": group.protocol}


def methods(groups: Sequence[Group]) -> Iterator[Row]:
    """Each task's mean over runs, of the last version: the official score if every run has that."""
    official = all("official" in run.last for group in groups for run in group.complete)
    score = "official" if official else "selected"
    for group in groups:
        if (matrix := _matrix(group, [run.last for run in group.complete], score)) is not None:
            for task, mean in zip(group.runs[0].config.task_names, matrix.mean(0).tolist(), strict=True):
                yield {
                    "task": task,
                    "group": group.name,
                    "score": score,
                    "measure": group.measure,
                    "mean": None if np.isnan(mean) else mean,
                }


def tasks(groups: Sequence[Group]) -> Iterator[Row]:
    for group in groups:
        for run in group.runs:
            for score, evaluation in run.best.items():
                for name, task in evaluation.tasks.items():
                    place = {"group": group.name, "run": run.name, "seed": run.config.seed, "finished": run.finished}
                    result = {"success": task.success, "return": task.mean_return, "episodes": task.episodes}
                    yield place | {"score": score, "version": evaluation.version, "task": name} | result


def curves(groups: Sequence[Group]) -> Iterator[Row]:
    for group in groups:
        for run in group.runs:
            for row in run.evaluations:
                place = {"group": group.name, "run": run.name, "seed": run.config.seed, "version": row.version}
                when = {"env_steps": row.env_steps, "seconds": row.seconds}
                yield place | when | {"success": row.success, "return": row.mean_return}


def policy_lag(groups: Sequence[Group]) -> Iterator[Row]:
    keys = ("env_steps", "seconds", "policy_lag", "policy_lag_updates")
    for group in groups:
        for run in group.runs:
            yield from ({"run": run.name} | {key: row[key] for key in keys} for row in run.metrics)


SHEETS = {"summary": summary, "methods": methods, "tasks": tasks, "curves": curves, "policy_lag": policy_lag}


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerows([rows[0].keys()] if rows else [])
        writer.writerows(map(_as_text, row.values()) for row in rows)


def _matrix(group: Group, versions: Sequence[Scores], score: str) -> np.ndarray | None:
    """[runs, tasks], with NaN for a task that reports no success. None unless every run has that score."""
    if not versions or not all(score in scores for scores in versions):
        return None
    return np.array([list(map(group.value, scores[score].tasks.values())) for scores in versions], float)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
