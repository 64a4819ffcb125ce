"""The report's tables, and their CSV form."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mtsac.reporting import statistics
from mtsac.reporting.groups import Group
from mtsac.reporting.runs import RunLog, Scores
from mtsac.settings.schema import Task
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
            if best is None and score != SCORES[0]:
                continue
            row: Row = {"group": group.name, "score": score, "measure": group.measure, "runs": len(group.complete)}
            for prefix, matrix in (("", best), ("last_", last)):
                for name, statistic in ((f"{prefix}mean", statistics.mean), (f"{prefix}iqm", statistics.iqm)):
                    row[name], row[f"{name}_low"], row[f"{name}_high"] = _estimate(group, statistic, matrix)
            shown = [run.last["selected"] for run in group.complete] if last is not None else []
            minutes = round(float(np.mean([one.seconds for one in shown])) / 60, 2) if shown else None
            steps = round(np.mean([one.env_steps for one in shown])) if shown else None
            yield row | {
                "at_steps": group.runs[0].at_steps,
                "last_minutes": minutes,
                "protocol": group.protocol,
                "last_steps": steps,
                "left_out": group.missing,
                "given": group.given,
            }


def methods(groups: Sequence[Group]) -> Iterator[Row]:
    """Each task's mean over runs, of the last version: the official score if every run has that."""
    complete = [run for group in groups for run in group.complete]
    score = "official" if complete and all("official" in run.last for run in complete) else "selected"
    for group in groups:
        config, versions = group.runs[0].config, [run.last for run in group.complete]
        for task in sorted(config.task_names, key=config.held_out.__contains__):
            mean, low, high = _estimate(group, statistics.mean, _matrix(group, versions, score, task))
            place = {"task": task, "group": group.name, "score": score, "measure": group.measure}
            figures = {"mean": mean, "mean_low": low, "mean_high": high}
            yield place | figures | {"left_out": group.missing, "held_out_as": config.held_out.get(task)}


def sequences(groups: Sequence[Group]) -> Iterator[Row]:
    """As Continual World has them: for each task that has a turn, and then for their mean, which has no name."""
    for group in groups:
        config, runs = group.runs[0].config, group.complete
        if not (tasks := [task for task in config.tasks if isinstance(task.collect, tuple)]):
            continue
        after, final = (
            np.reshape([[value(group, run, task) for task in tasks] for run in runs], (-1, len(tasks)))
            for value in (_after_turn, _at_the_end)
        )
        for name, columns in [*((task.name, [at]) for at, task in enumerate(tasks)), (None, list(range(len(tasks))))]:
            row: Row = {"group": group.name, "task": name, "measure": group.measure}
            for key, matrix in (("after_turn", after), ("final", final), ("forgetting", after - final)):
                known = len(runs) and not np.isnan(matrix[:, columns]).any()
                bounds = (-np.inf, np.inf) if key == "forgetting" else group.bounds
                figures = statistics.mean(matrix[:, columns]).within(*bounds) if known else (None,) * 3
                row |= dict(zip((key, f"{key}_low", f"{key}_high"), figures, strict=True))
            yield row


def _after_turn(group: Group, run: RunLog, task: Task) -> float:
    """NaN if no version was scored then."""
    end = min(task.turn.stop, run.config.train.total_steps)
    rows = [row for row in run.evaluations if end <= row.env_steps < end + run.config.eval.every_steps]
    return group.value(rows[0].tasks[task.name]) if rows else np.nan


def _at_the_end(group: Group, run: RunLog, task: Task) -> float:
    return group.value(run.last["selected"].tasks[task.name]) if run.last else np.nan


def runs(groups: Sequence[Group]) -> Iterator[Row]:
    for group in groups:
        for run in group.runs:
            place = {"group": group.name, "run": run.name, "seed": run.config.seed}
            yield place | {"status": run.status, "failure": run.failure if run.status == "failed" else None}


def tasks(groups: Sequence[Group]) -> Iterator[Row]:
    for group in groups:
        for run in group.runs:
            for score, evaluation in run.best.items():
                for name, task in evaluation.all_tasks.items():
                    place = {"group": group.name, "run": run.name, "seed": run.config.seed, "finished": run.finished}
                    result = {"success": task.success, "return": task.mean_return, "episodes": task.episodes}
                    yield (
                        place
                        | {"score": score, "version": evaluation.version, "task": name}
                        | result
                        | {"status": run.status, "held_out_as": task.head or None}
                    )


def curves(groups: Sequence[Group]) -> Iterator[Row]:
    for group in groups:
        for run in group.runs:
            for row in run.evaluations:
                place = {"group": group.name, "run": run.name, "seed": run.config.seed, "version": row.version}
                when = {"env_steps": row.env_steps, "seconds": row.seconds}
                yield place | when | {"success": row.success, "return": row.mean_return, "status": run.status}


def policy_lag(groups: Sequence[Group]) -> Iterator[Row]:
    keys = ("env_steps", "seconds", "policy_lag", "policy_lag_updates")
    for group in groups:
        for run in group.runs:
            yield from ({"run": run.name} | {key: row[key] for key in keys} for row in run.metrics)


SHEETS = {
    "summary": summary,
    "methods": methods,
    "sequences": sequences,
    "runs": runs,
    "tasks": tasks,
    "curves": curves,
    "policy_lag": policy_lag,
}


def as_csv(rows: Sequence[Row]) -> str:
    writer = csv.writer(text := io.StringIO())
    writer.writerows([rows[0].keys()] if rows else [])
    writer.writerows(map(_as_text, row.values()) for row in rows)
    return text.getvalue()


def _estimate(
    group: Group, statistic: Callable[[np.ndarray], statistics.Estimate], matrix: np.ndarray | None
) -> Sequence[float | None]:
    return (None,) * 3 if matrix is None else statistic(matrix).within(*group.bounds)


def _matrix(group: Group, versions: Sequence[Scores], score: str, task: str | None = None) -> np.ndarray | None:
    """[runs, tasks], of one task or of all that are trained. None unless every run has that score."""
    if not versions or not all(score in scores for scores in versions):
        return None
    rows = ([scores[score].all_tasks[task]] if task else scores[score].tasks.values() for scores in versions)
    return np.array([list(map(group.value, row)) for row in rows], float)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell
