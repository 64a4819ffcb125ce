"""Encodes pictures as an .mp4 clip. This needs the extra "video"."""

import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mtsac.errors import RunError

if TYPE_CHECKING:
    from PIL.Image import Image

FRAMES_PER_SECOND = 20


def latest_frame(pixels: np.ndarray) -> "Image":
    """Return the newest picture in bytes of the shape (height, width, channels of all stacked frames)."""
    from PIL import Image

    return Image.fromarray(pixels[..., -3:] if pixels.shape[2] % 3 == 0 else pixels[..., -1])


def encode_clip(frames: Iterable[tuple["Image", str]], frames_per_second: float = FRAMES_PER_SECOND) -> bytes:
    """Encode RGB pictures, each with a label to draw in its corner. The first picture sets the clip's size."""
    import imageio_ffmpeg
    from PIL import ImageDraw, ImageFont

    pixels = bytearray()
    for picture, label in frames:
        if not pixels:
            width, height = (side + side % 2 for side in picture.size)  # the codec needs even sides
            font = ImageFont.load_default(max(height // 22, 10))
        labelled = picture.resize((width, height))
        ImageDraw.Draw(labelled).text((8, 6), label, font=font, fill="white", stroke_width=2, stroke_fill="black")
        pixels += labelled.tobytes()
    options = f"-v error -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {frames_per_second} -i - -pix_fmt yuv420p"
    with tempfile.TemporaryDirectory() as scratch:
        command = [imageio_ffmpeg.get_ffmpeg_exe(), *options.split(), "clip.mp4"]
        done = subprocess.run(command, input=pixels, cwd=scratch, capture_output=True, check=False)
        if done.returncode or done.stderr:  # ffmpeg reports some failed writes only in words
            cause = done.stderr.decode(errors="replace").partition("\n")[0] or f"it ended with status {done.returncode}"
            raise RunError(f"ffmpeg cannot write a clip: {cause}. Earlier files are whole. Is there room for it?")
        return Path(scratch, "clip.mp4").read_bytes()
