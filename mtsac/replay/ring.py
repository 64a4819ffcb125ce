"""The ring buffer that holds one task's rows, and the tensors that it stores them in."""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from mtsac.errors import InputError
from mtsac.machine import usable_memory
from mtsac.records.spec import PolicySpec
from mtsac.replay.allocator import Allocator
from mtsac.replay.links import Observations, links_within, windows
from mtsac.replay.plane_pool import PlanePool, Planes, write_rows
from mtsac.replay.rows import REWARD_UNKNOWN, Rows, row_bytes
from mtsac.replay.stacks import Stack, stacks_of, unstacked_size, without_stacks
from mtsac.settings.schema import SacSettings
from mtsac.spaces.features import packed, unpacked

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

# The share of the memory up to which replay may grow if stacks of frames overlap less than was expected.
# A CPU's memory is taken only when it is needed. A GPU's memory is taken at the start.
_CPU_SHARE = 0.5
_GPU_SHARE = 0.25
_DROPPED_SHARE = 1 / 8  # of the rows, each time that a pool of planes is full
_BYTES_AT_ONCE = 2**24  # of saved observations that are converted together


def count_slots(spec: PolicySpec, settings: SacSettings) -> int:
    """Return how many observations a task's ring has room for. On a CPU, only those in use take memory."""
    capacity, history = settings.replay_size, spec.acting.history
    # Each row may need a spare slot for its next observation. A row from hindsight also has its own earlier ones.
    return capacity + capacity * (history if settings.hindsight else 1) + 2 * (history - 1)


def empty_columns(spec: PolicySpec, settings: SacSettings, labelled: bool) -> dict[str, Tensor]:
    """Return the tensors that hold the rows of all tasks, on the default device. The first axis is the task."""
    capacity, slots, has_history = settings.replay_size, count_slots(spec, settings), spec.acting.history > 1
    actions = 2 if labelled else 1
    shapes = {
        "numbers": ((slots, spec.feature_size - spec.byte_size), "float32"),
        "pixels": ((slots, unstacked_size(spec)), "uint8"),
        "steps": ((slots if has_history else capacity, actions * spec.action_size + 2), "float32"),
        "ahead": ((capacity,), "int32"),
        "demonstration": ((capacity,), "bool"),
    }
    if has_history:
        shapes["behind"] = ((slots,), "int32")
    for stack in stacks_of(spec):
        shapes[stack.name] = ((_pool_size(spec, stack, capacity, slots), stack.plane_size), "uint8")
    columns = {name: _unwritten((len(spec.task_names), *shape), dtype) for name, (shape, dtype) in shapes.items()}
    for stack in stacks_of(spec):  # Indices start at 0, so that even an unwritten slot points into its pool.
        zeros = np.zeros((len(spec.task_names), slots, stack.planes), "int32")
        columns[stack.index_name] = torch.from_numpy(zeros).to(torch.get_default_device())
    return columns


def _unwritten(shape: tuple[int, ...], dtype: str) -> Tensor:
    if torch.get_default_device().type != "cpu":
        return torch.empty(shape, dtype=getattr(torch, dtype))
    # This takes memory only as it fills, and numpy asks for large pages, which make sampling faster.
    return torch.from_numpy(np.empty(shape, dtype))


def _pool_size(spec: PolicySpec, stack: Stack, capacity: int, slots: int) -> int:
    """Return how many planes one task's pool can hold. A compiled update needs that size to be fixed.

    If the memory allows, the pool has room for the worst case, in which no two planes are equal. The pool always has
    room for twice the expected number of planes.
    """
    device = torch.get_default_device()
    if device.type == "cuda":
        memory = _GPU_SHARE * torch.cuda.get_device_properties(device).total_memory
    else:
        memory = _CPU_SHARE * usable_memory()
    expected_bytes = len(spec.task_names) * capacity * row_bytes(spec)
    affordable = int(max(memory / expected_bytes, 2) * capacity * stack.new_planes)
    worst_case = slots * stack.planes
    return min(affordable, worst_case)


