"""Shows a run's progress: as a live view on a terminal, and as plain log lines anywhere else."""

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
from mtsac.service.forecast import TimeLeft
from mtsac.store.logs import Row

log = logging.getLogger(__name__)

TRAINING_OFFLINE = "training offline"  # an activity
_LINE_SECONDS = 15.0  # the time between two plain lines
_COLUMNS = 120
_MAX_STUCK_NAMES = 5
_STUCK_SHARE = 0.25  # of the budget. In a healthy run, a hard task may well be stuck for less than this.
_TREND_POINTS = 40
_BARS = "▁▂▃▄▅▆▇█"
_PLOTTED_METRICS = "validation_error", "return", "critic_loss", "actor_loss", "q", "entropy", "gradient_norm"


@dataclass(frozen=True)
class Status:
    """A run's progress at one moment."""

    activity: str  # "training", or what the run is waiting for
    progress: float  # the share of the budget that is spent
    seconds: float
    time_left: TimeLeft | None
    env_steps: int
    row: Row | None  # the latest row of metrics
    latest: Evaluation | None  # the score of the newest version that has been scored
    best: Evaluation | None

    def position(self) -> str:
        """Describe how far the run is, in steps and in time."""
        left = ""
        if time_left := self.time_left:
            left = ", " + f"{time_left.qualifier} {timedelta(seconds=round(time_left.seconds))} left".lstrip()
        is_offline = self.row and self.activity == TRAINING_OFFLINE
        count = f"{self.row['updates']:,} updates" if self.row and is_offline else f"{self.env_steps:,} steps"
        return f"{self.progress:.0%}  {count}  {timedelta(seconds=round(self.seconds))}{left}"

    def pace(self) -> str:
        """Describe how fast the run goes, and how far collectors and evaluators lag behind."""
        if not (row := self.row):
            return ""
        lag = "-" if row["policy_lag"] is None else f"{row['policy_lag']:.1f}"
        rates = f"{row['steps_per_second']:,.0f} steps/s  {row['updates_per_second']:,.0f} updates/s"
        return f"{rates}  policy lag {lag}  eval backlog {row['eval_backlog']}"

    def learning(self) -> dict[str, float]:
        """Return the training episodes' mean return and the learner's main metrics, by their labels."""
        if not self.row:
            return {}
        values = dict(self.row) if self.row.get("updates") else {}
        if returns := [task["return"] for task in self.row["tasks"].values() if task["episodes"]]:
            values["return"] = sum(returns) / len(returns)
        known = [key for key in _PLOTTED_METRICS if math.isfinite(values.get(key, math.nan))]
        return {key.replace("_", " "): values[key] for key in known}

    def stuck(self) -> str:
        """Name the tasks that have been stuck for a large share of the budget, the longest first."""
        tasks = self.row["tasks"] if self.row else {}
        ages = {name: task["stuck_seconds"] for name, task in tasks.items() if task["stuck_seconds"] is not None}
        are_worrying = (name for name in ages if ages[name] * self.progress > _STUCK_SHARE * self.seconds)
        names = sorted(are_worrying, key=lambda name: -ages[name])
        named = ", ".join(f"{name} {timedelta(seconds=round(ages[name]))}" for name in names[:_MAX_STUCK_NAMES])
        more = f" and {len(names) - _MAX_STUCK_NAMES} more" if len(names) > _MAX_STUCK_NAMES else ""
        return f"stuck: {named}{more}" if names else ""


class Lines:
    """Logs the status as a plain line, a few times a minute."""

    def __init__(self) -> None:
        self._next_line_at = 0.0

    def show(self, status: Status) -> None:
        if not (status.row or status.progress == 1) or status.seconds < self._next_line_at:
            return
        self._next_line_at = status.seconds + _LINE_SECONDS
        words = [status.position()]
        if status.row and status.activity in ("training", TRAINING_OFFLINE):
            unit = "steps" if status.activity == "training" else "updates"
            words.append(f"{status.row[f'{unit}_per_second']:,.0f} {unit}/s")
            words += [f"{key} {value:.3g}" for key, value in list(status.learning().items())[:2]]
        else:
            words.append(status.activity)
        if status.best:
            words.append(f"best: {status.best.headline()}")
        for line in filter(None, ("  ".join(words), status.stuck())):
            log.info(line if len(line) <= _COLUMNS else f"{line[: _COLUMNS - 3]}...")


class LiveView(Lines):
    """Redraws the status in place, with a trend for each metric and the latest score of each task."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._row = Row()
        self._trends: dict[str, list[float]] = defaultdict(list)

    def show(self, status: Status) -> None:
        if status.row and status.row is not self._row:
            self._row = status.row
            for key, value in status.learning().items():
                self._trends[key].append(value)
        bar = ProgressBar(total=1.0, completed=status.progress, width=30)
        best = status.best
        view = Group(
            Columns([bar, Text(f"{status.position()}  {status.activity}", style="bold")]),
            Text(status.pace()),
            *(Text(f"{key:<14}{values[-1]:>10.4g}  {_sparkline(values)}") for key, values in self._trends.items()),
            Text(f"best: version {best.version}, {best.headline()}" if best else "no score yet"),
            Text(status.stuck(), style="yellow"),
            _task_columns(status.latest),
        )
        with suppress(OSError):  # the terminal is gone
            self._live.update(view, refresh=self._live.is_started)


def _sparkline(values: list[float]) -> str:
    """Draw all the values as a row of bars. The lowest bar is their minimum, and the highest their maximum."""
    points = np.array([stretch.mean() for stretch in np.array_split(values, min(len(values), _TREND_POINTS))])
    levels = (len(_BARS) - 1) * (points - points.min()) / (np.ptp(points) or 1)
    return "".join(_BARS[int(level)] for level in levels)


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
    """Yield a live view if `live` is set and the output is a terminal. Otherwise yield plain lines."""
    if not (live and sys.stdout.isatty()):
        yield Lines()
        return
    view = Live(console=Console(), auto_refresh=False, transient=True)
    earlier_hook = sys.breakpointhook

    def stop_view_and_debug(*arguments: object, **options: object) -> None:
        """Handle `breakpoint()`. The view is stopped first, or it would draw over the debugger's prompt."""
        view.stop()
        sys.breakpointhook = earlier_hook
        if earlier_hook is sys.__breakpointhook__ and "PYTHONBREAKPOINT" not in os.environ:
            pdb.Pdb().set_trace(sys._getframe(1))
        else:
            earlier_hook(*arguments, **options)

    view.start()
    sys.breakpointhook = stop_view_and_debug
    try:
        yield LiveView(view)
    finally:
        sys.breakpointhook = earlier_hook
        with suppress(OSError):
            view.stop()
