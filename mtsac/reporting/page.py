"""The report as one HTML page that needs no other file."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

from tabulate import tabulate

from mtsac import tables
from mtsac.reporting import layouts
from mtsac.reporting.groups import Group
from mtsac.reporting.plots import Picture

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><title>mtsac report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #ddd; text-align: right; }
th:first-child, td:first-child { text-align: left; }
figure { margin: 1.5rem 0; } img { max-width: 100%; width: 46rem; } figcaption { color: #555; }
.caution { background: #fff4d6; border-left: 4px solid #e0a100; padding: .5rem .8rem; }
</style>
<h1>mtsac report</h1>"""
_SEQUENCES = (
    "<h2>The sequence</h2><p>By selection scores. Forgetting is a task's score at the end of its own turn, less that "
    "at the end of the run. Replay keeps the rows of earlier tasks.</p>"
)


def page(groups: Sequence[Group], cautions: Sequence[str], pictures: Sequence[Picture]) -> str:
    meanings = " ".join(f"<b>{name.capitalize()}</b>: {meaning}." for name, meaning in tables.MEANINGS.items())
    shown = escape(layouts.version_shown(groups))

    def figures(section: str) -> list[str]:
        return [_figure(picture) for picture in pictures if picture.section == section]

    parts = [
        _HEAD,
        *(f'<p class="caution">{escape(caution)}</p>' for caution in cautions),
        "<h2>Scores</h2>",
        _table(layouts.summary(groups)),
        f"<p>Compare methods by the columns marked “{shown}”: no score chose those versions. The best of many versions "
        "is biased upward. Brackets, and the plots' bands, are Student's 95% intervals over whole runs."
        f"</p><p>{meanings}</p>",
        "<h2>What the runs were given</h2>",
        _table([("Group", "Given"), *((group.name, group.given) for group in groups)]),
        *figures("curves"),
        f"<h2>Tasks</h2><p>The mean over runs; version: {shown}.</p>",
        _table(layouts.tasks_by_method(groups)),
        *figures("tasks"),
        *([_SEQUENCES, _table(turns)] if (turns := list(layouts.sequences(groups))) else []),
        *(["<h2>The learner</h2>", *figures("learner")] if figures("learner") else []),
        *(["<h2>Settings that differ</h2>", _table(layouts.differences(groups))] if groups[0].differences else []),
        "<h2>Runs</h2><p>Brackets are 95% binomial intervals over episodes.</p>",
        _table(layouts.runs(groups)),
        "<h2>The runs' health</h2>",
        _table(layouts.health(groups)),
        *figures("health"),
    ]
    return "\n".join([*parts, "</html>\n"])


def _table(rows: Iterable[Sequence[str]]) -> str:
    table = tabulate(list(rows), "firstrow", "html", disable_numparse=True, stralign=None)  # which escapes them
    return f'<div style="overflow-x: auto">{table}</div>'


def _figure(picture: Picture) -> str:
    data, caption = base64.b64encode(picture.png).decode(), escape(picture.caption)
    return (
        f'<figure><img alt="{caption}" src="data:image/png;base64,{data}"><figcaption>{caption}</figcaption></figure>'
    )
