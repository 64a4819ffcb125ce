"""The report's pictures."""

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
from mtsac.reporting.statistics import POINTS, Curve, curve, mean_and_band
from mtsac.settings.schema import take_turns
from mtsac.store.logs import METRIC_KEYS

_STYLE = {
    "text.parse_math": False,  # names stay text
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 150,
}
_AXES = {"steps": ("env_steps", 1, "simulator steps"), "time": ("seconds", 60, "wall time (minutes)")}
_LEARNER = ("critic_loss", "actor_loss", "q", "entropy", "temperature", "gradient_norm")
_COUNTS = "replay", "learning_rate"
_MOST_PANELS = 60
_BANDS = "A band is the 95% interval of the mean over runs, as in the tables. A run that ended keeps its last score."


class Picture(NamedTuple):
    section: str
    stem: str
    caption: str
    png: bytes
    pdf: bytes


def draw_all(groups: Sequence[Group]) -> list[Picture]:
    pictures = []
    names = [name for group in groups for name in (group.name, *group.runs[0].config.task_names)]
    style = _STYLE | {"font.family": fonts_for("".join(names))}
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type,unused-ignore]
        warnings.filterwarnings("once", "Glyph .* missing from")
        for section, stem, caption, figure in _Painter(groups).figures():
            figure.savefig(png := io.BytesIO(), format="png")
            figure.savefig(pdf := io.BytesIO(), format="pdf")
            pictures.append(Picture(section, stem, caption, png.getvalue(), pdf.getvalue()))
    return pictures


