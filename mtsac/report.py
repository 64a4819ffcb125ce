"""Write a self-contained HTML page about runs, with its plots as PNG and PDF and its numbers as CSV.

Runs that differ only in their seed are grouped. A run may still be live.
"""

import importlib.util
import logging
from pathlib import Path

from mtsac import cli
from mtsac.errors import InputError
from mtsac.reporting import sheets
from mtsac.reporting.runs import cautions, group_runs, read_runs
from mtsac.store.files import explained

log = logging.getLogger("mtsac.report")


def main() -> None:
    parser = cli.parser("mtsac.report", __doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN_DIR", help="a run folder, or a folder of them")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: RUN_DIR/report, or ./report for several")
    arguments = parser.parse_args()
    if not importlib.util.find_spec("matplotlib"):
        raise InputError('a report needs matplotlib. Install it, or the report extra: pip install "matplotlib>=3.10"')

    from mtsac.reporting import page, plots

    groups = group_runs(read_runs(arguments.runs))
    for caution in (warnings := list(cautions(groups))):
        log.warning(caution)
    out = arguments.out or (arguments.runs[0] if len(arguments.runs) == 1 else Path()) / "report"
    with explained(out):
        out.mkdir(parents=True, exist_ok=True)
        for name, rows in sheets.SHEETS.items():
            sheets.write_csv(out / f"{name}.csv", list(rows(groups)))
        html = page.page(groups, warnings, plots.draw_all(groups, out))
        (out / "report.html").write_text(html, encoding="utf-8", errors="replace")
    cli.print_result(
        f"{page.summary_text(groups)}\n\nwrote {out / 'report.html'}, with PNG, PDF and CSV files beside it"
    )


if __name__ == "__main__":
    cli.main(main)
