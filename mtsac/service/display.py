"""Watching a run: a live view on a terminal, plain lines anywhere else."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from mtsac.core.scores import Evaluation
from mtsac.store.logs import Row

log = logging.getLogger(__name__)

_LINE_SECONDS = 15.0
_STUCK_NAMED = 5


@dataclass(frozen=True)
class Status:
    activity: str
    progress: float
    seconds: float
    seconds_left: float | None
    env_steps: int
    row: Row | None
    latest: Evaluation | None
    best: Evaluation | None

    def position(self) -> str:
        left = "" if self.seconds_left is None else f", {timedelta(seconds=round(self.seconds_left))} left"
        return f"{self.progress:.0%}  {self.env_steps:,} steps  {timedelta(seconds=round(self.seconds))}{left}"

    def pace(self) -> str:
        if not (row := self.row):
            return ""
        lag = "-" if row["policy_lag"] is None else f"{row['policy_lag']:.1f}"
        rates = f"{row['steps_per_second']:,.0f} steps/s  {row['updates_per_second']:,.0f} updates/s"
        return f"{rates}  policy lag {lag}  eval backlog {row['eval_backlog']}"

    def stuck(self) -> str:
        """The tasks that are, for the longest first."""
        tasks = self.row["tasks"] if self.row else {}
        ages = {name: task["stuck_seconds"] for name, task in tasks.items() if task["stuck_seconds"] is not None}
        names = sorted(ages, key=lambda name: -ages[name])
        named = ", ".join(f"{name} {timedelta(seconds=round(ages[name]))}" for name in names[:_STUCK_NAMED])
        more = f" and {len(names) - _STUCK_NAMED} more" * (len(names) > _STUCK_NAMED)
        return f"stuck: {named}{more}" if names else ""

    def leader(self) -> str:
        return f"best: version {self.best.version}, {self.best.headline()}" if self.best else "no score yet"


class Lines:
    def __init__(self) -> None:
        self._due = 0.0

    def show(self, status: Status) -> None:
        if (status.row or status.progress == 1) and status.seconds >= self._due:
            self._due = status.seconds + _LINE_SECONDS
            middle = status.pace() if status.activity == "training" else status.activity
            log.info(f"{status.position()}  {middle}  {status.leader()}  {status.stuck()}".rstrip())


class LiveView(Lines):
    def __init__(self, live: Live) -> None:
        self._live = live

    def show(self, status: Status) -> None:
        bar = ProgressBar(total=1.0, completed=status.progress, width=30)
        header = [
            Text(f"{status.position()}  {status.activity}", style="bold"),
            Text(status.pace()),
            Text(status.leader()),
            Text(status.stuck(), style="yellow"),
        ]
        with suppress(OSError):  # the terminal is gone
            self._live.update(Group(Columns([bar, header[0]]), *header[1:], _task_columns(status.latest)), refresh=True)


def _task_columns(latest: Evaluation | None) -> Group:
    if latest is None:
        return Group()
    width = max(map(len, latest.tasks))
    cells = [
        Text(f"{name:<{width}} {task.mean_return:8.1f}  ")
        if task.success is None
        else Text(f"{name:<{width}} {task.success:4.0%}  ", style="green" if task.success >= 0.9 else "")
        for name, task in latest.tasks.items()
    ]
    return Group(Text(f"latest scored: version {latest.version}", style="dim"), Columns(cells, column_first=True))


@contextmanager
def display(live: bool) -> Iterator[Lines]:
    if not (live and sys.stdout.isatty()):
        yield Lines()
        return
    view = Live(console=Console(), auto_refresh=False, transient=True)
    view.start()
    try:
        yield LiveView(view)
    finally:
        with suppress(OSError):
            view.stop()