class _Painter:
    """A group has one colour in every picture."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        palette = matplotlib.colormaps["tab20"]
        self._colours = {group.name: palette((2 * index + index // 10) % 20) for index, group in enumerate(groups)}

    def figures(self) -> Iterator[tuple[str, str, str, Figure]]:
        scored = [group for group in self._groups if any(run.evaluations for run in group.runs)]
        for measure in dict.fromkeys(group.measure for group in scored):
            alike = [group for group in scored if group.measure == measure]
            for axis, (_, _, label) in _AXES.items():
                caption = f"Selection {measure} against {label}. {_BANDS} Unfinished runs are dashed."
                yield "curves", f"{measure}_by_{axis}", caption, self._scores(alike, axis)
            turns = " Its turn is shaded." * any(take_turns(group.runs[0].config.tasks) for group in alike)
            yield "tasks", f"task_{measure}_by_steps", f"Each task's {measure}.{turns} {_BANDS}", self._tasks(alike)
        for number, group in enumerate(scored, 1):
            stem = "tasks_by_time" + (f"_{number}" if len(scored) > 1 else "")
            yield (
                "tasks",
                stem,
                f"Each task's latest {group.measure}, averaged over runs: {group.name}.",
                _heat_map(group),
            )
        rows = [row for group in self._groups for run in group.runs for row in run.metrics if row.get("updates")]
        if keys := [key for key in _LEARNER if any(key in row for row in rows)]:
            yield (
                "learner",
                "learner",
                "Of the latest batch at each row. Temperatures are the mean over tasks.",
                self._learner(keys),
            )
        logged = dict.fromkeys(key for row in rows for key, value in row.items() if isinstance(value, int | float))
        if own := [key for key in logged if key not in (*METRIC_KEYS, *_LEARNER, *_COUNTS)][:_MOST_PANELS]:
            yield "learner", "logged", "What the methods log themselves.", self._learner(own)
        if "temperature" in keys:
            yield "learner", "temperatures", "Each task's temperature.", self._temperatures()
        caption = "Updates made between a version's publication and the arrival of its experience."
        yield "health", "policy_lag", caption, self._lag()

    def _scores(self, groups: Sequence[Group], axis: str) -> Figure:
        figure, (axes,) = _panels([""], _AXES[axis][2])
        for group in groups:
            self._draw(axes, group, partial(_score_curve, group, axis, None), hold=True)
        _as_score(axes, groups[0].measure)
        axes.set_ylabel(groups[0].measure)
        return self._with_legend(figure, groups)

    def _tasks(self, groups: Sequence[Group]) -> Figure:
        figure, panels = _panels(names := _task_names(groups))
        for name, axes in zip(names, panels, strict=True):
            for group in groups:
                self._draw(axes, group, partial(_score_curve, group, "steps", name), hold=True)
                self._mark_turn(axes, group, name)
            _as_score(axes, groups[0].measure)
        return self._with_legend(figure, groups)

    def _mark_turn(self, axes: Axes, group: Group, name: str) -> None:
        config = group.runs[0].config
        if name in config.held_out:
            axes.set_title(f"{_short(name, 26)}\nnot trained; as {_short(config.held_out[name], 20)}")
        for task in config.tasks:
            if task.name == name and isinstance(task.collect, tuple):
                end = min(task.turn.stop, max(row.env_steps for run in group.runs for row in run.evaluations))
                axes.axvspan(min(task.turn.start, end), end, color=self._colours[group.name], alpha=0.1, linewidth=0)

    def _learner(self, keys: Sequence[str]) -> Figure:
        figure, panels = _panels(["Q" if key == "q" else key.replace("_", " ") for key in keys])
        for key, axes in zip(keys, panels, strict=True):
            for group in self._groups:
                self._draw(axes, group, partial(_metric_curve, "steps", key, None))
        return self._with_legend(figure, self._groups)

    def _temperatures(self) -> Figure:
        figure, panels = _panels(names := _task_names(self._groups))
        for name, axes in zip(names, panels, strict=True):
            for group in self._groups:
                self._draw(axes, group, partial(_metric_curve, "steps", "temperature", name))
            axes.set_ylim(bottom=0)
        return self._with_legend(figure, self._groups)

    def _lag(self) -> Figure:
        figure, (axes,) = _panels([""], _AXES["time"][2])
        for group in self._groups:
            self._draw(axes, group, partial(_metric_curve, "time", "policy_lag_updates", None))
        axes.set(ylabel="policy lag (updates)", ylim=(0, None))
        return self._with_legend(figure, self._groups)

    def _draw(self, axes: Axes, group: Group, curve_of: Callable[[RunLog], Curve], hold: bool = False) -> None:
        colour = self._colours[group.name]
        curves = [(run, points) for run in group.runs if len((points := curve_of(run))[0])]
        whole = [points for run, points in curves if run.finished]
        for run, points in curves:
            if not run.finished or len(whole) == 1:
                axes.plot(*points, color=colour, linestyle="-" if run.finished else "--", marker=".", markersize=3)
        if len(whole) > 1:
            grid, mean, low, high = mean_and_band(whole, hold)
            if hold:  # a score
                low, high = low.clip(*group.bounds), high.clip(*group.bounds)
            axes.fill_between(grid, low, high, color=colour, alpha=0.2, linewidth=0)
            axes.plot(grid, mean, color=colour, marker=".", markersize=4, markevery=[-1] if len(grid) else None)

    def _with_legend(self, figure: Figure, groups: Sequence[Group]) -> Figure:
        for axes in figure.axes:
            axes.set_xlim(left=0)
        lines = [Line2D([], [], color=self._colours[group.name]) for group in groups]
        names = [textwrap.fill(_printable(group.title)[:300], 80) for group in groups]
        columns = max(80 // (max(map(len, names)) + 6), 1)
        figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(names) / columns))
        figure.legend(lines, names, frameon=False, loc="outside upper center", ncols=columns)
        return figure


def _score_curve(group: Group, axis: str, task: str | None, run: RunLog) -> Curve:
    key, unit, _ = _AXES[axis]
    rows = [row for row in run.evaluations if task is None or task in row.all_tasks]
    return curve(
        [getattr(row, key) / unit for row in rows],
        [group.value(row if task is None else row.all_tasks[task]) for row in rows],
    )


def _metric_curve(axis: str, metric: str, task: str | None, run: RunLog) -> Curve:
    key, unit, _ = _AXES[axis]
    rows = [row for row in run.metrics if row.get("updates", 1)]  # before the first update there are no losses
    values = [row.get(metric) for row in rows]

    def number(value: Any) -> Any:
        """A diverged run logs null, which becomes NaN."""
        if not isinstance(value, dict):
            return value
        return value.get(task) if task else np.array(list(value.values()), float).mean()

    return curve([row[key] / unit for row in rows], list(map(number, values)))


def _heat_map(group: Group) -> Figure:
    runs = group.complete or [run for run in group.runs if run.evaluations]
    names = runs[0].config.task_names
    end = 1.03 * min(run.evaluations[-1].seconds for run in runs)  # so that the last score has a width
    grid = np.linspace(0, end, POINTS)
    layers = []
    for run in runs:
        values = [[group.value(row.all_tasks[name]) for name in names] for row in run.evaluations]
        latest = np.searchsorted([row.seconds for row in run.evaluations], grid, side="right")
        layers.append(np.array([[None] * len(names), *values], float)[latest].T)
    figure = Figure((7, 1.6 + 0.22 * len(names)))
    axes, success = figure.subplots(), group.measure == "success"
    low, high = (0, 1) if success else (None, None)
    extent = (0, end / 60, len(names) - 0.5, -0.5)
    image = axes.imshow(np.mean(layers, 0), aspect="auto", interpolation="none", extent=extent, vmin=low, vmax=high)
    axes.set_yticks(range(len(names)), [_short(name, 48) for name in names], fontsize=8)
    axes.set(xlabel=_AXES["time"][2], title=textwrap.fill(_printable(group.title)[:300], 70))
    figure.colorbar(image, label=group.measure, format=PercentFormatter(1) if success else None)
    return figure


def _task_names(groups: Sequence[Group]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group.runs[0].config.task_names))[:_MOST_PANELS]


def _panels(titles: Sequence[str], x_label: str = _AXES["steps"][2]) -> tuple[Figure, list[Axes]]:
    columns = min(len(titles), 3 if len(titles) < 10 else 4)
    rows = math.ceil(len(titles) / columns)
    figure = Figure((7, 3.4 if len(titles) == 1 else 0.6 + 1.6 * rows))
    panels = [
        figure.add_subplot(rows, columns, index + 1, title=_short(title, 26)) for index, title in enumerate(titles)
    ]
    for axes in panels:
        axes.grid(alpha=0.25)
        if x_label == _AXES["steps"][2]:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if len(panels) > 1:
            axes.tick_params(labelsize=7)
            axes.xaxis.set_major_locator(MaxNLocator(3))
    figure.supxlabel(x_label, fontsize=10)
    return figure, panels


def _as_score(axes: Axes, measure: str) -> None:
    if measure == "success":
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()


def _short(name: str, length: int) -> str:
    return _printable(name) if len(name) <= length else f"…{_printable(name)[1 - length :]}"


def fonts_for(text: str) -> list[str]:
    """Matplotlib takes each character from the first of these that has it."""
    usual = "DejaVu Sans"
    missing = set(map(ord, text)) - font_manager.get_font(font_manager.findfont(usual)).get_charmap().keys()
    fonts = font_manager.FontManager().ttflist if missing else []  # its own list lacks those installed lately
    fonts = [font for font in fonts if missing & font_manager.get_font(font.fname).get_charmap().keys()]
    font_manager.fontManager.ttflist += fonts
    return [usual, *sorted({font.name for font in fonts if "Last Resort" not in font.name})]
