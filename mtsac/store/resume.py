"""Resume states, and the version numbers that no restart may use again."""

import json
import logging
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mtsac.errors import InputError, RunError
from mtsac.records.migration import FORMAT, migrate_state
from mtsac.settings.schema import Config
from mtsac.store.files import check_format, explained, replacing, write_file
from mtsac.store.run_folder import RunFolder

log = logging.getLogger(__name__)

Arrays = Mapping[str, np.ndarray]

_KEPT = 2
_VERSION_BLOCK, _LOST_FILE_JUMP = 1000, 100_000


class ResumeStates:
    """Each is an .npz: written array by array with no copy, checksummed by the zip format, free of pickles."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def save(self, values: dict[str, Any], arrays: Arrays) -> None:
        earlier = self._newest_first()
        number = int(earlier[0].stem.removeprefix("state-")) + 1 if earlier else 1
        header = json.dumps({"format": FORMAT, "arrays": sorted(arrays), "values": values})
        with replacing(self._folder / f"state-{number:08d}.npz") as file:
            np.savez(file, allow_pickle=False, header=np.frombuffer(header.encode(), np.uint8), **arrays)
        for path in earlier[_KEPT - 1 :]:
            path.unlink()

    def restore(
        self, apply: Callable[[dict[str, Any], Arrays], None], config: Config, tidy: bool = True
    ) -> dict[str, Any]:
        """Pass the newest whole state to `apply`, which reads its arrays one at a time. Return its values, if any."""
        damaged: list[Path] = []
        for path in self._newest_first():
            try:
                values, found = _verified_values(path)
            except InputError:
                raise
            except Exception as error:  # a flipped bit can surface as nearly anything in zipfile
                log.warning(f"{path} is damaged ({error}). Falling back to the state before it.")
                damaged.append(path)
                continue
            with np.load(path, allow_pickle=False) as arrays:
                apply(values, migrate_state(values, arrays, found, config))
            for broken in (
                damaged if tidy else ()
            ):  # out of the rotation, or the next save would drop the whole one instead
                with explained(broken):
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


def _verified_values(path: Path) -> tuple[dict[str, Any], int]:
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
    """Reserves numbers on disk in blocks, before their use. A killed run skips the rest of its block."""

    def __init__(self, folder: RunFolder, highest_seen: int = -1) -> None:
        self._folder = folder
        try:
            self._next = max(int(folder.next_version.read_text()), highest_seen + 1)
        except (OSError, ValueError):  # new, or lost: more may have been published than any file names
            self._next = 0 if highest_seen < 0 else highest_seen + _LOST_FILE_JUMP
        self._reserved = self._next

    def take(self) -> int:
        if self._next == self._reserved:
            self._reserve(self._next + _VERSION_BLOCK)
        self._next += 1
        return self._next - 1

    def close(self) -> None:
        with suppress(RunError):  # on a full disk the next start only skips some numbers
            self._reserve(self._next)

    def _reserve(self, end: int) -> None:
        write_file(self._folder.next_version, b"%d\n" % end)
        self._reserved = end
