"""The report's pictures."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, PercentFormatter

from mtsac.reporting.fonts import fonts_for
from mtsac.reporting.runs import Group, Run

_STYLE = {
    "text.parse_math": False,  # names stay text
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 150,
}
_AXES = {"steps": ("env_steps", 1, "simulator steps"), "time": ("seconds", 60, "wall time (minutes)")}
_POINTS = 200

Curve = tuple[np.ndarray, np.ndarray]


class Picture(NamedTuple):
    png: Path
    caption: str


def draw_all(groups: Sequence[Group], folder: Path) -> list[Picture]:
    """Write each picture as PNG and PDF."""
    pictures = []
    names = [name for group in groups for name in (group.name, *group.runs[0].config.task_names)]
    style = _STYLE | {"font.family": fonts_for("".join(names))}
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type,unused-ignore]
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # `fonts_for` has said so, once
        for stem, caption, figure in _figures(groups):
            for suffix in ("png", "pdf"):
                figure.savefig(folder / f"{stem}.{suffix}")
            pictures.append(Picture(folder / f"{stem}.png", caption))
    return pictures


def _figures(groups: Sequence[Group]) -> Iterator[tuple[str, str, Figure]]:
    scored = [group for group in groups if any(run.evaluations for run in group.runs)]
    for measure in dict.fromkeys(group.measure for group in scored):
        alike = [group for group in scored if group.measure == measure]
        for axis, (_, _, label) in _AXES.items():
            caption = (
                f"Selection {measure} against {label}. Of several seeds, thin lines are runs and thick ones means."
            )
            yield f"{measure}_by_{axis}", caption, _learning_curves(alike, axis)
    for number, group in enumerate(scored, 1):
        stem = "tasks_by_time" + (f"_{number}" if len(scored) > 1 else "")
        yield stem, f"Each task's latest {group.measure}, averaged over runs: {group.name}.", _heat_map(group)
    yield "policy_lag", "Updates made between a version's publication and the arrival of its experience.", _lag(groups)


def _learning_curves(groups: Sequence[Group], axis: str) -> Figure:
    key, unit, label = _AXES[axis]
    figure, axes = _figure(label, groups[0].measure)
    for index, group in enumerate(groups):
        colour, several = f"C{index % 10}", len(group.complete) > 1
        for run in group.runs:
            style = {"linewidth": 0.8, "alpha": 0.45} if several else {"marker": "."}
            axes.plot(*_curve(group, run, key, unit), color=colour, linestyle="-" if run.finished else "--", **style)
        if several:
            axes.plot(*_mean([_curve(group, run, key, unit) for run in group.complete]), color=colour, linewidth=2.2)
    if groups[0].measure == "success":
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if axis == "steps":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _finish(figure, axes, groups)


def _curve(group: Group, run: Run, key: str, unit: int) -> Curve:
    rows = sorted(run.evaluations, key=lambda row: getattr(row, key))  # steps fall back after a kill
    return np.array([getattr(row, key) / unit for row in rows]), np.array(list(map(group.value, rows)), float)


def _mean(curves: Sequence[Curve]) -> Curve:
    """Over the stretch that all of them cover."""
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.linspace(start, end, _POINTS if start <= end else 0)
    return grid, np.mean([np.interp(grid, x, y) for x, y in curves], axis=0)


def _heat_map(group: Group) -> Figure:
    runs = group.complete or [run for run in group.runs if run.evaluations]
    names = runs[0].config.task_names
    end = 1.03 * min(run.evaluations[-1].seconds for run in runs)  # so that the last score has a width
    grid = np.linspace(0, end, _POINTS)
    layers = []
    for run in runs:
        values = [[group.value(row.tasks[name]) for name in names] for row in run.evaluations]
        latest = np.searchsorted([row.seconds for row in run.evaluations], grid, side="right")
        layers.append(np.array([[None] * len(names), *values], float)[latest].T)
    figure = Figure((7, 1.3 + 0.22 * len(names)))
    axes, success = figure.subplots(), group.measure == "success"
    low, high = (0, 1) if success else (None, None)
    extent = (0, end / 60, len(names) - 0.5, -0.5)
    image = axes.imshow(np.mean(layers, 0), aspect="auto", interpolation="none", extent=extent, vmin=low, vmax=high)
    axes.set_yticks(range(len(names)), list(map(_short, names)), fontsize=8)
    axes.set_xlabel(_AXES["time"][2])
    figure.colorbar(image, label=group.measure, format=PercentFormatter(1) if success else None)
    return figure


def _lag(groups: Sequence[Group]) -> Figure:
    figure, axes = _figure(_AXES["time"][2], "policy lag (updates)")
    for index, group in enumerate(groups):
        for run in group.runs:
            lags = np.array([row["policy_lag_updates"] for row in run.metrics], float)
            minutes = [row["seconds"] / 60 for row in run.metrics]
            axes.plot(minutes, lags, color=f"C{index % 10}", linewidth=1, marker=".", markersize=3)
    axes.set_ylim(bottom=0)
    return _finish(figure, axes, groups)


def _figure(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure((7, 3.6))
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    return figure, axes


def _finish(figure: Figure, axes: Axes, groups: Sequence[Group]) -> Figure:
    axes.set_xlim(left=0)
    lines = [Line2D([], [], color=f"C{index % 10}") for index in range(len(groups))]
    figure.legend(lines, [_short(group.name) for group in groups], frameon=False, loc="outside lower center", ncols=2)
    return figure


def _short(name: str) -> str:
    printable = name.encode(errors="replace").decode()
    return printable if len(printable) <= 48 else f"…{printable[-47:]}"
