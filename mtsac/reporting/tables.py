"""The tables of a report. Each function makes one `Table` from the groups of runs.

The keys of a table's rows are the columns of its CSV file, which users' scripts read. An estimate takes three keys, as
in `mean`, `mean_low` and `mean_high`: its value, and the ends of its 95% interval.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from mtsac.reporting import statistics
from mtsac.reporting.groups import Group, setting_text
from mtsac.reporting.runs import RunLog
from mtsac.reporting.statistics import Estimate
from mtsac.settings.schema import Task
from mtsac.store.run_folder import Scores
from mtsac.table import Column, Row, Table

_SCORE_NAMES = ("selected", "official", "unseen")
_NUMBER_FORMATS = {"success": ".1%", "normalised": ".3f", "return": ".1f"}
_FAULT_COUNTS = ("task_faults", "replaced_workers", "bad_messages", "skipped_candidates")


def version_shown(groups: Sequence[Group]) -> str:
    """Name the version that methods are compared by: "last", or the one that --at-steps chose."""
    at_steps = groups[0].runs[0].at_steps
    return "last" if at_steps is None else f"at {at_steps:,} steps"


# Tables over groups


def summary(groups: Sequence[Group]) -> Table:
    """Tabulate each group's scores over its finished runs. Keys without `last_` are of the best version."""
    rows = [
        _summary_row(group, score)
        for group in groups
        for score in _SCORE_NAMES
        if score == "selected" or _all_have([run.best for run in group.complete], score)
    ]
    shown = version_shown(groups)
    columns = [
        Column("method", itemgetter("group")),
        Column("score", _describe_score),
        Column("runs", lambda row: f"{row['runs']} ({row['left_out']})" if row["left_out"] else str(row["runs"])),
        _estimate_column(f"{shown}: mean", "last_mean"),
        _estimate_column(f"{shown}: IQM", "last_iqm"),
        _estimate_column("best: mean", "mean"),
        Column(f"{shown}: steps", lambda row: _format(row["last_steps"], ",")),
        Column(f"{shown}: minutes", lambda row: _format(row["last_minutes"], ".1f")),
    ]
    return Table(rows, columns, key_columns=2)


def _summary_row(group: Group, score: str) -> Row:
    best = [run.best for run in group.complete]
    last = [run.last for run in group.complete]
    row: dict[str, Any] = {"group": group.name, "score": score, "measure": group.measure, "runs": len(group.complete)}
    for prefix, versions in (("", best), ("last_", last)):
        row |= _estimate_keys(f"{prefix}mean", _estimate(group, statistics.mean, versions, score))
        row |= _estimate_keys(f"{prefix}iqm", _estimate(group, statistics.iqm, versions, score))

    minutes = steps = None
    if _all_have(last, score):
        minutes = round(float(np.mean([scores["selected"].seconds for scores in last])) / 60, 2)
        steps = round(np.mean([scores["selected"].env_steps for scores in last]))
    return row | {
        "at_steps": group.runs[0].at_steps,
        "last_minutes": minutes,
        "protocol": group.protocol,
        "last_steps": steps,
        "left_out": group.left_out,
        "given": group.given,
    }


def _describe_score(row: Row) -> str:
    protocol = f", {row['protocol']} protocol" if row["protocol"] else ""
    return f"{row['score']} {row['measure']}{protocol}"


def task_means(groups: Sequence[Group]) -> Table:
    """Tabulate the last version's mean over runs, by group and task. Use the official score if all runs have it."""
    every_last = [run.last for group in groups for run in group.complete]
    score = "official" if _all_have(every_last, "official") else "selected"
    rows = []
    for group in groups:
        config = group.runs[0].config
        last = [run.last for run in group.complete]
        trained = [task for task in config.task_names if task not in config.held_out]
        held_out = [task for task in config.task_names if task in config.held_out]
        for task in trained + held_out:
            row: dict[str, Any] = {"task": task, "group": group.name, "score": score, "measure": group.measure}
            row |= _estimate_keys("mean", _estimate(group, statistics.mean, last, score, task))
            rows.append(row | {"left_out": group.left_out, "held_out_as": config.held_out.get(task)})
    return Table(rows)


