"""Draws the plots of a report: learning curves, scores by task, losses, temperatures and policy lag."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from mtsac.reporting.groups import Group
from mtsac.reporting.runs import RunLog
from mtsac.reporting.statistics import GRID_POINTS, Curve, curve, mean_and_band
from mtsac.settings.schema import has_phases
from mtsac.store.logs import METRIC_KEYS, Row

_STYLE = {
    "text.parse_math": False,  # a "$" in a task's name is not maths
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 150,
}
_LEARNER_KEYS = ("critic_loss", "actor_loss", "q", "entropy", "temperature", "gradient_norm")
_UNPLOTTED_KEYS = ("replay", "learning_rate")
_MAX_PANELS = 60
_BANDS = "A band is the 95% interval of the mean over runs, as in the tables. A run that ended keeps its last score."


class _XAxis(NamedTuple):
    name: str  # in file names
    key: str  # in the logs
    unit: int  # the logged value is divided by this
    label: str


_STEPS = _XAxis("steps", "env_steps", 1, "simulator steps")
_TIME = _XAxis("time", "seconds", 60, "wall time (minutes)")


class Plot(NamedTuple):
    """A finished plot, for one section of the page. Its files are named `stem`.png and `stem`.pdf."""

    section: str
    stem: str
    caption: str
    png: bytes
    pdf: bytes


def draw_all(groups: Sequence[Group]) -> list[Plot]:
    """Draw every plot that the runs have data for."""
    names = [name for group in groups for name in (group.name, *group.runs[0].config.task_names)]
    style = _STYLE | {"font.family": fonts_for("".join(names))}
    painter = _Painter(groups)
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type,unused-ignore]
        warnings.filterwarnings("once", "Glyph .* missing from")
        return [*painter.score_plots(), *painter.learner_plots(), painter.lag_plot()]


def fonts_for(text: str) -> list[str]:
    """List font families that cover `text`. Matplotlib takes each character from the first family that has it."""
    default = "DejaVu Sans"
    missing = set(map(ord, text)) - font_manager.get_font(font_manager.findfont(default)).get_charmap().keys()
    if not missing:
        return [default]
    installed = font_manager.FontManager().ttflist  # Matplotlib's cached list lacks recently installed fonts
    useful = [font for font in installed if missing & font_manager.get_font(font.fname).get_charmap().keys()]
    font_manager.fontManager.ttflist += useful
    return [default, *sorted({font.name for font in useful if "Last Resort" not in font.name})]


class _Painter:
    """Draws the plots, and gives each group the same colour in all of them."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        palette = matplotlib.colormaps["tab20"]  # its ten dark colours are used first, and then its ten light ones
        self._colours = {group.name: palette((2 * index + index // 10) % 20) for index, group in enumerate(groups)}

    def score_plots(self) -> Iterator[Plot]:
        scored = [group for group in self._groups if any(run.evaluations for run in group.runs)]
        for measure in dict.fromkeys(group.measure for group in scored):
            groups = [group for group in scored if group.measure == measure]
            for x_axis in (_STEPS, _TIME):
                caption = f"Selection {measure} against {x_axis.label}. {_BANDS} Unfinished runs are dashed."
                yield _render("curves", f"{measure}_by_{x_axis.name}", caption, self._mean_scores(groups, x_axis))
            is_sequence = any(has_phases(group.runs[0].config.tasks) for group in groups)
            caption = f"Each task's {measure}.{' Its phase is shaded.' if is_sequence else ''} {_BANDS}"
            yield _render("tasks", f"task_{measure}_by_steps", caption, self._task_scores(groups))
        for number, group in enumerate(scored, 1):
            stem = f"tasks_by_time_{number}" if len(scored) > 1 else "tasks_by_time"
            caption = f"Each task's latest {group.measure}, averaged over runs: {group.name}."
            yield _render("tasks", stem, caption, _heat_map(group))

    def learner_plots(self) -> Iterator[Plot]:
        rows = [row for group in self._groups for run in group.runs for row in run.metrics if row.get("updates")]
        if keys := [key for key in _LEARNER_KEYS if any(key in row for row in rows)]:
            caption = "Each point is of the latest batch at that time. The temperature is the mean over tasks."
            yield _render("learner", "learner", caption, self._metrics(keys))
        numeric = dict.fromkeys(key for row in rows for key, value in row.items() if isinstance(value, int | float))
        if plugin_keys := [key for key in numeric if key not in (*METRIC_KEYS, *_LEARNER_KEYS, *_UNPLOTTED_KEYS)]:
            caption = "What the methods log themselves."
            yield _render("learner", "logged", caption, self._metrics(plugin_keys[:_MAX_PANELS]))
        if "temperature" in keys:
            yield _render("learner", "temperatures", "Each task's temperature.", self._temperatures())

    def lag_plot(self) -> Plot:
        figure, (axes,) = _make_panels([""], _TIME)
        for group in self._groups:
            self._draw(axes, group, partial(_metric_curve, _TIME, "policy_lag_updates", None))
        axes.set(ylabel="policy lag (updates)", ylim=(0, None))
        caption = "Updates made between a version's publication and the arrival of its experience."
        return _render("health", "policy_lag", caption, self._add_legend(figure, self._groups))

    def _mean_scores(self, groups: Sequence[Group], x_axis: _XAxis) -> Figure:
        figure, (axes,) = _make_panels([""], x_axis)
        for group in groups:
            self._draw(axes, group, partial(_score_curve, group, x_axis, None), is_score=True)
        _scale_for(axes, groups[0].measure)
        axes.set_ylabel(groups[0].measure)
        return self._add_legend(figure, groups)

    def _task_scores(self, groups: Sequence[Group]) -> Figure:
        names = _task_names(groups)
        figure, panels = _make_panels(names)
        for name, axes in zip(names, panels, strict=True):
            for group in groups:
                self._draw(axes, group, partial(_score_curve, group, _STEPS, name), is_score=True)
                self._mark_when_trained(axes, group, name)
            _scale_for(axes, groups[0].measure)
        return self._add_legend(figure, groups)

    def _mark_when_trained(self, axes: Axes, group: Group, name: str) -> None:
        """Shade the task's phase, or say in the title that the task is held out."""
        config = group.runs[0].config
        if name in config.held_out:
            axes.set_title(f"{_shorten(name, 26)}\nnot trained; as {_shorten(config.held_out[name], 20)}")
        for task in config.tasks:
            if task.name == name and isinstance(task.collect, tuple):
                last_scored = max(score.env_steps for run in group.runs for score in run.evaluations)
                end = min(task.phase.stop, last_scored)
                axes.axvspan(min(task.phase.start, end), end, color=self._colours[group.name], alpha=0.1, linewidth=0)

    def _metrics(self, keys: Sequence[str]) -> Figure:
        figure, panels = _make_panels(["Q" if key == "q" else key.replace("_", " ") for key in keys])
        for key, axes in zip(keys, panels, strict=True):
            for group in self._groups:
                self._draw(axes, group, partial(_metric_curve, _STEPS, key, None))
        return self._add_legend(figure, self._groups)

    def _temperatures(self) -> Figure:
        names = _task_names(self._groups)
        figure, panels = _make_panels(names)
        for name, axes in zip(names, panels, strict=True):
            for group in self._groups:
                self._draw(axes, group, partial(_metric_curve, _STEPS, "temperature", name))
            axes.set_ylim(bottom=0)
        return self._add_legend(figure, self._groups)

    def _draw(self, axes: Axes, group: Group, curve_of: Callable[[RunLog], Curve], is_score: bool = False) -> None:
        """Draw the mean of the group's finished runs with its band, and each unfinished run as a dashed line."""
        colour = self._colours[group.name]
        finished = []
        for run in group.runs:
            x, y = curve_of(run)
            if len(x) and run.finished:
                finished.append((x, y))
            elif len(x):
                axes.plot(x, y, color=colour, linestyle="--", marker=".", markersize=3)
        if len(finished) == 1:
            axes.plot(*finished[0], color=colour, marker=".", markersize=3)
        elif finished:
            grid, mean, low, high = mean_and_band(finished, hold=is_score)
            if is_score:
                low, high = low.clip(*group.bounds), high.clip(*group.bounds)
            axes.fill_between(grid, low, high, color=colour, alpha=0.2, linewidth=0)
            axes.plot(grid, mean, color=colour, marker=".", markersize=4, markevery=[-1] if len(grid) else None)

    def _add_legend(self, figure: Figure, groups: Sequence[Group]) -> Figure:
        """Finish a figure: start each x-axis at 0, and put the groups' names above the panels."""
        for axes in figure.axes:
            axes.set_xlim(left=0)
        lines = [Line2D([], [], color=self._colours[group.name]) for group in groups]
        names = [textwrap.fill(_printable(group.title)[:300], 80) for group in groups]
        columns = max(80 // (max(map(len, names)) + 6), 1)
        figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(names) / columns))
        figure.legend(lines, names, frameon=False, loc="outside upper center", ncols=columns)
        return figure


def _render(section: str, stem: str, caption: str, figure: Figure) -> Plot:
    png, pdf = io.BytesIO(), io.BytesIO()
    if layout := figure.get_layout_engine():
        layout.execute(figure)
    # Laying out is the slowest step, and each `savefig` would repeat it.
    with matplotlib.rc_context({"figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)
    figure.savefig(png, format="png")
    figure.savefig(pdf, format="pdf")
    return Plot(section, stem, caption, png.getvalue(), pdf.getvalue())


def _score_curve(group: Group, x_axis: _XAxis, task: str | None, run: RunLog) -> Curve:
    """Return a run's learning curve on one task, or with None its mean over the trained tasks."""
    scores = [score for score in run.evaluations if task is None or task in score.all_tasks]
    return curve(
        [getattr(score, x_axis.key) / x_axis.unit for score in scores],
        [group.value(score if task is None else score.all_tasks[task]) for score in scores],
    )


def _metric_curve(x_axis: _XAxis, metric: str, task: str | None, run: RunLog) -> Curve:
    """Return a run's curve of one metric. Of a metric that is logged by task, take `task`, or with None the mean."""
    rows = [row for row in run.metrics if row.get("updates", 1)]  # before the first update there are no losses

    def number_in(row: Row) -> Any:
        value = row.get(metric)
        if not isinstance(value, dict):
            return value
        return value.get(task) if task else np.array(list(value.values()), float).mean()  # a logged null becomes NaN

    return curve([row[x_axis.key] / x_axis.unit for row in rows], [number_in(row) for row in rows])


def _heat_map(group: Group) -> Figure:
    """Draw each task's latest score over time, as one row of colours."""
    runs = group.complete or [run for run in group.runs if run.evaluations]
    names = runs[0].config.task_names
    end = 1.03 * min(run.evaluations[-1].seconds for run in runs)  # a little longer, so that the last score shows
    grid = np.linspace(0, end, GRID_POINTS)
    maps = []
    for run in runs:
        before_first_score = [np.nan] * len(names)
        values = [[group.value(score.all_tasks[name]) for name in names] for score in run.evaluations]
        scores_so_far = np.searchsorted([score.seconds for score in run.evaluations], grid, side="right")
        maps.append(np.array([before_first_score, *values], float)[scores_so_far].T)

    figure = Figure((7, 1.6 + 0.22 * len(names)))
    axes = figure.subplots()
    is_rate = group.measure == "success"
    low, high = (0, 1) if is_rate else (None, None)
    extent = (0, end / _TIME.unit, len(names) - 0.5, -0.5)
    image = axes.imshow(np.mean(maps, 0), aspect="auto", interpolation="none", extent=extent, vmin=low, vmax=high)
    axes.set_yticks(range(len(names)), [_shorten(name, 48) for name in names], fontsize=8)
    axes.set(xlabel=_TIME.label, title=textwrap.fill(_printable(group.title)[:300], 70))
    figure.colorbar(image, label=group.measure, format=PercentFormatter(1) if is_rate else None)
    return figure


def _task_names(groups: Sequence[Group]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group.runs[0].config.task_names))[:_MAX_PANELS]


def _make_panels(titles: Sequence[str], x_axis: _XAxis = _STEPS) -> tuple[Figure, list[Axes]]:
    """Make a figure with one empty panel for each title."""
    columns = min(len(titles), 3 if len(titles) < 10 else 4)
    rows = math.ceil(len(titles) / columns)
    figure = Figure((7, 3.4 if len(titles) == 1 else 0.6 + 1.6 * rows))
    panels = [
        figure.add_subplot(rows, columns, number, title=_shorten(title, 26)) for number, title in enumerate(titles, 1)
    ]
    for axes in panels:
        axes.grid(alpha=0.25)
        if x_axis is _STEPS:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if len(panels) > 1:
            axes.tick_params(labelsize=7)
            axes.xaxis.set_major_locator(MaxNLocator(3))
    figure.supxlabel(x_axis.label, fontsize=10)
    return figure, panels


def _scale_for(axes: Axes, measure: str) -> None:
    if measure == "success":
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _printable(name: str) -> str:
    """Replace what is not valid Unicode, which a name that comes from a file name may hold."""
    return name.encode(errors="replace").decode()


def _shorten(name: str, length: int) -> str:
    """Cut a long name to its last characters, because similar names tend to differ at their end."""
    return _printable(name) if len(name) <= length else f"…{_printable(name)[1 - length :]}"
