"""A whole report, from run folders to files."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from mtsac import tables
from mtsac.reporting import layouts, page, plots, sheets
from mtsac.reporting.groups import cautions, group_runs
from mtsac.reporting.latex import tabular
from mtsac.reporting.runs import read_runs
from mtsac.store.files import explained

log = logging.getLogger(__name__)


def write_report(paths: Sequence[Path], out: Path, at_steps: int | None = None, labels: Mapping[Path, str] = {}) -> str:
    """Return what to print."""
    groups = group_runs(read_runs(paths, at_steps, labels))
    for caution in (warnings := list(cautions(groups))):
        log.warning(caution)
    summary = list(layouts.summary(groups))
    with explained(out):
        out.mkdir(parents=True, exist_ok=True)
        for name, rows in sheets.SHEETS.items():
            sheets.write_csv(out / f"{name}.csv", list(rows(groups)))
        texts = {
            "summary.tex": tabular(summary),
            "methods.tex": tabular(list(layouts.tasks_by_method(groups))),
            "report.html": page.page(groups, warnings, plots.draw_all(groups, out)),
        }
        for name, text in texts.items():
            (out / name).write_text(text, encoding="utf-8", errors="replace")
    return f"{tables.table(summary)}\n\nwrote {out / 'report.html'}, with PNG, PDF, CSV and LaTeX files beside it"
