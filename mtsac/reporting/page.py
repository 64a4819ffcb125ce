"""The report as one HTML page that needs no other file."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from html import escape

from mtsac import tables
from mtsac.reporting import sheets
from mtsac.reporting.plots import Picture
from mtsac.reporting.runs import Group, Run, setting_text

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>mtsac report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #ddd; text-align: right; }
th:first-child, td:first-child { text-align: left; }
figure { margin: 1.5rem 0; } img { max-width: 100%; width: 46rem; } figcaption { color: #555; }
.caution { background: #fff4d6; border-left: 4px solid #e0a100; padding: .5rem .8rem; }
</style>
<h1>mtsac report</h1>"""


def page(groups: Sequence[Group], cautions: Sequence[str], pictures: Sequence[Picture]) -> str:
    meanings = " ".join(f"<b>{name.capitalize()}</b>: {meaning}." for name, meaning in tables.MEANINGS.items())
    parts = [
        _HEAD,
        *(f'<p class="caution">{escape(caution)}</p>' for caution in cautions),
        f"<h2>Scores of the best checkpoints</h2><p>{meanings}</p>",
        _table(_summary(groups)),
        "<p>Brackets above are 95% stratified bootstrap intervals over runs; below, 95% binomial intervals.</p>",
        _table(_runs(groups)),
        *(["<h2>Settings that differ</h2>", _table(_differences(groups))] if len(groups) > 1 else []),
        "<h2>Curves</h2>",
        *map(_figure, pictures),
    ]
    for group in groups:
        if any(run.scores for run in group.runs):
            parts += [f"<h2>Tasks: {escape(group.name)}</h2>", _table(_tasks(group))]
    return "\n".join([*parts, "</html>\n"])


def summary_text(groups: Sequence[Group]) -> str:
    return tables.table(list(_summary(groups)))


def _summary(groups: Sequence[Group]) -> Iterator[list[str]]:
    yield ["group", "score", "runs", "mean", "IQM"]
    for row in sheets.summary(groups):
        cells = [_number(row["measure"], row[key], row[f"{key}_low"], row[f"{key}_high"]) for key in ("mean", "iqm")]
        yield [row["group"], f"{row['score']} {row['measure']}", str(row["runs"]), *cells]


def _runs(groups: Sequence[Group]) -> Iterator[list[str]]:
    yield ["run", "seed", "state", "steps", "best version", *sheets.SCORES]
    for group in groups:
        for run in group.runs:
            steps = run.metrics[-1]["env_steps"] if run.metrics else 0
            version = str(run.scores["selected"].version) if run.scores else "-"
            state = "finished" if run.finished else "unfinished"
            scores = (_score(group, run, name) for name in sheets.SCORES)
            yield [run.name, str(run.config.seed), state, f"{steps:,}", version, *scores]


def _score(group: Group, run: Run, name: str) -> str:
    if (score := run.scores.get(name)) is None:
        return "-"
    fixed_goal = name == "selected" and run.config.metaworld.goals == "fixed"
    return _number(group.measure, group.value(score), *(() if score.success is None else score.interval(fixed_goal)))


def _differences(groups: Sequence[Group]) -> Iterator[list[str]]:
    yield ["setting", *(group.name for group in groups)]
    for key in groups[0].differences:
        yield [key, *(setting_text(key, group.differences[key]) for group in groups)]


def _tasks(group: Group) -> Iterator[list[str]]:
    """Official scores where a run has them."""
    shown = [(run, "official" if "official" in run.scores else "selected") for run in group.runs if run.scores]
    yield ["task", *(f"{run.name} ({score})" for run, score in shown)]
    for task in shown[0][0].config.task_names:
        yield [task, *(_number(group.measure, group.value(run.scores[score].tasks[task])) for run, score in shown)]


def _number(measure: str, value: float | None, low: float | None = None, high: float | None = None) -> str:
    form = ".1%" if measure == "success" else ".1f"
    interval = "" if low is None else f" [{low:{form}}, {high:{form}}]"
    return "-" if value is None else f"{value:{form}}{interval}"


def _table(rows: Iterable[Sequence[str]]) -> str:
    lines = []
    for index, row in enumerate(rows):
        tag = "td" if index else "th"
        lines.append("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>")
    return "\n".join(["<table>", *lines, "</table>"])


def _figure(picture: Picture) -> str:
    data, caption = base64.b64encode(picture.png.read_bytes()).decode(), escape(picture.caption)
    return (
        f'<figure><img alt="{caption}" src="data:image/png;base64,{data}"><figcaption>{caption}</figcaption></figure>'
    )