class Ring:
    """One task's rows, of which the oldest is overwritten when the ring is full.

    Each observation is stored once, in a *slot* of the observation columns. Row i has its observation in slot i, and
    `ahead[i]` is the slot of the observation that it bootstraps from. The last observation of a trajectory starts no
    row. It takes a *spare slot*: these count from the back of the columns, as -1, -2 and so on.

    With a `history` above 1, `behind[slot]` is the slot of the observation at the decision before, and `steps[slot]`
    begins with the action that was taken there. An earlier observation that is no row's own takes a spare slot too.

    Two kinds of rows are never overwritten. The first `kept` rows are the demonstrations that the run was given.
    *Pinned* rows are expert steps that came later, and writing skips them. Rows are pinned only while the two kinds
    together take at most half of the ring.
    """

    def __init__(self, columns: Mapping[str, Tensor], stacks: Sequence[Stack] = (), history: int = 1) -> None:
        self.columns = columns
        self.capacity = len(columns["ahead"])
        self.kept = 0
        self.added = 0  # how far writing has moved on since the kept rows, over all laps
        self.solved = np.zeros(self.capacity, bool)  # for each row: whether its episode succeeded
        self._relabelled = np.zeros(self.capacity, bool)
        self._episode = np.zeros(self.capacity, np.int32)
        self._pinned = np.zeros(self.capacity, bool)
        self._pinned_count = 0
        self._ahead = columns["ahead"].cpu().numpy()  # a copy on the host, if the column is on a GPU
        self._history = history
        self._behind = columns["behind"].cpu().numpy() if history > 1 else np.zeros(0, np.int32)
        self._spares = Allocator(len(columns["numbers"]) - self.capacity)  # entry i is the spare slot -1 - i
        self._stacks = stacks
        self._pools = [PlanePool(stack, columns[stack.name]) for stack in stacks]
        self._observation_columns = ["numbers", "pixels", *(stack.index_name for stack in stacks)]
        if history > 1:
            self._observation_columns += ["steps", "behind"]
        self._has_dropped_rows = False  # because a pool was full

    @property
    def size(self) -> int:
        return min(self.kept + self.added, self.capacity)

    def write(self, rows: Rows, observations: Observations) -> np.ndarray:
        """Store rows, whose `at` and `ahead` index `observations`. Return the places that have changed."""
        rows = rows.only(slice(-self._room, None))
        arrays = {"numbers": observations.numbers, "pixels": observations.pixels}
        if self._history > 1:
            other_columns = rows.steps.shape[1] - observations.actions.shape[1]
            arrays |= {"steps": np.pad(observations.actions, [(0, 0), (0, other_columns)])}
            arrays |= {"behind": observations.behind}
        return self._write_with_stacks(rows, arrays) if self._pools else self._write(rows, arrays)

    def slots_used_by(self, places: np.ndarray) -> np.ndarray:
        """List the slots that the rows in these places need. A slot may be listed several times."""
        return windows(self._behind, np.concatenate([places, self._ahead[places]]), self._history).ravel()

    def keep(self) -> None:
        """Protect all rows that have been written so far from ever being overwritten."""
        if self._has_dropped_rows:
            raise InputError(f"a task's demonstrations do not fit into its replay. {self._why_pools_are_full()}")
        self.kept = self.size
        self.added = 0
        self._unpin()

    def clear(self) -> None:
        """Drop all rows, including the kept rows."""
        self.kept = self.added = 0
        self._sweep_spares(np.arange(0))
        self._has_dropped_rows = False
        self._unpin()

    def forget_kept_rewards(self) -> None:
        """Mark the rewards of the kept rows as unknown, so that those rows are only imitated."""
        steps = self.columns["steps"]
        steps[: self.kept, -2] = 0.0
        steps[: self.kept, -1] = REWARD_UNKNOWN

    def forget(self, only_relabelled: bool) -> None:
        """Drop all rows but the kept rows. With `only_relabelled`, drop just the rows that hindsight made."""
        places = self._places_in_order()
        self._reduce_to(places[~self._relabelled[places]] if only_relabelled else places[:0])

    def state(self) -> Arrays:
        """Return the arrays to save. On a CPU they are views, so saving copies nothing."""
        state = {name: self.columns[name][: self.size].cpu().numpy() for name in ("steps", "ahead", "demonstration")}
        for name in self._observation_columns:
            state[name] = self.columns[name][: self.size].cpu().numpy()
            state[f"last_{name}"] = self.columns[name][len(self.columns[name]) - self._spares.end :].cpu().numpy()
        for pool in self._pools:
            state[pool.stack.name] = pool.state()
        return state | {
            "solved": self.solved[: self.size],
            "relabelled": self._relabelled[: self.size],
            "pinned": self._pinned[: self.size],
            "counts": np.array([self.kept, self.added]),
        }

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """Fill an empty ring from what `state` returned, in this release or an earlier one."""
        self.kept, self.added = saved["counts"].tolist()
        self._spares.restore(len(saved["last_numbers"]))
        places = np.arange(self.size)
        slots_by_prefix = {"": places, "last_": np.arange(-self._spares.end, 0)}
        if saved["pixels"].shape[1] == self.columns["pixels"].shape[1] and all(s.name in saved for s in self._stacks):
            for pool in self._pools:
                self._require_room_to_restore(len(saved[pool.stack.name]) <= len(pool.entries))
                pool.restore(saved[pool.stack.name])
            for prefix, slots in slots_by_prefix.items():
                self._put(slots, **{name: saved[prefix + name] for name in self._observation_columns})
        else:
            for prefix, slots in slots_by_prefix.items():
                self._restore_whole_observations(slots, saved[f"{prefix}numbers"], saved[f"{prefix}pixels"])
        self._put(places, steps=saved["steps"], ahead=saved["ahead"], demonstration=saved["demonstration"])
        self.solved[places] = saved["solved"]
        self._relabelled[places] = saved["relabelled"]
        self._pinned[places] = saved["pinned"]
        self._pinned_count = int(saved["pinned"].sum())

    # Rows and their slots

    @property
    def _room(self) -> int:
        """How many places may be written."""
        return self.capacity - self.kept - self._pinned_count

    def _write(self, rows: Rows, observations: Arrays) -> np.ndarray:
        """Store rows whose observations are given as the columns hold them. Return the places that have changed."""
        pins = self._choose_pins(rows)
        if pins.any():
            rows, observations = _with_own_observations(rows, pins, observations, self._history)
        places, following, distance = self._next_places(len(rows.at))
        used = _used_by(rows, observations, self._history)
        rowless = np.setdiff1d(used, rows.at, assume_unique=True)
        rescued = self._history_in_danger(following, places)
        count = len(rowless) + len(rescued)
        if self._spares.needs_sweep_before(count):
            self._sweep_spares(self._rows_left_after(len(places)))
        if not self._spares.has_room_for(count):
            return self._write_after_dropping(rows, observations)
        self._rescue(following, rescued)

        slots = np.zeros(len(observations["numbers"]), np.int32)
        slots[rows.at] = places
        slots[rowless] = -1 - self._spares.take(len(rowless))
        selected = _select(observations, used)
        if self._history > 1:
            selected["behind"] = slots[used][selected["behind"]]
        self._put(slots[used], **selected)
        self._put(places, steps=rows.steps, ahead=slots[rows.ahead], demonstration=rows.demonstration)

        self._relabelled[places] = rows.relabelled
        self._episode[places] = rows.episode
        self._pinned[places] = pins
        self._pinned_count += int(pins.sum())
        self.added += distance
        self._mark_solved(rows, places)
        return places

    def _write_after_dropping(self, rows: Rows, observations: Arrays) -> np.ndarray:
        """Store rows for which the spare slots do not suffice. That takes a history, and very short trajectories."""
        if self.size > self.kept + self._pinned_count:
            self._drop_oldest_rows(protected=self._pinned_count)
        elif len(rows.at) > 1:
            rows = rows.only(slice(math.ceil(_DROPPED_SHARE * len(rows.at)), None))
        else:
            raise InputError("a task's expert steps leave no room in its replay. Raise 'sac.replay_size'.")
        self._write(rows, observations)
        return np.arange(self.size)

    def _history_in_danger(self, following: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return the slots of the earlier observations of the oldest row that stays, if `places` has any of them.

        A trajectory's rows are written one after another, so every later row reaches those slots through that row.
        """
        earlier = np.unique(windows(self._behind, following[following < self.size], self._history)[:, 1:])
        earlier = earlier[~np.isin(earlier, following)] if len(earlier) else earlier
        return earlier if len(earlier) and np.isin(earlier, places).any() else earlier[:0]

    def _rescue(self, following: np.ndarray, earlier: np.ndarray) -> None:
        """Copy a row's earlier observations to spare slots, and link the row to the copies."""
        if len(earlier):
            copies = self._read(earlier)
            spares = -1 - self._spares.take(len(earlier))
            self._put(following, behind=spares[np.searchsorted(earlier, self._behind[following])])
            self._put(spares, **copies | {"behind": spares[copies["behind"]]})

    def _mark_solved(self, rows: Rows, places: np.ndarray) -> None:
        """Note which of the new rows count as successes, and mark the earlier slices of their episodes too."""
        # Hindsight makes so many successes that they would crowd a task's demonstrations out of its batches.
        has_relabelled_demonstrations = self._relabelled[: self.kept].any()
        solved = rows.solved & (not has_relabelled_demonstrations)
        self.solved[places] = solved | rows.demonstration
        if episodes := set(rows.episode[solved & ~rows.relabelled].tolist()) - {0}:  # 0 stands for no known episode
            self.solved[: self.size] |= np.isin(self._episode[: self.size], np.fromiter(episodes, np.int32))

    def _next_places(self, count: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the places for `count` new rows, the place that follows them, and how far writing moves on.

        The place that follows is given as an array, which is empty if the new rows take all the room.
        """
        distances = np.arange(min(count + 1 + self._pinned_count, self.capacity - self.kept))
        if self._pinned_count:
            distances = distances[~self._pinned[self._places_at(distances)]]
        places = self._places_at(distances[: count + 1])
        return places[:count], places[count:], int(distances[count - 1]) + 1 if count else 0

    def _places_at(self, distances: np.ndarray) -> np.ndarray:
        """Return the places that lie so far ahead of where writing has got to."""
        places: np.ndarray = self.kept + (self.added + distances) % (self.capacity - self.kept)
        return places

    def _places_in_order(self) -> np.ndarray:
        """Return the places of all rows but the kept rows: first the pinned rows, then the others, oldest first."""
        places = np.roll(np.arange(self.kept, self.size), -self.added)
        return np.concatenate([np.flatnonzero(self._pinned), places[~self._pinned[places]]])

    def _reduce_to(self, places: np.ndarray) -> None:
        """Drop all rows but the kept rows and these. These rows are written again, in the order given."""
        slots = np.unique(self.slots_used_by(places))
        observations = self._read(slots)
        rows = Rows(
            at=np.searchsorted(slots, places),
            ahead=np.searchsorted(slots, self._ahead[places]),
            steps=self._get("steps", places),
            demonstration=self._get("demonstration", places),
            solved=self.solved[places],
            relabelled=self._relabelled[places],
            episode=self._episode[places],
        )
        self.added = 0
        self._sweep_spares(np.arange(self.kept))
        self._unpin()
        self._write(rows, observations)

    def _choose_pins(self, rows: Rows) -> np.ndarray:
        """Return for each new row whether to pin it."""
        pins_left = self.capacity // 2 - self.kept - self._pinned_count
        if self._history > 1 and rows.demonstration.any():  # a lone expert step pins its whole history
            slots = np.unique(self.slots_used_by(np.flatnonzero(self._pinned)))
            if 2 * np.count_nonzero(slots < 0) >= len(self._behind) - self.capacity:
                pins_left = 0
        pins: np.ndarray = rows.demonstration & (np.cumsum(rows.demonstration) <= pins_left)
        return pins

    def _unpin(self) -> None:
        self._pinned[:] = False
        self._pinned_count = 0

    def _rows_left_after(self, incoming_rows: int) -> np.ndarray:
        """Return the places of the rows that so many new rows will not overwrite."""
        overwritten, _, _ = self._next_places(incoming_rows)
        return np.delete(np.arange(self.size), overwritten[overwritten < self.size])

    def _sweep_spares(self, staying: np.ndarray) -> None:
        """Free the spare slots that the rows in these places do not need."""
        slots = self.slots_used_by(staying)
        self._spares.sweep(-1 - slots[slots < 0])

    def _put(self, index: np.ndarray, **arrays: np.ndarray) -> None:
        for name, array in arrays.items():
            write_rows(self.columns[name], index, array)
        for name, on_the_host in (("ahead", self._ahead), ("behind", self._behind)):
            if name in arrays:
                on_the_host[index] = arrays[name]

    def _read(self, slots: np.ndarray) -> Arrays:
        """Return the observations in these sorted slots, linked among themselves."""
        observations = {name: self._get(name, slots) for name in self._observation_columns}
        return observations | {"behind": links_within(self._behind, slots)} if self._history > 1 else observations

    def _get(self, name: str, index: np.ndarray) -> np.ndarray:
        return self.columns[name][torch.from_numpy(index)].cpu().numpy()

    # Stacks of frames

    def _write_with_stacks(self, rows: Rows, observations: Arrays) -> np.ndarray:
        """Store rows, with their stacks in the pools. If a pool is full, the oldest rows make room."""
        rows, observations = _without_unused(rows, observations, self._history)
        planes = [Planes.cut_from(observations["pixels"], stack) for stack in self._stacks]
        if any(pool.needs_sweep_before(new) for pool, new in zip(self._pools, planes, strict=True)):
            self._sweep_pools(incoming_rows=len(rows.at))
        if self._pools_have_room_for(planes):
            return self._write(rows, self._pooled(observations, planes))

        # Expert steps are protected while they are at most half of the rows that fit.
        protected = min(self._pinned_count, max(self.size // 2 - self.kept, 0))
        while not self._pools_have_room_for(planes):
            if self.size > self.kept + protected:
                self._drop_oldest_rows(protected)
            elif len(rows.at) > 1:
                rows = rows.only(slice(math.ceil(_DROPPED_SHARE * len(rows.at)), None))
                rows, observations = _without_unused(rows, observations, self._history)
                planes = [Planes.cut_from(observations["pixels"], stack) for stack in self._stacks]
            else:
                raise InputError(f"a task's expert steps leave no room in its replay. {self._why_pools_are_full()}")
            self._sweep_pools(incoming_rows=len(rows.at))
        self._write(rows, self._pooled(observations, planes))
        if not self._has_dropped_rows:
            log.warning(f"a task's replay holds only about {self.size:,} rows. {self._why_pools_are_full()}")
        self._has_dropped_rows = True
        return np.arange(self.size)

    def _pools_have_room_for(self, planes: Sequence[Planes]) -> bool:
        return all(pool.has_room_for(new) for pool, new in zip(self._pools, planes, strict=True))

    def _pooled(self, observations: Arrays, planes: Sequence[Planes]) -> Arrays:
        """Add the planes to the pools, and return the observations as the columns hold them."""
        indices = {pool.stack.index_name: pool.add(new) for pool, new in zip(self._pools, planes, strict=True)}
        return observations | {"pixels": without_stacks(observations["pixels"], self._stacks)} | indices

    def _sweep_pools(self, incoming_rows: int) -> None:
        """Free the planes that no row will need once so many new rows have overwritten the oldest."""
        slots = np.unique(self.slots_used_by(self._rows_left_after(incoming_rows)))
        for pool in self._pools:
            pool.sweep(self._get(pool.stack.index_name, slots).ravel())

    def _drop_oldest_rows(self, protected: int) -> None:
        """Drop some of the oldest rows, but none of the first `protected` pinned rows."""
        places = self._places_in_order()
        count = math.ceil(_DROPPED_SHARE * (len(places) - protected))
        self._reduce_to(np.delete(places, slice(protected, protected + count)))

    def _why_pools_are_full(self) -> str:
        return (
            f"'sac.replay_size' is {self.capacity:,}, but an image that has the shape of a stack of frames repeats too "
            "few of them from one decision to the next, so the memory does not suffice for that many rows. "
            "Lower 'policy.image_size', or use a machine with more memory."
        )

    def _restore_whole_observations(self, slots: np.ndarray, numbers: np.ndarray, pixels: np.ndarray) -> None:
        """Convert observations that an earlier release saved with whole stacks, or with bytes as floats."""
        byte_size = self.columns["pixels"].shape[1] + sum(stack.planes * stack.plane_size for stack in self._stacks)
        count = max(_BYTES_AT_ONCE // (numbers.shape[1] + pixels.shape[1]), 1)
        for first in range(0, len(slots), count):
            some = slice(first, first + count)
            some_numbers, some_pixels = numbers[some], pixels[some]
            if pixels.shape[1] != byte_size:
                some_numbers, some_pixels = packed(unpacked(some_numbers, some_pixels), byte_size)
            planes = [Planes.cut_from(some_pixels, stack) for stack in self._stacks]
            self._require_room_to_restore(self._pools_have_room_for(planes))
            self._put(slots[some], **self._pooled({"numbers": some_numbers, "pixels": some_pixels}, planes))

    def _require_room_to_restore(self, has_room: bool) -> None:
        if not has_room:
            raise InputError(
                "the frames in the saved replay take too much of this device's memory. "
                "Resume on a device with more memory, or start a new run with --init-from."
            )


def _used_by(rows: Rows, observations: Arrays, history: int) -> np.ndarray:
    """Return the sorted indices of the observations that these rows need."""
    behind = observations.get("behind", rows.at)  # without a history, it is not read
    return np.unique(windows(behind, np.concatenate([rows.at, rows.ahead]), history))


def _select(observations: Arrays, indices: np.ndarray) -> Arrays:
    """Return the observations with these sorted indices, linked among themselves."""
    return {
        name: links_within(array, indices) if name == "behind" else array[indices]
        for name, array in observations.items()
    }


def _without_unused(rows: Rows, observations: Arrays, history: int) -> tuple[Rows, Arrays]:
    used = _used_by(rows, observations, history)
    renumbered = rows._replace(at=np.searchsorted(used, rows.at), ahead=np.searchsorted(used, rows.ahead))
    return renumbered, _select(observations, used)


def _with_own_observations(rows: Rows, pins: np.ndarray, observations: Arrays, history: int) -> tuple[Rows, Arrays]:
    """Give the pinned rows a copy of each observation that they need and that is no pinned row's own.

    The originals may belong to rows that will be overwritten.
    """
    needed = _used_by(rows.only(pins), observations, history)
    borrowed = np.setdiff1d(needed, rows.at[pins], assume_unique=True)
    count = len(observations["numbers"])
    own_index = np.arange(count)
    own_index[borrowed] = count + np.arange(len(borrowed))
    with_copies = {name: np.concatenate([array, array[borrowed]]) for name, array in observations.items()}
    if history > 1:
        with_copies["behind"][own_index[needed]] = own_index[needed[links_within(observations["behind"], needed)]]
    return rows._replace(ahead=np.where(pins, own_index[rows.ahead], rows.ahead)), with_copies
