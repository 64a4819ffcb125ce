"""The report as one HTML page that needs no other file."""

import base64
from collections.abc import Sequence
from html import escape

from mtsac.reporting import tables
from mtsac.reporting.groups import Group
from mtsac.reporting.plots import Plot
from mtsac.score_text import SCORE_MEANINGS
from mtsac.table import Table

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
    "<h2>The sequence</h2><p>These are selection scores. Forgetting is a task's score at the end of its own phase, "
    "minus its score at the end of the run. The replay buffer keeps the rows of earlier tasks.</p>"
)


def render_page(groups: Sequence[Group], cautions: Sequence[str], plots: Sequence[Plot]) -> str:
    """Render the report as HTML, with its plots embedded."""
    meanings = " ".join(f"<b>{name.capitalize()}</b>: {meaning}." for name, meaning in SCORE_MEANINGS.items())
    shown = escape(tables.version_shown(groups))

    def figures(section: str) -> list[str]:
        return [_figure(plot) for plot in plots if plot.section == section]

    html = [
        _HEAD,
        *(f'<p class="caution">{escape(caution)}</p>' for caution in cautions),
        "<h2>Scores</h2>",
        _scrollable(tables.summary(groups)),
        f"<p>Compare methods by the columns marked “{shown}”: no score chose those versions. The best of many versions "
        "is biased upward. Brackets, and the plots' bands, are Student's 95% intervals over whole runs."
        f"</p><p>{meanings}</p>",
        "<h2>What the runs were given</h2>",
        _scrollable(tables.assistance(groups)),
        *figures("curves"),
        f"<h2>Tasks</h2><p>The mean over runs; version: {shown}.</p>",
        _scrollable(tables.tasks_by_method(groups)),
        *figures("tasks"),
    ]
    if (sequences := tables.sequences(groups)).rows:
        html += [_SEQUENCES, _scrollable(sequences)]
    if learner_figures := figures("learner"):
        html += ["<h2>The learner</h2>", *learner_figures]
    if (differences := tables.differences(groups)).rows:
        html += ["<h2>Settings that differ</h2>", _scrollable(differences)]
    html += [
        "<h2>Runs</h2><p>Brackets are 95% binomial intervals over episodes.</p>",
        _scrollable(tables.run_scores(groups)),
        "<h2>The runs' health</h2>",
        _scrollable(tables.health(groups)),
        *figures("health"),
        "</html>\n",
    ]
    return "\n".join(html)


def _scrollable(table: Table) -> str:
    return f'<div style="overflow-x: auto">{table.as_html()}</div>'


def _figure(plot: Plot) -> str:
    caption = escape(plot.caption)
    image = f'<img alt="{caption}" src="data:image/png;base64,{base64.b64encode(plot.png).decode()}">'
    return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"
