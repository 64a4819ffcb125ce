"""Decodes the frames of cameras, from picture files and from videos."""

import functools
import io
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from mtsac.errors import require_extra

_FORMATS = "PNG", "JPEG", "TIFF", "WEBP", "BMP"


def decode_pictures(files: Sequence[bytes]) -> np.ndarray:
    """Decode picture files into an array of frames, height, width and channels."""
    require_extra("reading pictures", "PIL", "lerobot")
    from PIL import Image

    return np.stack([np.atleast_3d(np.asarray(Image.open(io.BytesIO(file), formats=_FORMATS))) for file in files])


class Video:
    """An open MP4 file. It stays open while it is referred to, because opening a long video takes long."""

    def __init__(self, path: Path) -> None:
        require_extra("reading videos", "av", "lerobot")
        import av

        self.path = path
        resources = ExitStack()
        weakref.finalize(self, resources.close)
        # The file is opened here, or a name in a dataset could make FFmpeg fetch an address.
        self._container: Any = resources.enter_context(av.open(resources.enter_context(path.open("rb")), format="mp4"))
        self._time_base = av.time_base
        # By itself, each frame would set up a converter of its own. Since PyAV 17, that also starts threads, and waking
        # them takes longer than converting a small frame.
        options: dict[str, Any] = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}
        self._convert: Any = functools.partial(av.video.reformatter.VideoReformatter().reformat, **options)

    def frames_at(self, times: np.ndarray, tolerance: float, pixel_format: str) -> np.ndarray:
        """Decode the frame that is nearest to each of these rising times. A ValueError names a time without any."""
        frames = None
        for row, (time, frame) in enumerate(zip(times, self._nearest_frames(times, tolerance), strict=True)):
            if frame is None or abs(frame.time - time) > tolerance:
                raise ValueError(f"{self.path.name} lacks frames: it has none for the timestamp {time:.3f} s")
            pixels = np.atleast_3d(self._convert(frame, format=pixel_format).to_ndarray())
            if frames is None:
                frames = np.empty((len(times), *pixels.shape), pixels.dtype)
            frames[row] = pixels
        assert frames is not None, "an episode has at least one row"
        return frames

    def _nearest_frames(self, times: np.ndarray, tolerance: float) -> Iterator[Any]:
        self._container.seek(max(int((times[0] - tolerance) * self._time_base), 0))
        decoded = self._container.decode(video=0)
        nearest, following = next(decoded, None), next(decoded, None)
        for time in times:
            while nearest and following and abs(following.time - time) <= abs(nearest.time - time):
                nearest, following = following, next(decoded, None)
            yield nearest