def tasks_by_method(groups: Sequence[Group]) -> Table:
    """Lay out `task_means` with a row for each task and a column for each group."""
    means = task_means(groups).rows
    cells: dict[str, dict[str, str]] = {}
    for row in means:
        label = f"{row['task']} (not trained; as {row['held_out_as']})" if row["held_out_as"] else row["task"]
        cells.setdefault(label, {})[row["group"]] = _format_estimate(row, "mean")
    headings = [f"task ({means[0]['score']})", *(group.title for group in groups)]
    rows = [[label, *(by_group.get(group.name, "-") for group in groups)] for label, by_group in cells.items()]
    return Table.of_text(headings, rows)


def sequences(groups: Sequence[Group]) -> Table:
    """Tabulate forgetting as Continual World defines it. There are no rows unless tasks are trained in phases."""
    columns = [
        Column("method", itemgetter("group")),
        Column("task", lambda row: row["task"] or "mean"),
        _estimate_column("after its phase", "after_turn"),
        _estimate_column("final", "final"),
        _estimate_column("forgetting", "forgetting"),
    ]
    return Table([row for group in groups for row in _sequence_rows(group)], columns, key_columns=2)


def _sequence_rows(group: Group) -> Iterator[Row]:
    """Yield a row for each task that has a phase, and then a row without a task name for their mean."""
    phased = [task for task in group.runs[0].config.tasks if isinstance(task.collect, tuple)]
    if not phased:
        return
    shape = len(group.complete), len(phased)
    after_phase = np.reshape([_score_after_phase(group, run, task) for run in group.complete for task in phased], shape)
    final = np.reshape([_final_score(group, run, task) for run in group.complete for task in phased], shape)
    figures = {"after_turn": after_phase, "final": final, "forgetting": after_phase - final}

    selections: dict[str | None, list[int]] = {task.name: [index] for index, task in enumerate(phased)}
    selections[None] = list(range(len(phased)))
    for name, indices in selections.items():
        row: dict[str, Any] = {"group": group.name, "task": name, "measure": group.measure}
        for key, matrix in figures.items():
            values = matrix[:, indices]
            bounds = (-np.inf, np.inf) if key == "forgetting" else group.bounds
            is_known = values.size and not np.isnan(values).any()
            row |= _estimate_keys(key, statistics.mean(values).within(*bounds) if is_known else None)
        yield row


def _score_after_phase(group: Group, run: RunLog, task: Task) -> float:
    """Return the task's score at the end of its phase, or NaN if no version was scored then."""
    end = min(task.phase.stop, run.config.train.total_steps)
    scores = [
        score
        for score in (*run.earlier_evaluations, *run.evaluations)
        if task.name in score.tasks and end <= score.env_steps < end + run.config.eval.every_steps
    ]
    return group.value(min(scores, key=lambda score: score.env_steps).tasks[task.name]) if scores else np.nan


def _final_score(group: Group, run: RunLog, task: Task) -> float:
    return group.value(run.last["selected"].tasks[task.name]) if run.last else np.nan


def assistance(groups: Sequence[Group]) -> Table:
    """Tabulate the demonstrations, teachers and starting policies that each group was given."""
    return Table.of_text(["Group", "Given"], [[group.name, group.given] for group in groups])


def differences(groups: Sequence[Group]) -> Table:
    """Tabulate the settings in which the groups differ."""
    rows = [[key, *(setting_text(group.differences[key]) for group in groups)] for key in groups[0].differences]
    return Table.of_text(["setting", *(group.title for group in groups)], rows)


# Tables over single runs


def run_statuses(groups: Sequence[Group]) -> Table:
    """Tabulate whether each run has finished, and why it failed if it did."""
    rows = [
        _run_keys(group, run) | {"status": run.status, "failure": run.failure if run.status == "failed" else None}
        for group, run in _each_run(groups)
    ]
    return Table(rows)


def run_scores(groups: Sequence[Group]) -> Table:
    """Tabulate the scores of each run's last and best version. A success rate has its interval over episodes."""
    rows = []
    for group, run in _each_run(groups):
        steps = f"{run.metrics[-1]['env_steps'] if run.metrics else 0:,}{_status_note(run)}"
        for label, scores in ((version_shown(groups), run.last), ("best", run.best)):
            version = f"{label}: {scores['selected'].version if scores else '-'}"
            cells = [_format_score(group, scores, name) for name in _SCORE_NAMES]
            rows.append([run.name, str(run.config.seed), steps, version, *cells])
    return Table.of_text(["run", "seed", "steps", "version", *_SCORE_NAMES], rows)


