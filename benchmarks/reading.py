"""The time and the memory that it takes to read camera episodes as demonstrations, for a small and a large dataset.

Each dataset is written to a temporary folder, and read in a new process. The figures should grow in step with the data.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import av
import h5py
import numpy as np
import pyarrow as pa
from pyarrow import parquet

import mtsac
from benchmarks import measuring
from mtsac.agents.learner import policy_spec
from mtsac.config.settling import settle
from mtsac.datasets.demonstrations import Demonstrations
from mtsac.datasets.readers import open_episodes

FORMATS = "lerobot-v2", "lerobot-v3", "robomimic", "npz"
STEPS, SIDE = 50, 32
Arrays = Mapping[str, Any]


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    figures = {}
    for name in arguments.formats:
        for count in arguments.episodes:
            with tempfile.TemporaryDirectory() as folder:
                write_dataset(name, Path(folder), count)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    figures[f"{name}, {count} episodes"] = process.submit(_read, folder).result()
    return figures


def write_lerobot(folder: Path, episodes: Iterable[Arrays], version: int, fps: int = 10, **info: Any) -> None:
    """Write a LeRobot dataset. An episode's "task" names its task, and its keys for images become videos."""
    features: dict[str, Any] = {}
    tasks: dict[str, int] = {}
    index, tables, total = [], [], 0
    with ExitStack() as stack:
        videos: dict[Path, _VideoWriter] = {}
        for number, episode in enumerate(episodes):
            columns = dict(episode)
            task, frames = columns.pop("task", "reach"), np.arange(len(columns["action"]))
            row = {"episode_index": number, "tasks": [task], "length": len(frames)}
            for key in [key for key in columns if key.startswith("observation.images.")]:
                pictures = columns.pop(key)
                features[key] = {"dtype": "video", "shape": pictures.shape[1:]}
                path = folder / _video_path(version).format(video_key=key, episode_index=number, file_index=0)
                if path not in videos:
                    videos[path] = _VideoWriter(path, pictures[0], fps, stack)
                span = {"file_index": 0, "from_timestamp": videos[path].seconds}
                videos[path].add(pictures)
                span["to_timestamp"] = videos[path].seconds
                row |= {f"videos/{key}/{name}": value for name, value in span.items() if version == 3}
            columns = {"timestamp": frames / fps, "frame_index": frames} | columns
            columns |= {
                "episode_index": 0 * frames + number,
                "task_index": 0 * frames + tasks.setdefault(task, len(tasks)),
            }
            for key, values in columns.items():
                kind = str(values.dtype) if isinstance(values, np.ndarray) else "language"
                features[key] = {"dtype": kind, "shape": np.shape(values)[1:] or [1]}
            tables.append(pa.table({key: np.asarray(values).tolist() for key, values in columns.items()}))
            index.append(row)
            total += len(frames)
            if version == 2:
                stack.close()
                _write_table(folder / f"data/chunk-000/episode_{number:06d}.parquet", tables.pop())
    names = [{"task_index": number, "task": name} for name, number in tasks.items()]
    (folder / "meta").mkdir(parents=True)
    if version == 2:
        for name, rows in (("episodes", index), ("tasks", names)):
            (folder / f"meta/{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    else:
        _write_table(folder / "data/chunk-000/file-000.parquet", pa.concat_tables(tables))
        _write_table(folder / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(index))
        _write_table(folder / "meta/tasks.parquet", pa.Table.from_pylist(names))
    facts = {"fps": fps, "total_episodes": len(index), "total_frames": total, "video_path": _video_path(version)}
    (folder / "meta/info.json").write_text(json.dumps(facts | {"features": features} | info))


class _VideoWriter:
    """Writes colour frames, or the 12-bit codes of a depth camera. The file is finished when `stack` closes."""

    def __init__(self, path: Path, first: np.ndarray, fps: int, stack: ExitStack) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.seconds, self._fps = 0.0, fps
        self._file = stack.enter_context(av.open(path, "w"))
        is_depth = first.dtype == np.uint16
        self._format = "gray12le" if is_depth else "rgb24"
        options = (
            {"x265-params": "log-level=none:pools=none:frame-threads=1:keyint=1:lossless=1"}
            if is_depth
            else {"crf": "5", "g": "2"}
        )
        self._stream: Any = self._file.add_stream("libx265" if is_depth else "libx264", rate=fps, options=options)
        self._stream.height, self._stream.width = first.shape[:2]
        self._stream.pix_fmt = "gray12le" if is_depth else "yuv420p"
        stack.callback(lambda: self._file.mux(self._stream.encode()))

    def add(self, pictures: np.ndarray) -> None:
        for picture in pictures:
            self._file.mux(self._stream.encode(av.VideoFrame.from_ndarray(picture.squeeze(), format=self._format)))
        self.seconds += len(pictures) / self._fps


def _video_path(version: int) -> str:
    return "videos/{video_key}/" + ("episode_{episode_index:06d}.mp4" if version == 2 else "file-{file_index:03d}.mp4")


def _write_table(path: Path, table: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path)


def _episodes(count: int) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the states, frames and actions of a point that wanders, and that a camera sees as a bright row."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        actions = rng.uniform(-1, 1, (STEPS, 2))
        states = 0.1 * (np.cumsum(actions, 0) - actions)
        frames = np.zeros((STEPS, SIDE, SIDE, 3), np.uint8)
        frames[np.arange(STEPS), (10 * states[:, 0]).astype(int) % SIDE] = 255
        yield states, frames, actions


def write_dataset(name: str, folder: Path, count: int) -> None:
    """Write so many camera episodes in one of the `FORMATS`."""
    episodes = _episodes(count)
    if name.startswith("lerobot"):
        keys = "observation.state", "observation.images.front", "action"
        write_lerobot(folder, (dict(zip(keys, episode, strict=True)) for episode in episodes), int(name[-1]))
        return
    named = (dict(zip(("obs/state", "obs/front", "actions"), episode, strict=True)) for episode in episodes)
    if name == "npz":
        for number, arrays in enumerate(named):
            np.savez(folder / f"{number}.npz", allow_pickle=False, **arrays)
        return
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for number, arrays in enumerate(named):
            file.create_group(f"data/demo_{number}").update(arrays)


def _read(folder: str) -> dict[str, float]:
    observation = {"state": {"shape": [2]}, "front": {"shape": [SIDE, SIDE, 3], "dtype": "uint8"}}
    external = {"observation": observation, "action": {"shape": [2], "low": -1, "high": 1}, "max_steps": STEPS}
    settled = settle(mtsac.load_config({"tasks": [{"name": "point", "external": external}], "demonstrations": folder}))
    spec = policy_spec(settled.config, settled.spaces)
    open_episodes(folder)[0].load()  # so that the libraries' own time and memory do not count
    began, memory_before = time.process_time(), _megabytes("VmRSS")
    open_episodes(folder)
    listed = time.process_time()
    chunks = Demonstrations(settled.config, spec, settled.traits, settled.goal_rules).chunks
    return {
        "seconds to list": round(listed - began, 2),
        "seconds to read and check": round(time.process_time() - listed, 2),
        "MB more at the peak": round(_megabytes("VmHWM") - memory_before),
        "MB that replay needs": round(sum(own.pixels.nbytes + own.numbers.nbytes for own, _ in chunks) / 1e6),
    }


def _megabytes(field: str) -> float:
    """Read this process's resident memory, or its peak. `getrusage` would report the peak of the parent."""
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e6


if __name__ == "__main__":
    parser = measuring.parser("reading", __doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--episodes", type=int, nargs="+", default=[100, 1000], metavar="COUNT")
    measuring.main(parser, measure)
