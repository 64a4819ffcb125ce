"""Reads LeRobot's datasets. Version 2 has files for each episode, and version 3 has many episodes in each file."""

import functools
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from mtsac.datasets.columns import Column, Contents
from mtsac.datasets.pictures import Video, decode_pictures
from mtsac.datasets.stored import (
    Listing,
    StoredEpisode,
    describe_missing,
    read_json,
    reading,
    success_label,
    visible_files,
)

_NUMERIC_TYPES = "bool", "int", "uint", "float", "double"  # how their names begin
_MOST_ROWS_IN_A_BYTE = 10  # Parquet packs more than this only if every row is the same
_DEEPEST_CODE = 4095  # a depth video has 12 bits


class _Feature(msgspec.Struct):
    """The description of one column, or of one camera's videos."""

    dtype: str
    shape: tuple[int, ...] = (1,)
    info: dict[str, Any] | None = None


class _Info(msgspec.Struct):
    """What mtsac reads from meta/info.json."""

    features: dict[str, _Feature]
    fps: float | None = None
    total_episodes: int | None = None
    total_frames: int | None = None
    splits: dict[str, Any] | None = None
    chunks_size: int = 1000
    video_path: str | None = None


class _TaskName(msgspec.Struct):
    task_index: int
    task: str | None = None
    pandas_index: str | None = msgspec.field(name="__index_level_0__", default=None)  # where version 3 has the name


def list_lerobot(path: Path) -> Listing:
    """List the episodes of the dataset whose folder has `meta/info.json`."""
    return _Dataset(path).list_episodes()


