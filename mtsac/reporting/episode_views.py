"""Draws one episode for `mtsac episodes --show`: a plot of its numbers, and a clip of its cameras."""

import io
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from mtsac.records.episode import Episode
from mtsac.spaces.action_tree import join_parts
from mtsac.spaces.images import ImageFormat, as_bytes, has_image_shape, is_image
from mtsac.store.clips import FRAMES_PER_SECOND, encode_clip, latest_frame

_MOST_OBSERVATION_PANELS = 12
_MOST_LINES = 32  # in a panel
_MOST_LINES_IN_A_LEGEND = 10
_MOST_FRAMES = 600  # a longer episode's clip skips steps
_MOST_CAMERAS = 6
_CLIP_HEIGHT = 256
_EXPERT_COLOUR = "tab:green"


def cameras_of(episode: Episode) -> dict[str, np.ndarray]:
    """Return the observations that are images, by their keys."""
    arrays = _named_arrays(episode.observations)
    return {
        key: rows for key, rows in arrays if is_image(rows.shape[1:], rows.dtype) or has_image_shape(rows.shape[1:])
    }


def plot(episode: Episode, title: str) -> bytes:
    """Return a PNG with a panel for each observation key that is no image, for the actions, and for the rewards.

    Expert steps are shaded in every panel.
    """
    cameras = cameras_of(episode)
    observed = [(key, rows) for key, rows in _named_arrays(episode.observations) if key not in cameras]
    panels = [*observed[:_MOST_OBSERVATION_PANELS], ("action", join_parts(episode.actions))]
    if episode.info.get("has_rewards", True):
        panels.append(("reward", episode.rewards))
    outcome = {True: "success", False: "failure", None: "no success label"}[episode.success]
    title += f"\n{len(episode):,} steps, {int(episode.expert.sum()):,} of them an expert's (shaded); {outcome}"
    if len(observed) > _MOST_OBSERVATION_PANELS:
        title += f"\nonly the first {_MOST_OBSERVATION_PANELS} of {len(observed)} observation keys are shown"

    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():  # a "$" in a name is not maths
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(9, 1 + 1.8 * len(panels)), layout="constrained")
        figure.suptitle(title, fontsize=10)
        column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        for axes, (name, rows) in zip(column, panels, strict=True):
            _draw_panel(axes, name, rows, episode.expert)
        column[-1].set_xlabel("step")
        file = io.BytesIO()
        figure.savefig(file, format="png", dpi=120)
    return file.getvalue()


def clip(episode: Episode, steps_per_second: float | None) -> bytes:
    """Return an .mp4 of the episode's cameras side by side. It plays in real time if the episode's rate is known."""
    stride = math.ceil((len(episode) + 1) / _MOST_FRAMES)
    steps = [*range(0, len(episode), stride), len(episode)]
    cameras = [_pictures(rows, steps) for rows in list(cameras_of(episode).values())[:_MOST_CAMERAS]]
    labels = [f"step {step}" + (" (expert)" if episode.expert[step : step + 1].any() else "") for step in steps]
    rate = steps_per_second / stride if steps_per_second else FRAMES_PER_SECOND
    frames = map(_side_by_side, zip(*cameras, strict=True))
    return encode_clip(zip(frames, labels, strict=True), min(max(rate, 1), 120))


def _draw_panel(axes: Axes, name: str, rows: np.ndarray, expert: np.ndarray) -> None:
    lines = rows.reshape(len(rows), -1)
    count = lines.shape[1]
    shown = lines[:, :_MOST_LINES].astype(float)
    shown[~(np.abs(shown) < 1e100)] = np.nan  # matplotlib cannot scale an axis to larger numbers
    drawn = axes.plot(shown, linewidth=1, marker="." if len(rows) <= 50 else None)
    axes.set_title(name[:80] + (f" (the first {_MOST_LINES} of {count})" if count > _MOST_LINES else ""), fontsize=9)
    if 1 < count <= _MOST_LINES_IN_A_LEGEND:
        axes.legend(drawn, map(str, range(count)), loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7, ncols=2)
    starts_and_stops = np.flatnonzero(np.diff(expert.astype(int), prepend=0, append=0)).reshape(-1, 2)
    spans = [(start, stop - start) for start, stop in starts_and_stops]
    axes.broken_barh(spans, (0, 1), transform=axes.get_xaxis_transform(), color=_EXPERT_COLOUR, alpha=0.15, linewidth=0)


def _pictures(rows: np.ndarray, steps: list[int]) -> Iterator[Image.Image]:
    """Yield one camera's picture at each of these steps. Images that are not bytes are scaled by their own range."""
    image_format = ImageFormat.of(rows.shape[1:], 2 * _CLIP_HEIGHT)
    black, white = (0.0, 255.0) if rows.dtype == np.uint8 else _finite_range(rows, steps)
    for step in steps:
        levels = as_bytes(rows[step : step + 1].astype(np.float32), black, white)
        pixels = image_format.seen(levels).reshape(image_format.shape).astype(np.uint8)
        has_alpha = image_format.channels == 4 and not image_format.channels_first
        picture = latest_frame(pixels[..., -4:-1] if has_alpha else pixels).convert("RGB")
        width = min(max(round(picture.width * _CLIP_HEIGHT / picture.height), 1), 4 * _CLIP_HEIGHT)
        yield picture.resize((width, _CLIP_HEIGHT), Image.Resampling.NEAREST)


def _finite_range(rows: np.ndarray, steps: list[int]) -> tuple[float, float]:
    finite = (rows[step][np.isfinite(rows[step])] for step in steps)
    extremes = [float(extreme) for values in finite if values.size for extreme in (values.min(), values.max())]
    low, high = min(extremes, default=0.0), max(extremes, default=0.0)
    return low, high if high > low else low + 1


def _side_by_side(pictures: tuple[Image.Image, ...]) -> Image.Image:
    return Image.fromarray(np.hstack([np.asarray(picture) for picture in pictures]))


def _named_arrays(observations: Any, key: str = "") -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(observations, Mapping):
        for name, entry in observations.items():
            yield from _named_arrays(entry, f"{key}/{name}" if key else name)
    else:
        yield key or "observation", observations
