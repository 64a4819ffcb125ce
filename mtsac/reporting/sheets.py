"""The report's tables, and their CSV form."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mtsac.reporting import statistics
from mtsac.reporting.runs import Group
from mtsac.store.logs import Row

SCORES = ("selected", "official", "unseen")

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def summary(groups: Sequence[Group]) -> Iterator[Row]:
    """A row for each group and each score that all its finished runs have."""
    for group in groups:
        for score in SCORES:
            if not group.complete or not all(score in run.scores for run in group.complete):
                continue
            matrix = np.array(
                [list(map(group.value, run.scores[score].tasks.values())) for run in group.complete], float
            )
            matrix = matrix[:, ~np.isnan(matrix).any(axis=0)]  # without the tasks that report no success
            row: Row = {"group": group.name, "score": score, "measure": group.measure, "runs": len(matrix)}
            for name, statistic in (("mean", statistics.mean), ("iqm", statistics.iqm)):
                row[name], row[f"{name}_low"], row[f"{name}_high"] = statistics.estimate(statistic, matrix)
            yield row


def tasks(groups: Sequence[Group]) -> Iterator[Row]:
    for group in groups:
        for run in group.runs:
            for score, evaluation in run.scores.items():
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


SHEETS = {"summary": summary, "tasks": tasks, "curves": curves, "policy_lag": policy_lag}


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file)
        writer.writerows([rows[0].keys()] if rows else [])
        writer.writerows(map(_as_text, row.values()) for row in rows)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
