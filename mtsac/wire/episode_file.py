"""The format of the file in which a client's episode waits in the outbox, and travels to the trainer.

The file is written front to back while the episode runs: a row for each observation, then a trailer, and then a footer.
docs/reference/formats.md has its layout.
"""

import json
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import msgpack
import msgspec
import numpy as np
from msgspec import Struct

from mtsac.envs.external import action_tree_of
from mtsac.errors import BadMessage
from mtsac.records.experience import Recording, checked_info
from mtsac.settings.schema import Count, External
from mtsac.wire import codec
from mtsac.wire.messages import EvalJobRef, Id

_MAGIC = b"mtsac-4\n"
_FOOTER = struct.Struct("<QI8s")  # the trailer's length, the CRC-32 of all before the footer, and the magic
_FORMAT_3 = b"mtsac/3"
_TRAILER_ROOM = 4 * 2**20  # the most bytes that a trailer may take, apart from its rewards

Column = tuple[str, str, tuple[Count, ...]]  # an observation key, its dtype and its shape


class DamagedEpisode(BadMessage):
    """The file's bytes differ from those that were written."""


class Trailer(Struct, frozen=True, kw_only=True):
    """The facts that are known only at an episode's end. A discarded episode has no rewards, and no rows."""

    id: Id
    task: str
    purpose: Literal["training", "score", "demonstration"]
    version: Count | None
    columns: tuple[Column, ...]
    action_shape: tuple[Count, ...]
    rewards: bytes  # a float64 for each step
    terminated: bool
    success: bool | None
    cut: bool
    claim: EvalJobRef | None
    info: str = "{}"  # the loop's own values, as JSON
    has_base: bool = False  # each row has the base's action too


def columns_of(external: External) -> tuple[Column, ...]:
    return tuple((name, np.dtype(space.dtype).name, space.shape) for name, space in external.arrays.items())


def encode_row(observation: Iterable[np.ndarray], action: Any, corrected: bool, base: Any = None) -> list[bytes]:
    """Encode an observation, in its declared dtypes, with the flat action that followed it, and the base's if any."""
    row = [*(array.tobytes() for array in observation), np.asarray(action, float).tobytes(), bytes([corrected])]
    return row if base is None else [*row, np.asarray(base, float).tobytes()]


def encode_end(trailer: Trailer, checksum_of_rows: int) -> bytes:
    """Encode the trailer and the footer, which complete the file."""
    encoded = msgspec.msgpack.encode(trailer)
    return encoded + _FOOTER.pack(len(encoded), zlib.crc32(encoded, checksum_of_rows), _MAGIC)


def largest_size(external: External) -> int:
    """Return the most bytes that an episode of this task can take."""
    row_bytes = _row_type(columns_of(external), action_tree_of(external).flat_shape, has_base=True).itemsize
    return (external.max_steps + 1) * (row_bytes + 8) + _TRAILER_ROOM


def decode(content: memoryview) -> tuple[Recording, EvalJobRef | None]:
    """Read an episode. Its observations are views of `content`, which may be a mapped file of any size."""
    try:
        return _decode_format_3(content) if _FORMAT_3 in bytes(content[:12]) else _decode(content)
    except (ValueError, TypeError, LookupError, RecursionError, struct.error, msgpack.UnpackException) as error:
        raise DamagedEpisode(f"its file is damaged ({str(error)[:200]})") from None


def _decode(content: memoryview) -> tuple[Recording, EvalJobRef | None]:
    body = content[: -_FOOTER.size]
    length, checksum, magic = _FOOTER.unpack(content[-_FOOTER.size :])
    if (checksum, magic) != (zlib.crc32(body), _MAGIC):
        raise ValueError("it does not match its checksum")
    trailer = msgspec.msgpack.decode(body[-length:], type=Trailer)
    rows = np.frombuffer(body[:-length], _row_type(trailer.columns, trailer.action_shape, trailer.has_base))
    recording = Recording(
        id=trailer.id,
        task=trailer.task,
        purpose=trailer.purpose,
        version=trailer.version,
        observations={name: rows[str(index)] for index, (name, _, _) in enumerate(trailer.columns)},
        actions=rows["action"][:-1].copy(),
        rewards=np.frombuffer(trailer.rewards),
        corrected=rows["corrected"][:-1].copy(),
        terminated=trailer.terminated,
        success=trailer.success,
        cut=trailer.cut,
        info=checked_info(json.loads(trailer.info)),
        base_actions=rows["base"][:-1].copy() if trailer.has_base else None,
    )
    return recording, trailer.claim


def _decode_format_3(content: memoryview) -> tuple[Recording, None]:
    """Read an outbox file of format 3, which holds the frames of a whole request.

    Any job that it answered was given out before the trainer was upgraded, so the job is dropped.
    """
    _, header, *arrays = msgpack.unpackb(content)
    return codec.with_arrays(msgpack.unpackb(header)["body"]["recording"], arrays, Recording), None


def _row_type(columns: Sequence[Column], action_shape: tuple[int, ...], has_base: bool) -> np.dtype[Any]:
    observation = [(str(index), dtype, shape) for index, (_, dtype, shape) in enumerate(columns)]
    base = [("base", "float64", action_shape)] if has_base else []
    return np.dtype([*observation, ("action", "float64", action_shape), ("corrected", "bool", ()), *base])