def task_scores(groups: Sequence[Group]) -> Table:
    """Tabulate every score of each run's best version, task by task."""
    rows = [
        {
            **_run_keys(group, run),
            "finished": run.finished,
            "score": score,
            "version": evaluation.version,
            "task": name,
            "success": task.success,
            "return": task.mean_return,
            "episodes": task.episodes,
            "status": run.status,
            "held_out_as": task.head or None,
        }
        for group, run in _each_run(groups)
        for score, evaluation in run.best.items()
        for name, task in evaluation.all_tasks.items()
    ]
    return Table(rows)


def curves(groups: Sequence[Group]) -> Table:
    """Tabulate the points of each run's learning curve."""
    rows = [
        {
            **_run_keys(group, run),
            "version": evaluation.version,
            "env_steps": evaluation.env_steps,
            "seconds": evaluation.seconds,
            "success": evaluation.success,
            "return": evaluation.mean_return,
            "status": run.status,
        }
        for group, run in _each_run(groups)
        for evaluation in run.evaluations
    ]
    return Table(rows)


def policy_lag(groups: Sequence[Group]) -> Table:
    """Tabulate how far each run's collectors were behind its learner, over time."""
    keys = "env_steps", "seconds", "policy_lag", "policy_lag_updates"
    rows = [{"run": run.name} | {key: row[key] for key in keys} for _, run in _each_run(groups) for row in run.metrics]
    return Table(rows)


def health(groups: Sequence[Group]) -> Table:
    """Tabulate each run's speed, and how often something went wrong in it."""
    rows = []
    for _, run in _each_run(groups):
        latest = run.metrics[-1] if run.metrics else {}
        speed = f"{latest['env_steps'] / max(latest['seconds'], 1e-9):,.0f}" if latest else "-"
        faults = [str(latest.get(key, "-")) for key in _FAULT_COUNTS]
        rows.append([run.name + _status_note(run), latest.get("engine", "-"), speed, *faults])
    return Table.of_text(["run", "engine", "steps/s", *(key.replace("_", " ") for key in _FAULT_COUNTS)], rows)


def _each_run(groups: Sequence[Group]) -> Iterator[tuple[Group, RunLog]]:
    return ((group, run) for group in groups for run in group.runs)


def _run_keys(group: Group, run: RunLog) -> dict[str, Any]:
    return {"group": group.name, "run": run.name, "seed": run.config.seed}


def _status_note(run: RunLog) -> str:
    return "" if run.finished else f" ({run.status})"


# Estimates, and their text


def _all_have(versions: Sequence[Scores], score: str) -> bool:
    return bool(versions) and all(score in scores for scores in versions)


def _estimate(
    group: Group,
    statistic: Callable[[np.ndarray], Estimate],
    versions: Sequence[Scores],
    score: str,
    task: str | None = None,
) -> Estimate | None:
    """Aggregate one version of each run, on one task or on all trained tasks. Return None if a run lacks `score`."""
    if not _all_have(versions, score):
        return None
    by_run = []
    for scores in versions:
        tasks = [scores[score].all_tasks[task]] if task else scores[score].tasks.values()
        by_run.append([group.value(task_score) for task_score in tasks])
    return statistic(np.array(by_run, float)).within(*group.bounds)


def _estimate_keys(key: str, estimate: Estimate | None) -> dict[str, float | None]:
    value, low, high = estimate or (None, None, None)
    return {key: value, f"{key}_low": low, f"{key}_high": high}


def _estimate_column(heading: str, key: str) -> Column:
    return Column(heading, lambda row: _format_estimate(row, key))


def _format_estimate(row: Row, key: str) -> str:
    return _format_figure(row["measure"], row[key], row[f"{key}_low"], row[f"{key}_high"])


def _format_score(group: Group, scores: Scores, name: str) -> str:
    if (score := scores.get(name)) is None:
        return "-"
    interval = score.interval() if group.measure == "success" and score.success is not None else (None, None)
    return _format_figure(group.measure, group.value(score), *interval)


def _format_figure(measure: str, value: float | None, low: float | None, high: float | None) -> str:
    number_format = _NUMBER_FORMATS[measure]
    text = _format(value, number_format)
    return text if low is None else f"{text} [{low:{number_format}}, {high:{number_format}}]"


def _format(value: float | None, number_format: str) -> str:
    return "-" if value is None else format(value, number_format)
