"""List the episodes of a dataset or a run, look at one of them, or drop and relabel a run's episodes.

Episodes count from 0. Dropping and relabelling change no stored episode, and can be undone. They reach the run's replay
when it next resumes, and any run that is given its folder as demonstrations.

Examples: mtsac episodes runs/dock
          mtsac episodes runs/dock --show 12 --out clips
          mtsac episodes runs/dock --drop 12 --success 14=false
"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mtsac.cli import common
from mtsac.errors import InputError, require_extra
from mtsac.store.outputs import write_outputs
from mtsac.table import Column, Row, Table

if TYPE_CHECKING:
    from mtsac.datasets.stored import StoredEpisode

log = logging.getLogger(__name__)

_LABELS = {"true": True, "false": False, "stored": None}
_LONGEST_TASK = 80  # characters in the table
_MARKS = "dropped", "relabelled", "damaged"


def main() -> None:
    arguments = _parse_arguments()
    from mtsac.datasets.browsing import Browser  # HDF5 is slow to load, and --help does not need it

    if arguments.json:
        common.set_quiet()
    browser = Browser(arguments.path)
    to_show = [browser.stored(index) for index in arguments.show]
    labels = dict(arguments.success)
    edited = sorted({*arguments.drop, *arguments.keep, *labels})
    if edited:
        browser.edit(arguments.drop, arguments.keep, labels)
    for stored in to_show:
        _show(stored, arguments.out)

    rows = [browser.row(index) for index in edited or arguments.show or range(len(browser))]
    if arguments.json:
        common.print_json(rows)
    else:
        common.print_result(_as_table(rows))
    if edited:
        log.info("The run's replay follows when the run next resumes.")


def _parse_arguments() -> argparse.Namespace:
    parser = common.parser("mtsac episodes", __doc__)
    parser.add_argument("path", type=Path, metavar="PATH", help="a run folder, a dataset, or a folder of datasets")
    parser.add_argument("--json", action="store_true", help="print the rows as JSON, with each episode's info")
    for option, purpose in (
        ("--show", "write a plot of this episode's numbers, and a clip of its cameras"),
        ("--drop", "do not learn from this episode of a run"),
        ("--keep", "undo --drop"),
    ):
        parser.add_argument(
            option, type=int, action="append", default=[], metavar="N", help=f"{purpose}; may be repeated"
        )
    parser.add_argument(
        "--success",
        type=_parse_label,
        action="append",
        default=[],
        metavar="N=LABEL",
        help="relabel this episode of a run as true or false, or undo that with 'stored'; may be repeated",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="the folder for --show (default: the current folder)")
    arguments = parser.parse_args()
    if arguments.out and not arguments.show:
        raise InputError("--out is the folder for --show. Name an episode, as in --show 0.")
    if arguments.show and (arguments.drop or arguments.keep or arguments.success):
        raise InputError("--show cannot be combined with --drop, --keep or --success. Use two commands.")
    if len(set(arguments.success)) > len(dict(arguments.success)):
        raise InputError("--success gives one episode two different labels. Choose one.")
    arguments.out = arguments.out or Path()
    return arguments


def _parse_label(text: str) -> tuple[int, bool | None]:
    index, _, label = text.partition("=")
    if not index.isdecimal() or label.lower() not in _LABELS:
        raise argparse.ArgumentTypeError(f"must look like 12=true, 12=false or 12=stored, not '{text}'")
    return int(index), _LABELS[label.lower()]


def _show(stored: "StoredEpisode", folder: Path) -> None:
    """Write an episode's plot, and its clip if it has cameras."""
    require_extra("--show", "matplotlib", "report")
    from mtsac.reporting import episode_views

    episode = stored.load()
    title = f"episode {stored.index}: {_as_plain_text(stored.task)}"
    files = {f"episode-{stored.index}.png": episode_views.plot(episode, title)}
    if episode_views.cameras_of(episode):
        require_extra("a clip of the episode's cameras", "imageio_ffmpeg", "video")
        files[f"episode-{stored.index}.mp4"] = episode_views.clip(episode, stored.fps)
    for path in write_outputs(folder, files, "episodes").values():
        log.info(f"wrote {path}")


def _as_table(rows: Sequence[Row]) -> str:
    columns = [
        Column("index", lambda row: str(row["index"])),
        Column("task", lambda row: _as_plain_text(row["task"])),
        Column("steps", lambda row: str(row["steps"])),
        Column("expert_steps", lambda row: "-" if row["expert_steps"] is None else str(row["expert_steps"])),
        Column("return", lambda row: "-" if row["return"] is None else f"{row['return']:.6g}"),
        Column("success", lambda row: {True: "true", False: "false", None: "-"}[row["success"]]),
        Column("", lambda row: ", ".join(mark for mark in _MARKS if row[mark])),
    ]
    return Table(rows, columns).as_text()


def _as_plain_text(text: str) -> str:
    """Shorten text from a file, and escape whatever a terminal would obey in it, such as a newline or a colour code."""
    escaped = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    return escaped if len(escaped) <= _LONGEST_TASK else f"{escaped[: _LONGEST_TASK - 3]}..."
