"""The report's tables as rows of text, for the page, the terminal and LaTeX alike."""

from collections.abc import Iterator, Sequence

from mtsac.reporting import sheets
from mtsac.reporting.groups import Group, setting_text
from mtsac.reporting.runs import RunLog, Scores

Rows = Iterator[list[str]]

_HEALTH = ("task_faults", "replaced_workers", "bad_messages", "skipped_candidates")


def version_shown(groups: Sequence[Group]) -> str:
    at_steps = groups[0].runs[0].at_steps
    return "last" if at_steps is None else f"at {at_steps:,} steps"


def summary(groups: Sequence[Group]) -> Rows:
    shown = version_shown(groups)
    yield [
        "method",
        "score",
        "runs",
        f"{shown}: mean",
        f"{shown}: IQM",
        "best: mean",
        f"{shown}: steps",
        f"{shown}: minutes",
    ]
    for row in sheets.summary(groups):
        cells = [
            _number(row["measure"], row[key], row[f"{key}_low"], row[f"{key}_high"])
            for key in ("last_mean", "last_iqm", "mean")
        ]
        score = f"{row['score']} {row['measure']}" + (f", {row['protocol']} protocol" if row["protocol"] else "")
        minutes = "-" if row["last_minutes"] is None else f"{row['last_minutes']:.1f}"
        steps = "-" if row["last_steps"] is None else f"{row['last_steps']:,}"
        runs = f"{row['runs']} ({row['left_out']})" if row["left_out"] else str(row["runs"])
        yield [row["group"], score, runs, *cells, steps, minutes]


def tasks_by_method(groups: Sequence[Group]) -> Rows:
    rows = list(sheets.methods(groups))
    for row in rows:
        row["task"] += f" (not trained; as {row['held_out_as']})" * bool(row["held_out_as"])
    cells = {
        (row["task"], row["group"]): _number(row["measure"], row["mean"], row["mean_low"], row["mean_high"])
        for row in rows
    }
    yield [f"task ({rows[0]['score']})" if rows else "task", *(group.title for group in groups)]
    for task in dict.fromkeys(row["task"] for row in rows):
        yield [task, *(cells.get((task, group.name), "-") for group in groups)]


def sequences(groups: Sequence[Group]) -> Rows:
    """Nothing, where no tasks take turns."""
    if rows := list(sheets.sequences(groups)):
        yield ["method", "task", "after its turn", "final", "forgetting"]
    for row in rows:
        keys = "after_turn", "final", "forgetting"
        cells = [_number(row["measure"], row[key], row[f"{key}_low"], row[f"{key}_high"]) for key in keys]
        yield [row["group"], row["task"] or "mean", *cells]


def runs(groups: Sequence[Group]) -> Rows:
    yield ["run", "seed", "steps", "version", *sheets.SCORES]
    for group in groups:
        for run in group.runs:
            steps = f"{run.metrics[-1]['env_steps'] if run.metrics else 0:,}" + f" ({run.status})" * (not run.finished)
            for which, scores in ((version_shown(groups), run.last), ("best", run.best)):
                version = f"{which}: {scores['selected'].version if scores else '-'}"
                yield [
                    run.name,
                    str(run.config.seed),
                    steps,
                    version,
                    *(_score(group, run, scores, name) for name in sheets.SCORES),
                ]


def differences(groups: Sequence[Group]) -> Rows:
    yield ["setting", *(group.title for group in groups)]
    for key in groups[0].differences:
        yield [key, *(setting_text(group.differences[key]) for group in groups)]


def health(groups: Sequence[Group]) -> Rows:
    yield ["run", "engine", "steps/s", *(key.replace("_", " ") for key in _HEALTH)]
    for run in (run for group in groups for run in group.runs):
        row = run.metrics[-1] if run.metrics else {}
        pace = f"{row['env_steps'] / max(row['seconds'], 1e-9):,.0f}" if row else "-"
        name = run.name + f" ({run.status})" * (not run.finished)
        yield [name, row.get("engine", "-"), pace, *(str(row.get(key, "-")) for key in _HEALTH)]


def _score(group: Group, run: RunLog, scores: Scores, name: str) -> str:
    if (score := scores.get(name)) is None:
        return "-"
    fixed_goal = name == "selected" and run.config.metaworld.goals == "fixed"
    return _number(
        group.measure,
        group.value(score),
        *(score.interval(fixed_goal) if group.measure == "success" and score.success is not None else ()),
    )


def _number(measure: str, value: float | None, low: float | None = None, high: float | None = None) -> str:
    form = {"success": ".1%", "normalised": ".3f", "return": ".1f"}[measure]
    interval = "" if low is None else f" [{low:{form}}, {high:{form}}]"
    return "-" if value is None else f"{value:{form}}{interval}"
