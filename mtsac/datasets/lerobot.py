"""LeRobot's datasets. Version 2 has files for each episode, and version 3 many episodes in each file."""

import functools
import io
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from mtsac.errors import first_line, require_extra


@dataclass
class Frames:
    """One camera's in one episode. They are decoded only if they are read."""

    key: str
    shape: tuple[int, ...]
    decode: Callable[[], Iterator[np.ndarray]]

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        key, count = self.key, self.shape[0]
        require_extra("reading LeRobot's frames", "av", "lerobot")
        try:
            frames = list(itertools.islice(self.decode(), count))
        except Exception as error:
            raise ValueError(f"cannot decode the frames of '{key}' ({first_line(error)})") from None
        if len(frames) < count:
            raise ValueError(f"'{key}' has {len(frames)} frames for {count} steps")
        return np.stack(frames)


def episodes(path: Path, info: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    features = {name: feature for name, feature in info["features"].items() if feature["dtype"] != "string"}
    index = (parquet.read_table(file).to_pylist() for file in sorted(path.glob("meta/episodes/*/*.parquet")))
    facts = {row["episode_index"]: row for rows in index for row in rows}
    for file in sorted(path.glob("data/*/*.parquet")):
        table = parquet.read_table(file, columns=[name for name, one in features.items() if one["dtype"] != "video"])
        numbers = {
            name: _array(table[name], feature["shape"])
            for name, feature in features.items()
            if feature["dtype"] not in ("image", "video")
        }
        owner = numbers["episode_index"].ravel()
        for rows in np.split(np.arange(len(owner)), np.flatnonzero(np.diff(owner)) + 1):
            episode, columns = int(owner[rows[0]]), dict[str, Any]()
            for name, feature in features.items():
                if name in numbers:
                    columns[name] = numbers[name][rows]
                    continue
                if feature["dtype"] == "image":
                    decode = functools.partial(_pictures, table[name].slice(rows[0], len(rows)))
                else:
                    decode = functools.partial(_video, path, info, name, episode, facts.get(episode, {}))
                columns[name] = Frames(name, (len(rows), *feature["shape"]), decode)
            yield f"episode {episode}", columns


def _array(column: Any, shape: list[int]) -> np.ndarray:
    values = column.combine_chunks()
    while pa.types.is_nested(values.type) or isinstance(values, pa.ExtensionArray):
        values = values.storage if isinstance(values, pa.ExtensionArray) else values.flatten()
    return np.reshape(values.to_numpy(zero_copy_only=False), (len(column), *shape))


def _pictures(column: Any) -> Iterator[np.ndarray]:
    from PIL import Image

    return (np.atleast_3d(np.asarray(Image.open(io.BytesIO(one["bytes"])))) for one in column.to_pylist())


def _video(path: Path, info: dict[str, Any], key: str, episode: int, facts: dict[str, Any]) -> Iterator[np.ndarray]:
    import av

    place = {name: facts.get(f"videos/{key}/{name}") for name in ("chunk_index", "file_index")}
    place |= {"video_key": key, "episode_index": episode, "episode_chunk": episode // info["chunks_size"]}
    start = facts.get(f"videos/{key}/from_timestamp", 0.0) - 0.5 / info["fps"]
    # Opened here, or a name in the dataset could make FFmpeg fetch an address.
    with (path / info["video_path"].format(**place)).open("rb") as file, av.open(file, format="mp4") as video:
        video.seek(max(int(start * av.time_base), 0))
        for frame in video.decode(video=0):
            if frame.time >= start:
                yield frame.to_ndarray(format="rgb24")
