"""Writes a whole report: reads the runs, groups them, and saves the page, the tables and the plots."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from mtsac.reporting import tables
from mtsac.reporting.groups import find_cautions, group_runs
from mtsac.reporting.latex import tabular
from mtsac.reporting.page import render_page
from mtsac.reporting.plots import draw_all
from mtsac.reporting.runs import read_runs
from mtsac.store.outputs import write_outputs

log = logging.getLogger(__name__)


def write_report(paths: Sequence[Path], out: Path, at_steps: int | None = None, labels: Mapping[Path, str] = {}) -> str:
    """Write a report on the runs under `paths` into the folder `out`, and return its summary for the terminal."""
    groups = group_runs(read_runs(paths, at_steps, labels))
    cautions = list(find_cautions(groups))
    for caution in cautions:
        log.warning(caution)

    plots = draw_all(groups)
    summary = tables.summary(groups)
    texts = {
        "report.html": render_page(groups, cautions, plots),
        "summary.csv": summary.as_csv(),
        "summary.tex": tabular(summary),
        "methods.csv": tables.task_means(groups).as_csv(),
        "methods.tex": tabular(tables.tasks_by_method(groups)),
        "runs.csv": tables.run_statuses(groups).as_csv(),
        "tasks.csv": tables.task_scores(groups).as_csv(),
        "curves.csv": tables.curves(groups).as_csv(),
        "policy_lag.csv": tables.policy_lag(groups).as_csv(),
    }
    printed = [summary.as_text()]
    sequences = tables.sequences(groups)
    if sequences.rows:
        texts |= {"sequences.csv": sequences.as_csv(), "sequences.tex": tabular(sequences)}
        printed.append(sequences.as_text())

    files = {name: text.encode(errors="replace") for name, text in texts.items()}
    for plot in plots:
        files |= {f"{plot.stem}.png": plot.png, f"{plot.stem}.pdf": plot.pdf}
    written = write_outputs(out, files, "report", remove_stale=True)
    printed.append(f"wrote {written['report.html']}, with PNG, PDF, CSV and LaTeX files beside it")
    return "\n\n".join(printed)
