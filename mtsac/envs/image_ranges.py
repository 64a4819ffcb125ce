"""Finds a task's float and 16-bit images, and the range of values that each has.

Replay and the encoder take pixels as 256 levels. An 8-bit image has those already. For any other image, the task's
`image_ranges` says which values become black and white.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from mtsac.envs.env import Environment
from mtsac.envs.gym_env import seed_globals
from mtsac.errors import InputError, suggest
from mtsac.extensions import plugins
from mtsac.settings.schema import Task
from mtsac.spaces.action_tree import Path
from mtsac.spaces.images import has_image_shape
from mtsac.spaces.structure import boxes_in
from mtsac.spaces.task_spaces import key_name

log = logging.getLogger(__name__)

Range = tuple[float, float]

_USUAL_RANGES = (0.0, 1.0), (-1.0, 1.0), (0.0, 255.0)  # of brightness. Such bounds are taken at their word.
_LEAST_USE = 0.25  # other bounds are replaced if the images use less than this share of them
_MARGIN = 0.1  # of the measured span, which is added at both ends
_EPISODES, _STEPS = 3, 10  # of random actions, over which a range is measured


def find_image_ranges(task: Task, space: Space[Any], make: Callable[[], Environment]) -> dict[str, Range] | None:
    """Return the range of each image that is not 8-bit, or None if the task has no such image."""
    if task.image_ranges is not None:
        _check_stated(task, space)
        return task.image_ranges
    images = {path: box for path, box in boxes_in(space) if _is_deep_image(box)}
    stated = {path: _stated_range(box) for path, box in images.items()}
    doubtful = [path for path in images if stated[path] not in _USUAL_RANGES]
    measured = _measure(task, doubtful, make) if doubtful and not task.is_external else {}
    ranges = {}
    for path in images:
        name = key_name(path, is_image=True)
        box = images[path]
        # A table without channels is a depth map or a grey image only if it is never negative.
        if len(box.shape) == 2 and box.low.min() < 0 and not (path in measured and measured[path][0] >= 0):
            log.info(
                f"task '{task.name}': '{name}' may be negative, so it is read as plain numbers. If it is an image, "
                f"give the task's entry its range, as in 'image_ranges: {{{name}: [0, 5]}}'."
            )
            continue
        if path not in measured and not task.is_external and box.low.dtype.kind != "f":  # the image has never changed
            stated[path] = float(box.low.min()), float(box.high.max())
        ranges[name] = _choose(task, name, stated[path], measured.get(path))
    return ranges or None


def _is_deep_image(box: Box) -> bool:
    """Return whether a Box may be an image with more than 8 bits: all its elements have the same bounds."""
    if not (box.low.dtype.kind == "f" or box.low.dtype.name in ("uint16", "int16")) or not has_image_shape(box.shape):
        return False
    return bool(box.low.min() == box.low.max() and box.high.min() == box.high.max())


def _stated_range(box: Box) -> Range | None:
    """Return the Box's bounds, or None if those only say what its dtype can hold."""
    low, high = float(box.low.min()), float(box.high.max())
    limit = 1e15 if box.low.dtype.kind == "f" else np.iinfo(box.low.dtype.name).max
    return (low, high) if -limit < low < high < limit else None


def _choose(task: Task, name: str, stated: Range | None, measured: Range | None) -> Range:
    if stated and not (measured and measured[1] - measured[0] < _LEAST_USE * (stated[1] - stated[0])):
        return stated
    if measured is None:
        raise InputError(
            f"task '{task.name}' does not say which values its image '{name}' has. Add that to the task's entry, as "
            f"in 'image_ranges: {{{name}: [0, 1]}}'. If the array is no image, set 'image_ranges: {{}}'."
        )
    margin = _MARGIN * (measured[1] - measured[0])
    low, high = (float(f"{end:.4g}") for end in (measured[0] - margin, measured[1] + margin))
    if not low < high:  # the values differ only past their fourth digit
        low, high = measured
    log.info(
        f"task '{task.name}': the image '{name}' was seen to run from {measured[0]:.4g} to {measured[1]:.4g}, so "
        f"{low:g} is black and {high:g} is white. 'image_ranges' sets another range."
    )
    return low, high


def _measure(task: Task, paths: Collection[Path], make: Callable[[], Environment]) -> dict[Path, Range]:
    """Return the smallest and the largest finite value of each image, where those differ."""
    lows, highs = dict.fromkeys(paths, np.inf), dict.fromkeys(paths, -np.inf)
    with plugins.blamed(f"task '{task.name}' failed"), closing(make()) as env:
        for observation in _random_observations(env):
            for path in paths:
                image = observation
                for step in path:
                    image = image[step]
                values = np.asarray(image, float)
                lows[path] = values.min(where=np.isfinite(values), initial=lows[path])
                highs[path] = values.max(where=np.isfinite(values), initial=highs[path])
    return {path: (float(lows[path]), float(highs[path])) for path in paths if lows[path] < highs[path]}


def _random_observations(env: Environment) -> Iterator[Any]:
    env.action_space.seed(0)
    for seed in range(_EPISODES):
        seed_globals(seed)
        yield env.reset(seed=seed)[0]
        for _ in range(_STEPS):
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            yield observation
            if terminated or truncated:
                break


def _check_stated(task: Task, space: Space[Any]) -> None:
    boxes = {key_name(path, is_image=True): box for path, box in boxes_in(space)}
    for name, (black, white) in (task.image_ranges or {}).items():
        where = f"task '{task.name}': 'image_ranges' names '{name}'"
        if name not in boxes:
            raise InputError(f"{where}, which is no observation key.{suggest(name, boxes)} It has {', '.join(boxes)}.")
        if len(boxes[name].shape) not in (2, 3, 4):
            raise InputError(f"{where}, whose shape {list(boxes[name].shape)} is not that of an image.")
        if not -np.inf < black < white < np.inf:
            raise InputError(f"{where}, whose range must be two finite numbers, the smaller one first.")
