"""A whole report, from run folders to files."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from mtsac import tables
from mtsac.reporting import layouts, page, plots, sheets
from mtsac.reporting.groups import cautions, group_runs
from mtsac.reporting.latex import tabular
from mtsac.reporting.runs import read_runs
from mtsac.store.outputs import write_outputs

log = logging.getLogger(__name__)


def write_report(paths: Sequence[Path], out: Path, at_steps: int | None = None, labels: Mapping[Path, str] = {}) -> str:
    """Return what to print."""
    groups = group_runs(read_runs(paths, at_steps, labels))
    for caution in (warnings := list(cautions(groups))):
        log.warning(caution)
    summary, pictures = list(layouts.summary(groups)), plots.draw_all(groups)
    texts = {f"{name}.csv": sheets.as_csv(list(rows(groups))) for name, rows in sheets.SHEETS.items()}
    texts |= {
        "summary.tex": tabular(summary, keys=2),
        "methods.tex": tabular(list(layouts.tasks_by_method(groups))),
        "report.html": page.page(groups, warnings, pictures),
    }
    if turns := list(layouts.sequences(groups)):
        texts["sequences.tex"] = tabular(turns, keys=2)
    else:
        del texts["sequences.csv"]
    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    for picture in pictures:
        files |= {f"{picture.stem}.png": picture.png, f"{picture.stem}.pdf": picture.pdf}
    written = write_outputs(out, files, "report", whole=True)
    shown = "\n\n".join(tables.table(rows) for rows in (summary, turns) if rows)
    return f"{shown}\n\nwrote {written['report.html']}, with PNG, PDF, CSV and LaTeX files beside it"
