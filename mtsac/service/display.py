"""Watching a run: a live view on a terminal, plain lines anywhere else."""

import logging
import math
import os
import pdb
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from mtsac.records.scores import Evaluation
from mtsac.store.logs import Row

log = logging.getLogger(__name__)

_LINE_SECONDS, _COLUMNS = 15.0, 120
_STUCK_NAMED, _TREND_POINTS, _BARS = 5, 40, "▁▂▃▄▅▆▇█"
_FOLLOWED = "return", "critic_loss", "actor_loss", "q", "entropy", "gradient_norm"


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

    def learning(self) -> dict[str, float]:
        """The return is that of training episodes."""
        row = self.row or {"tasks": {}}
        returns = [task["return"] for task in row["tasks"].values() if task["episodes"]]
        values = (row if row.get("updates") else {}) | ({"return": sum(returns) / len(returns)} if returns else {})
        return {key.replace("_", " "): values[key] for key in _FOLLOWED if math.isfinite(values.get(key, math.nan))}

    def stuck(self) -> str:
        """The tasks that are, for the longest first."""
        tasks = self.row["tasks"] if self.row else {}
        ages = {name: task["stuck_seconds"] for name, task in tasks.items() if task["stuck_seconds"] is not None}
        names = sorted(ages, key=lambda name: -ages[name])
        named = ", ".join(f"{name} {timedelta(seconds=round(ages[name]))}" for name in names[:_STUCK_NAMED])
        more = f" and {len(names) - _STUCK_NAMED} more" * (len(names) > _STUCK_NAMED)
        return f"stuck: {named}{more}" if names else ""


class Lines:
    def __init__(self) -> None:
        self._due = 0.0

    def show(self, status: Status) -> None:
        if (status.row or status.progress == 1) and status.seconds >= self._due:
            self._due, words = status.seconds + _LINE_SECONDS, [status.position(), status.activity]
            if status.row and status.activity == "training":
                words[1] = f"{status.row['steps_per_second']:,.0f} steps/s"
                words += [f"{key} {value:.3g}" for key, value in list(status.learning().items())[:2]]
            words += [f"best: {status.best.headline()}"] if status.best else []
            for line in filter(None, ("  ".join(words), status.stuck())):
                log.info(line if len(line) <= _COLUMNS else f"{line[: _COLUMNS - 3]}...")


class LiveView(Lines):
    def __init__(self, live: Live) -> None:
        self._live, self._row = live, Row()
        self._trends: dict[str, list[float]] = defaultdict(list)

    def show(self, status: Status) -> None:
        if status.row and status.row is not self._row:
            self._row = status.row
            for key, value in status.learning().items():
                self._trends[key].append(value)
        bar, best = ProgressBar(total=1.0, completed=status.progress, width=30), status.best
        view = Group(
            Columns([bar, Text(f"{status.position()}  {status.activity}", style="bold")]),
            Text(status.pace()),
            *(Text(f"{key:<14}{values[-1]:>10.4g}  {_trend(values)}") for key, values in self._trends.items()),
            Text(f"best: version {best.version}, {best.headline()}" if best else "no score yet"),
            Text(status.stuck(), style="yellow"),
            _task_columns(status.latest),
        )
        with suppress(OSError):  # the terminal is gone
            self._live.update(view, refresh=self._live.is_started)


def _trend(values: list[float]) -> str:
    """Over the whole run, from its least to its most."""
    points = np.array([part.mean() for part in np.array_split(values, min(len(values), _TREND_POINTS))])
    return "".join(_BARS[int(level)] for level in (len(_BARS) - 1) * (points - points.min()) / (np.ptp(points) or 1))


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
    usual = sys.breakpointhook

    def make_way(*arguments: object, **options: object) -> None:
        """The view would draw over a debugger's prompt."""
        view.stop()
        sys.breakpointhook = usual
        if usual is sys.__breakpointhook__ and "PYTHONBREAKPOINT" not in os.environ:
            pdb.Pdb().set_trace(sys._getframe(1))
        else:
            usual(*arguments, **options)

    view.start()
    sys.breakpointhook = make_way
    try:
        yield LiveView(view)
    finally:
        sys.breakpointhook = usual
        with suppress(OSError):
            view.stop()
