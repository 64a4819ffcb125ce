"""One task's stored rows, in columns. Each observation is stored once, in its own type."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from mtsac.records.spec import PolicySpec
from mtsac.replay.rows import REWARD_UNKNOWN, Rows
from mtsac.spaces.features import packed, unpacked

_OBSERVED = "numbers", "pixels"


def empty_columns(spec: PolicySpec, capacity: int, labelled: bool) -> dict[str, Tensor]:
    """Those that an update reads, for all tasks."""
    shapes = {
        "numbers": ((2 * capacity, spec.feature_size - spec.byte_size), "float32"),
        "pixels": ((2 * capacity, spec.byte_size), "uint8"),
        "steps": ((capacity, (1 + labelled) * spec.action_size + 2), "float32"),
        "ahead": ((capacity,), "int32"),
        "demonstration": ((capacity,), "bool"),
    }
    # On a CPU they take memory only as they fill, and numpy asks for large pages, which make sampling faster.
    arrays = {name: np.empty((len(spec.task_names), *shape), kind) for name, (shape, kind) in shapes.items()}
    return {name: torch.from_numpy(array).to(torch.get_default_device()) for name, array in arrays.items()}


class Ring:
    """Row i has its observation at i. Those that end a trajectory start no row, and take slots from -1 down.

    The first `kept` rows are never written over. Nor are `pinned` ones: an expert's rows that came later, which the
    writing passes over. Together they take at most half of the ring.
    """

    def __init__(self, columns: Mapping[str, Tensor]) -> None:
        self.columns, self.capacity = columns, len(columns["steps"])
        self.kept = self.added = self._ends = 0
        self._ahead = columns["ahead"].cpu().numpy()
        self._taken, self.solved, self._relabelled, self._pinned = np.zeros((4, self.capacity), bool)
        self._pinned_count = 0
        self._episode = np.zeros(self.capacity, np.int32)

    @property
    def size(self) -> int:
        return min(self.kept + self.added, self.capacity)

    def write(self, rows: Rows, numbers: np.ndarray, pixels: np.ndarray) -> np.ndarray:
        """Return where the rows went."""
        room = self.capacity - self.kept - self._pinned_count
        rows, pins, numbers, pixels = self._with_pins(rows.only(slice(-room, None)), numbers, pixels)
        places, passed = self._next_places(len(rows.at))
        index, slots = places[:-1], np.zeros(len(numbers), np.int32)
        self._mark_ends(index, taken=False)
        self._mark_ends(places[-1:] if len(index) < room else places[:0], taken=True)  # the oldest row that stays
        ends = np.setdiff1d(rows.ahead, rows.at)
        free = np.flatnonzero(~self._taken[: self._ends + len(ends)])[: len(ends)]
        self._taken[free], self._ends = True, int(free.max(initial=self._ends - 1)) + 1
        slots[rows.at], slots[ends], seen = index, -1 - free, np.concatenate([rows.at, ends])
        self._put(slots[seen], numbers=numbers[seen], pixels=pixels[seen])
        self._put(index, steps=rows.steps, ahead=slots[rows.ahead], demonstration=rows.demonstration)
        # In hindsight successes are so many that they would crowd a task's demonstrations out of its batches.
        solved = rows.solved & (not self._relabelled[: self.kept].any())
        self._ahead[index], self.solved[index] = slots[rows.ahead], solved | rows.demonstration
        self._relabelled[index], self._episode[index] = rows.relabelled, rows.episode
        self._pinned[index], self._pinned_count = pins, self._pinned_count + int(pins.sum())
        self.added += passed
        if keys := set(rows.episode[solved & ~rows.relabelled].tolist()) - {0}:  # in their earlier pieces too
            self.solved[: self.size] |= np.isin(self._episode[: self.size], np.fromiter(keys, np.int32))
        return index

    def keep(self) -> None:
        """What has been written so far stays for good."""
        self.kept, self.added = self.size, 0
        self._unpin()

    def clear(self) -> None:
        """Drop all rows, also those that were kept."""
        self._mark_ends(np.arange(self.size), taken=False)
        self.kept = self.added = 0
        self._unpin()

    def forget_kept_rewards(self) -> None:
        """Leave the kept rows only to be imitated."""
        steps = self.columns["steps"]
        steps[: self.kept, -2], steps[: self.kept, -1] = 0.0, REWARD_UNKNOWN

    def forget(self, only_relabelled: bool) -> None:
        stays = np.roll(np.arange(self.kept, self.size), -self.added)
        stays = stays[~self._relabelled[stays] & only_relabelled]
        state = self.state()
        observed = [np.concatenate([state[name], state[f"last_{name}"]]) for name in _OBSERVED]
        rows = Rows._make([np.arange(self.size), *(state[name] for name in Rows._fields[1:-1]), self._episode])
        rows = rows._replace(ahead=rows.ahead % max(len(observed[0]), 1))  # an end's slot counts from the back
        self._mark_ends(np.arange(self.kept, self.size), taken=False)
        self.added = 0
        self._unpin()
        self.write(rows.only(stays), *observed)

    def state(self) -> dict[str, np.ndarray]:
        """On a CPU these are views, so saving copies nothing."""
        columns = {name: column[: self.size].cpu().numpy() for name, column in self.columns.items()}
        ends = {
            f"last_{name}": self.columns[name][2 * self.capacity - self._ends :].cpu().numpy() for name in _OBSERVED
        }
        flags = {"solved": self.solved[: self.size], "relabelled": self._relabelled[: self.size]}
        flags["pinned"] = self._pinned[: self.size]
        return columns | ends | flags | {"counts": np.array([self.kept, self.added])}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        (self.kept, self.added), self._ends = saved["counts"].tolist(), len(saved["last_numbers"])
        index, width = np.arange(self.size), self.columns["pixels"].shape[1]
        for prefix, slots in (("", index), ("last_", np.arange(-self._ends, 0))):
            numbers, pixels = (saved[prefix + name] for name in _OBSERVED)
            if pixels.shape[1] != width:
                numbers, pixels = packed(unpacked(numbers, pixels), width)
            self._put(slots, numbers=numbers, pixels=pixels)
        self._put(index, **{name: saved[name] for name in ("steps", "ahead", "demonstration")})
        self._ahead[index], self.solved[index], self._relabelled[index] = (
            saved[name] for name in ("ahead", "solved", "relabelled")
        )
        self._pinned[index], self._pinned_count = saved["pinned"], int(saved["pinned"].sum())
        self._mark_ends(index, taken=True)

    def _next_places(self, count: int) -> tuple[np.ndarray, int]:
        """Return the places of so many new rows and of the row after them, and how far the writing moves on."""
        ahead = np.arange(count + 1 + self._pinned_count)
        places = self.kept + (self.added + ahead) % (self.capacity - self.kept)
        if not self._pinned_count:
            return places, count
        free = np.flatnonzero(~self._pinned[places])[: count + 1]
        places = np.append(places[free], places[free[0]])[: count + 1]  # if they fill the ring, the first follows them
        return places, int(free[count - 1]) + 1 if count else 0

    def _with_pins(
        self, rows: Rows, numbers: np.ndarray, pixels: np.ndarray
    ) -> tuple[Rows, np.ndarray, np.ndarray, np.ndarray]:
        """Choose the rows to pin. They get their own copy of each next observation that an unpinned row holds."""
        pins = rows.demonstration & (
            np.cumsum(rows.demonstration) <= self.capacity // 2 - self.kept - self._pinned_count
        )
        if not pins.any():
            return rows, pins, numbers, pixels
        borrowing = pins & ~np.isin(rows.ahead, rows.at[pins])
        borrowed, places = np.unique(rows.ahead[borrowing], return_inverse=True)
        ahead = rows.ahead.copy()
        ahead[borrowing] = len(numbers) + places
        numbers, pixels = (np.concatenate([array, array[borrowed]]) for array in (numbers, pixels))
        return rows._replace(ahead=ahead), pins, numbers, pixels

    def _unpin(self) -> None:
        self._pinned[:], self._pinned_count = False, 0

    def _mark_ends(self, index: np.ndarray, taken: bool) -> None:
        ahead = self._ahead[index[index < self.size]]
        self._taken[-1 - ahead[ahead < 0]] = taken

    def _put(self, index: np.ndarray, **arrays: np.ndarray) -> None:
        for name, array in arrays.items():
            if (column := self.columns[name]).is_cpu:
                column.numpy()[index] = array  # which has less overhead
            else:
                column[torch.from_numpy(index)] = torch.tensor(np.ascontiguousarray(array), device=column.device)
