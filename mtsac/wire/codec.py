"""Encodes a message as frames of bytes: the protocol version, a msgpack header, and the raw bytes of each array."""

from collections.abc import Sequence
from typing import Any, TypeVar

import msgpack
import msgspec
import numpy as np

from mtsac.errors import BadMessage
from mtsac.wire.messages import PROTOCOL, Answer, Request

MAX_HEADER_BYTES = 8 * 2**20  # room for the largest piece
MAX_MESSAGE_BYTES = 2**30
MAX_FRAMES = 4096

_MAGIC = b"mtsac/"
_DTYPES = frozenset(("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"))
_DTYPE_NAMES = {np.dtype(name): name for name in _DTYPES}

M = TypeVar("M", Request, Answer)
T = TypeVar("T")


class OtherProtocol(BadMessage):
    """The message is from a release of mtsac with another protocol version."""


def encode(message: Request | Answer) -> list[bytes]:
    arrays: list[bytes] = []

    def describe(array: np.ndarray) -> list[Any]:
        """Move an array into a frame of its own, and return what stands for it in the header."""
        arrays.append(array.tobytes())
        return [len(arrays) - 1, _DTYPE_NAMES[array.dtype], array.shape]

    header = msgpack.packb(msgspec.to_builtins(message, enc_hook=describe, builtin_types=(bytes,)))
    return [b"%s%d" % (_MAGIC, PROTOCOL), header, *arrays]


def decode(frames: Sequence[bytes], kind: type[M]) -> M:
    """Decode and type-check a message, or raise `BadMessage`. Its arrays are read-only."""
    if not 2 <= len(frames) <= MAX_FRAMES or not frames[0].startswith(_MAGIC):
        raise BadMessage("not an mtsac message")
    if frames[0] != b"%s%d" % (_MAGIC, PROTOCOL):
        other_protocol = frames[0][len(_MAGIC) :][:10].decode(errors="replace")
        raise OtherProtocol(f"the other side speaks protocol {other_protocol}, and this one {PROTOCOL}")
    if len(frames[1]) > MAX_HEADER_BYTES or sum(map(len, frames)) > MAX_MESSAGE_BYTES:
        raise BadMessage("too large")
    try:
        return with_arrays(msgpack.unpackb(frames[1]), frames[2:], kind)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, msgpack.UnpackException) as error:
        raise BadMessage(f"malformed: {str(error)[:200]}") from None


def with_arrays(header: object, frames: Sequence[bytes], kind: type[T]) -> T:
    """Build a `kind` from a header's plain values. In the header, an array is a frame's index, a dtype and a shape."""
    unused = dict(enumerate(frames))

    def rebuild(_: type, description: Any) -> np.ndarray:
        index, dtype, shape = description
        if dtype not in _DTYPES or not isinstance(shape, list) or min(shape, default=0) < 0:
            raise ValueError("unsupported array")
        return np.frombuffer(unused.pop(index), dtype).reshape(shape)

    return msgspec.convert(header, kind, dec_hook=rebuild)
