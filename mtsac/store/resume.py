"""What a run saves in order to resume: the trainer's state, and the next unused version number."""

import json
import logging
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mtsac.errors import InputError, RunError
from mtsac.records.migration import FORMAT, check_format, migrate_state
from mtsac.settings.schema import Config
from mtsac.store.files import explain_write_errors, replacing, write_file
from mtsac.store.run_folder import RunFolder

log = logging.getLogger(__name__)

Arrays = Mapping[str, np.ndarray]

_STATES_KEPT = 2
_VERSIONS_RESERVED_AT_ONCE = 1000
_VERSIONS_SKIPPED_IF_UNKNOWN = 100_000


class ResumeStates:
    """The newest saved states of a trainer: networks, optimisers, replay buffer, counters and random generators.

    A state is an .npz file. Arrays are written one at a time, so saving does not copy the replay buffer. The zip format
    gives each array a checksum, and nothing is pickled.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, values: dict[str, Any], arrays: Arrays) -> None:
        """Save plain `values` and `arrays` as the newest state, and delete the oldest."""
        earlier = self._newest_first()
        number = int(earlier[0].stem.removeprefix("state-")) + 1 if earlier else 1
        header = json.dumps({"format": FORMAT, "arrays": sorted(arrays), "values": values})
        with replacing(self._folder / f"state-{number:08d}.npz") as file:
            np.savez(file, allow_pickle=False, header=np.frombuffer(header.encode(), np.uint8), **arrays)
        for path in earlier[_STATES_KEPT - 1 :]:
            path.unlink()

    def restore(
        self, apply: Callable[[dict[str, Any], Arrays], None], config: Config, tidy: bool = True
    ) -> dict[str, Any]:
        """Call `apply(values, arrays)` with the newest undamaged state. Return the values, or {} if there is no state.

        An array is read from disk when `apply` asks for it. With `tidy`, damaged states are renamed. Otherwise the next
        save would keep a damaged state and delete the good one.
        """
        damaged: list[Path] = []
        for path in self._newest_first():
            try:
                values, stored_format = _read_verified_header(path)
            except InputError:
                raise
            except Exception as error:  # a flipped bit can surface as nearly anything in zipfile
                log.warning(f"{path} is damaged ({error}). Falling back to the state before it.")
                damaged.append(path)
                continue
            with np.load(path, allow_pickle=False) as arrays:
                apply(values, migrate_state(values, arrays, stored_format, config))
            if tidy:
                for broken in damaged:
                    with explain_write_errors(broken):
                        broken.replace(self._folder / f"damaged-{broken.name}")
            return values
        if damaged:
            raise InputError(
                f"every resume state in {self._folder} is damaged. Checkpoints are not affected: "
                "start a new run folder with --init-from."
            )
        return {}

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob(f"state-{'[0-9]' * 8}.npz"), reverse=True)


def _read_verified_header(path: Path) -> tuple[dict[str, Any], int]:
    """Verify every checksum of a state, and return its plain values and its format."""
    with zipfile.ZipFile(path) as archive:
        if broken := archive.testzip():
            raise ValueError(f"checksum mismatch in {broken}")
    with np.load(path, allow_pickle=False) as arrays:
        header = json.loads(arrays["header"].tobytes())
        check_format(path, header["format"])
        if set(arrays) != {"header", *header["arrays"]}:
            raise ValueError("arrays are missing")
    return dict(header["values"]), header["format"]


class VersionNumbers:
    """Numbers the policy's versions, so that no number is used twice, even after a kill.

    Numbers are reserved on disk in blocks before they are used. A run that was killed skips the rest of its block.
    """

    def __init__(self, folder: RunFolder, highest_seen: int = -1) -> None:
        self._folder = folder
        try:
            self._next = max(int(folder.next_version.read_text()), highest_seen + 1)
        except (OSError, ValueError):  # a new run, or a lost file: versions above `highest_seen` may have been used
            self._next = 0 if highest_seen < 0 else highest_seen + _VERSIONS_SKIPPED_IF_UNKNOWN
        self._reserved = self._next

    def take(self) -> int:
        """Return the next version number."""
        if self._next == self._reserved:
            self._reserve(self._next + _VERSIONS_RESERVED_AT_ONCE)
        self._next += 1
        return self._next - 1

    def close(self) -> None:
        """Give back the unused rest of the block."""
        with suppress(RunError):  # on a full disk the next start only skips some numbers
            self._reserve(self._next)

    def _reserve(self, end: int) -> None:
        write_file(self._folder.next_version, b"%d\n" % end)
        self._reserved = end
