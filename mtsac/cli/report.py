"""Write a self-contained HTML page about runs, with its plots as PNG and PDF and its tables as CSV and LaTeX.

Runs that differ only in their seed are grouped. A run may still be training.
"""

from pathlib import Path

from mtsac.cli import common
from mtsac.errors import InputError, require_extra


def main() -> None:
    parser = common.parser("mtsac report", __doc__)
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN_DIR", help="a run folder, or a folder of runs")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: RUN_DIR/report, or ./report for several")
    parser.add_argument(
        "--at-steps", type=common.positive_int, metavar="N", help="compare the scores at this step, not the last"
    )
    parser.add_argument(
        "--label", action="append", default=[], metavar="DIR=NAME", help="name the runs in DIR; repeatable"
    )
    arguments = parser.parse_args()
    require_extra("a report", "matplotlib", "report")

    from mtsac.reporting.writing import write_report

    out = arguments.out or (arguments.runs[0] if len(arguments.runs) == 1 else Path()) / "report"
    labels = dict(map(_parse_label, arguments.label))
    common.print_result(write_report(arguments.runs, out, arguments.at_steps, labels))


def _parse_label(text: str) -> tuple[Path, str]:
    """Split DIR=NAME after the longest DIR that exists. Both sides may contain "=", as a sweep's folders do."""
    for index in reversed(range(1, len(text))):
        if text[index] == "=" and Path(text[:index]).is_dir():
            return Path(text[:index]).resolve(), text[index + 1 :]
    raise InputError(f"--label {text}: expected DIR=NAME, with a folder that exists.")
