"""Storage for stacks of frames, in which a frame takes memory once however many observations show it.

Each task has a pool of planes for each stack (see `stacks.py`). A stored observation holds an index into that pool for
each of its planes. Two planes share an entry only if their bytes are equal. An image whose frames do not overlap from
one decision to the next, such as RGBD, is therefore stored exactly too. Such an image only takes more entries.
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtsac.replay.stacks import Stack

_GROWTH_BETWEEN_SWEEPS = 1 / 32  # the share of a pool's entries that may be added before unused entries are sought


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
    """The distinct planes of one stack in one task's replay.

    The pool does not count references. From time to time its ring lists the entries that are still in use, and `sweep`
    frees all others. Free entries are filled lowest first, so that a CPU's memory is touched only as far as needed.
    """

    def __init__(self, stack: Stack, entries: Tensor) -> None:
        self.stack = stack
        self.entries = entries  # [entries, plane size]
        self._digests: list[bytes | None] = []  # for each entry up to the highest in use. None if free or restored.
        self._entry_of: dict[bytes, int] = {}
        self._free = np.zeros(0, np.intp)  # the free entries below the highest in use
        self._added_since_sweep = 0

    def has_room_for(self, planes: Planes) -> bool:
        never_used = len(self.entries) - len(self._digests)
        return self._count_new(planes) <= len(self._free) + never_used

    def needs_sweep_before(self, planes: Planes) -> bool:
        """Return whether to look for unused entries before these planes are added."""
        if self._count_new(planes) <= len(self._free):
            return False
        is_due = self._added_since_sweep >= math.ceil(_GROWTH_BETWEEN_SWEEPS * len(self._digests))
        return is_due or not self.has_room_for(planes)

    def sweep(self, entries_in_use: np.ndarray) -> None:
        """Free all entries but these. A freed entry keeps its bytes until `add` fills it again."""
        is_used = np.zeros(max(len(self._digests), entries_in_use.max(initial=-1) + 1), bool)
        is_used[entries_in_use] = True
        self._digests += [None] * (len(is_used) - len(self._digests))
        unused = np.flatnonzero(~is_used)
        for entry in unused.tolist():
            if (digest := self._digests[entry]) is not None:
                del self._entry_of[digest]
                self._digests[entry] = None
        end = int(entries_in_use.max(initial=-1)) + 1
        del self._digests[end:]
        self._free = unused[unused < end]
        self._added_since_sweep = 0

    def add(self, planes: Planes) -> np.ndarray:
        """Store the planes that the pool lacks. Return the entry of every plane, as [observations, planes]."""
        new = {digest: plane for plane, digest in enumerate(planes.digests) if digest not in self._entry_of}
        reused, self._free = self._free[: len(new)], self._free[len(new) :]
        appended = len(self._digests) + np.arange(len(new) - len(reused))
        self._digests += [None] * len(appended)
        entries = np.concatenate([reused, appended])
        for digest, entry in zip(new, entries.tolist(), strict=True):
            self._digests[entry] = digest
            self._entry_of[digest] = entry
        write_rows(self.entries, entries, planes.pixels[list(new.values())])
        self._added_since_sweep += len(new)
        return np.array([self._entry_of[digest] for digest in planes.digests], np.int32).reshape(-1, self.stack.planes)

    def state(self) -> np.ndarray:
        return self.entries[: len(self._digests)].cpu().numpy()

    def restore(self, saved: np.ndarray) -> None:
        """Take saved entries. New planes are not compared with them, which saves hashing the whole pool."""
        write_rows(self.entries, np.arange(len(saved)), saved)
        self._digests = [None] * len(saved)
        self._entry_of = {}
        self._free = np.zeros(0, np.intp)
        self._added_since_sweep = len(saved)

    def _count_new(self, planes: Planes) -> int:
        return len({digest for digest in planes.digests if digest not in self._entry_of})


def write_rows(tensor: Tensor, index: np.ndarray, rows: np.ndarray) -> None:
    """Set `tensor[index] = rows`, on whichever device the tensor is."""
    if tensor.is_cpu:
        tensor.numpy()[index] = rows  # numpy has less overhead than torch
    else:
        tensor[torch.from_numpy(index)] = torch.tensor(np.ascontiguousarray(rows), device=tensor.device)