class _Dataset:
    """A dataset's description. It also keeps the latest table and videos, which the next episode is likely to need."""

    def __init__(self, path: Path) -> None:
        self._path = path
        info = read_json(path / "meta" / "info.json")
        if "features" not in info:
            raise ValueError("its meta/info.json lists no features, so it is older than LeRobot's version 2.0")
        with reading(path / "meta" / "info.json"):
            self._info = msgspec.convert(info, _Info, strict=False)
        self._features, self._fps = self._info.features, self._info.fps or None
        self._described = {row["episode_index"]: row for row in self._read_episode_index()}
        self._task_names = self._read_task_names()
        self._latest_file: Path | None = None
        self._latest_columns: dict[str, Any] = {}
        self._videos: dict[str, Video] = {}  # by camera

    def list_episodes(self) -> Listing:
        found: dict[int, StoredEpisode] = {}
        for file in visible_files(self._path, "data/**/*.parquet"):
            with reading(file):
                for number, episode in self._list_file(file):
                    if number in found:
                        raise ValueError(f"it has rows of episode {number}, and so has another file")
                    found[number] = episode
        return Listing("LeRobot", [found[number] for number in sorted(found)], self._describe_missing(found))

    def _list_file(self, file: Path) -> Iterator[tuple[int, StoredEpisode]]:
        with parquet.ParquetFile(file) as opened:
            if (count := opened.metadata.num_rows) > _MOST_ROWS_IN_A_BYTE * file.stat().st_size:
                raise ValueError(f"it declares {count:,} rows, which is more than a file of its size holds")
            stored_keys = frozenset(opened.schema_arrow.names)
            wanted = [key for key in ("episode_index", "frame_index", "task_index") if key in stored_keys]
            table = opened.read(wanted, use_threads=False)
        if "episode_index" not in wanted:
            raise ValueError("it has no column 'episode_index'")
        counters = {key: _as_array(table[key]).ravel() for key in wanted}
        numbers = counters["episode_index"]
        order = np.lexsort((counters.get("frame_index", np.arange(len(numbers))), numbers))
        for rows in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else ():
            number = int(numbers[rows[0]])
            described = self._described.get(number, {})
            indices = dict.fromkeys(counters["task_index"][rows].tolist()) if "task_index" in counters else {}
            tasks = [self._task_names.get(index, f"task_index {index}") for index in indices]
            tasks = tasks or described.get("tasks") or [""]
            yield (
                number,
                StoredEpisode(
                    id=f"episode {number}",
                    where=f"{self._path}, episode {number}",
                    task=tasks[0],
                    subsets=(*tasks[1:], *self._splits_of(number)),
                    rows=len(rows),
                    fps=self._fps,
                    success=success_label(described),
                    open=functools.partial(self._open, file, stored_keys, number, rows),
                ),
            )

    def _describe_missing(self, found: dict[int, StoredEpisode]) -> str | None:
        steps = sum(episode.rows for episode in found.values())
        problems = [
            describe_missing(len(found), self._info.total_episodes, "episodes", "meta/info.json"),
            describe_missing(len(found), len(self._described), "episodes", "meta/episodes"),
            *(
                describe_missing(found[number].rows, row.get("length"), f"rows of episode {number}", "meta/episodes")
                for number, row in self._described.items()
                if number in found
            ),
            describe_missing(steps, self._info.total_frames, "frames", "meta/info.json"),
        ]
        return next(filter(None, problems), None)

    def _splits_of(self, number: int) -> Iterator[str]:
        """Yield the names of the splits that have this episode. A split looks like "train": "0:50"."""
        for name, span in (self._info.splits or {}).items():
            first, _, stop = str(span).partition(":")
            if first.isdigit() and stop.isdigit() and int(first) <= number < int(stop):
                yield name

    def _read_episode_index(self) -> Iterator[dict[str, Any]]:
        yield from _read_json_lines(self._path / "meta" / "episodes.jsonl")
        for file in visible_files(self._path, "meta/episodes/**/*.parquet"):
            with reading(file), parquet.ParquetFile(file) as opened:
                wanted = [key for key in opened.schema_arrow.names if not key.startswith("stats/")]
                rows = opened.read(wanted).to_pylist()
            yield from rows

    def _read_task_names(self) -> dict[int, str]:
        rows = _read_json_lines(self._path / "meta" / "tasks.jsonl")
        if (file := self._path / "meta" / "tasks.parquet").is_file():
            with reading(file), parquet.ParquetFile(file) as opened:
                rows = opened.read().to_pylist()
        with reading(self._path / "meta" / "tasks"):
            names = msgspec.convert(rows, list[_TaskName], strict=False)
        return {row.task_index: name for row in names if (name := row.task or row.pandas_index)}

    @contextmanager
    def _open(self, file: Path, stored_keys: frozenset[str], number: int, rows: np.ndarray) -> Iterator[Contents]:
        def read(key: str, some: slice) -> np.ndarray:
            kind = self._features[key].dtype
            if kind == "video":
                times = self._read_times(file, stored_keys, rows)
                return self._decode_video(key, number, times, some)
            if kind == "image":
                pictures = self._column(file, key).take(rows[some]).to_pylist()
                return decode_pictures([self._picture_bytes(picture) for picture in pictures])
            return np.asarray(self._column(file, key)[rows[some]])

        columns = {}
        for key, feature in self._features.items():
            if key in stored_keys or feature.dtype == "video":
                is_numeric = feature.dtype.startswith((*_NUMERIC_TYPES, "image", "video"))
                shape = (len(rows), *feature.shape)
                columns[key] = Column(shape, functools.partial(read, key), is_numeric)
        yield Contents(columns)

    def _column(self, file: Path, key: str) -> Any:
        """Read one column of a whole file: pictures as they are stored, and numbers as an array."""
        if file != self._latest_file:
            self._latest_file, self._latest_columns = file, {}
        if key not in self._latest_columns:
            with parquet.ParquetFile(file) as opened:
                column = opened.read([key], use_threads=False)[key]
            feature = self._features.get(key) or _Feature("float32")
            if feature.dtype == "image":
                self._latest_columns[key] = column.combine_chunks()
            else:
                values, shape = _as_array(column), list(feature.shape)
                if values.size != len(column) * math.prod(shape):
                    raise ValueError(
                        f"the rows of '{key}' do not all have the shape {shape} that meta/info.json states"
                    )
                self._latest_columns[key] = values.reshape(len(column), *shape)
        return self._latest_columns[key]

    def _read_times(self, file: Path, stored_keys: frozenset[str], rows: np.ndarray) -> np.ndarray:
        """Return each row's time in seconds since the start of its episode."""
        if not self._fps:
            raise ValueError("meta/info.json states no fps, so the frames of its videos cannot be found")
        if "timestamp" in stored_keys:
            return np.asarray(self._column(file, "timestamp")[rows], float).ravel()
        return np.arange(len(rows)) / self._fps

    def _picture_bytes(self, picture: dict[str, Any]) -> bytes:
        return bytes(picture["bytes"] or self._inside(picture["path"]).read_bytes())

    def _decode_video(self, key: str, number: int, times: np.ndarray, some: slice) -> np.ndarray:
        assert self._fps, "reading the times has checked that"
        described = self._described.get(number, {})
        start = described.get(f"videos/{key}/from_timestamp", 0.0)
        stop = described.get(f"videos/{key}/to_timestamp", math.inf)
        half_a_step = 0.5 / self._fps
        if (np.diff(times) <= 0).any():
            raise ValueError(f"its timestamps do not rise, so the frames of '{key}' cannot be found")
        if start + times[-1] > stop - half_a_step:  # the frames from there on belong to the next episode
            raise ValueError(f"'{key}' has {round((stop - start) * self._fps)} frames for {len(times)} steps")
        place = {name: described.get(f"videos/{key}/{name}") for name in ("chunk_index", "file_index")}
        place |= {"episode_index": number, "episode_chunk": number // self._info.chunks_size}
        path = self._inside((self._info.video_path or "").format(video_key=key, **place))
        if key not in self._videos or self._videos[key].path != path:
            self._videos[key] = Video(path)
        feature = self._features[key]
        facts = {name.removeprefix("video."): value for name, value in (feature.info or {}).items()}
        is_grey = 1 in (feature.shape[0], feature.shape[-1]) or len(feature.shape) == 2
        is_depth = facts.get("is_depth_map") and is_grey
        pixel_format = "gray12le" if is_depth else "gray" if is_grey else "rgb24"
        frames = self._videos[key].frames_at(start + times[some], half_a_step, pixel_format)
        return _as_distances(frames, key, facts) if is_depth else frames

    def _inside(self, name: str) -> Path:
        """Return the file that the dataset names. Refuse a name that leads out of the dataset's folder."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"it names the file {name}, which is outside its folder")
        if not (self._path / name).is_file():
            raise ValueError(f"the file {name}, with frames of a camera, is missing. Download it again")
        return self._path / name


def _as_distances(codes: np.ndarray, key: str, facts: dict[str, Any]) -> np.ndarray:
    """Turn a depth video's codes into the unit that was recorded: whole millimetres, or metres.

    The codes are evenly spaced between two distances in metres, or between the logarithms of those plus a shift.
    """
    if not {"depth_min", "depth_max", "use_log"} <= facts.keys():
        raise ValueError(f"'{key}' is a depth video, and meta/info.json does not say which distances its values mean")
    nearest, farthest = float(facts["depth_min"]), float(facts["depth_max"])
    if facts["use_log"]:
        shift = float(facts["shift"])
        metres = np.geomspace(nearest + shift, farthest + shift, _DEEPEST_CODE + 1) - shift
    else:
        metres = np.linspace(nearest, farthest, _DEEPEST_CODE + 1)
    if facts.get("depth_unit") == "m":
        return np.asarray(metres.astype(np.float32)[codes])
    return np.asarray(np.rint(1000 * metres).clip(0, 2**16 - 1).astype(np.uint16)[codes])


def _as_array(column: Any) -> np.ndarray:
    """Return all numbers in a column of numbers, or of nested lists of numbers, as one flat array."""
    values = column.combine_chunks()
    while pa.types.is_nested(values.type) or isinstance(values, pa.ExtensionArray):
        values = values.storage if isinstance(values, pa.ExtensionArray) else values.flatten()
    return np.asarray(values.to_numpy(zero_copy_only=False))


def _read_json_lines(file: Path) -> list[dict[str, Any]]:
    with reading(file):
        return [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()] if file.is_file() else []
