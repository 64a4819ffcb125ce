"""Storage for stacks of frames, in which a frame takes memory once however many observations show it.

Each task has a pool of planes for each stack (see `stacks.py`). A stored observation holds an index into that pool for
each of its planes. Two planes share an entry only if their bytes are equal. An image whose frames do not overlap from
one decision to the next, such as RGBD, is therefore stored exactly too. Such an image only takes more entries.
"""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtsac.replay.allocator import Allocator
from mtsac.replay.stacks import Stack


class Planes(NamedTuple):
    """The planes of one stack in several observations, ready to go into a pool."""

    pixels: np.ndarray  # [observations * planes, plane size]
    digests: list[bytes]

    @classmethod
    def cut_from(cls, pixels: np.ndarray, stack: Stack) -> "Planes":
        images = pixels[:, stack.columns].reshape(len(pixels), stack.plane_size, stack.planes)
        planes = np.ascontiguousarray(images.swapaxes(1, 2)).reshape(-1, stack.plane_size)
        # A cryptographic digest stands for the bytes, so that nothing has to be read back from a GPU to compare them.
        return cls(planes, [hashlib.sha256(plane).digest() for plane in planes])


class PlanePool:
    """The distinct planes of one stack in one task's replay. Its ring says from time to time which are still in use."""

    def __init__(self, stack: Stack, entries: Tensor) -> None:
        self.stack = stack
        self.entries = entries  # [entries, plane size]
        self._allocator = Allocator(len(entries))
        self._entry_of: dict[bytes, int] = {}  # by digest
        self._digest_of: dict[int, bytes] = {}  # by entry. Restored entries have none.

    def has_room_for(self, planes: Planes) -> bool:
        return self._allocator.has_room_for(self._count_new(planes))

    def needs_sweep_before(self, planes: Planes) -> bool:
        return self._allocator.needs_sweep_before(self._count_new(planes))

    def sweep(self, entries_in_use: np.ndarray) -> None:
        """Free all entries but these. A freed entry keeps its bytes until `add` fills it again."""
        for entry in self._allocator.sweep(entries_in_use).tolist():
            if entry in self._digest_of:
                del self._entry_of[self._digest_of.pop(entry)]

    def add(self, planes: Planes) -> np.ndarray:
        """Store the planes that the pool lacks. Return the entry of every plane, as [observations, planes]."""
        new = {digest: plane for plane, digest in enumerate(planes.digests) if digest not in self._entry_of}
        entries = self._allocator.take(len(new))
        for digest, entry in zip(new, entries.tolist(), strict=True):
            self._digest_of[entry] = digest
            self._entry_of[digest] = entry
        write_rows(self.entries, entries, planes.pixels[list(new.values())])
        return np.array([self._entry_of[digest] for digest in planes.digests], np.int32).reshape(-1, self.stack.planes)

    def state(self) -> np.ndarray:
        return self.entries[: self._allocator.end].cpu().numpy()

    def restore(self, saved: np.ndarray) -> None:
        """Take saved entries. New planes are not compared with them, which saves hashing the whole pool."""
        write_rows(self.entries, np.arange(len(saved)), saved)
        self._allocator.restore(len(saved))
        self._entry_of, self._digest_of = {}, {}

    def _count_new(self, planes: Planes) -> int:
        return len({digest for digest in planes.digests if digest not in self._entry_of})


def write_rows(tensor: Tensor, index: np.ndarray, rows: np.ndarray) -> None:
    """Set `tensor[index] = rows`, on whichever device the tensor is."""
    if tensor.is_cpu:
        tensor.numpy()[index] = rows  # numpy has less overhead than torch
    else:
        tensor[torch.from_numpy(index)] = torch.tensor(np.ascontiguousarray(rows), device=tensor.device)
