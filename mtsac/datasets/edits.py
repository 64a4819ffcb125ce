"""A user's edits to a run's stored episodes: which are dropped, and which have another success label.

The edits of a task are in one small file beside its episodes, whose own files never change. The trainer only reads
that file, so editing is safe while the run is live.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from mtsac.errors import InputError
from mtsac.records.experience import Recording
from mtsac.store.files import write_file

FILE_NAME = "edits.json"


class Edit(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What the user has changed about one episode. The defaults change nothing."""

    dropped: bool = False
    success: bool | None = None  # in place of the stored label
    pays_the_flag: bool = False  # the episode's only reward is its success, so the reward follows the new label

    def apply(self, recording: Recording) -> Recording:
        """Return the episode with its new label, and with the reward that goes with that label."""
        if self.success is None:
            return recording
        rewards = flag_rewards(len(recording.rewards), self.success) if self.pays_the_flag else recording.rewards
        return replace(recording, success=self.success, rewards=rewards)


Edits = dict[str, Edit]  # by episode id
NO_EDIT = Edit()


def flag_rewards(steps: int, success: bool | None) -> np.ndarray:
    """Return the rewards of an episode that pays 1 at its last step if it is a success, and nothing else."""
    return np.append(np.zeros(steps - 1), float(bool(success)))


def read_edits(folder: Path) -> Edits:
    """Read the edits in a task's dataset folder."""
    try:
        return msgspec.json.decode((folder / FILE_NAME).read_bytes(), type=Edits)
    except FileNotFoundError:
        return {}
    except (ValueError, OSError) as error:
        raise InputError(
            f"{folder / FILE_NAME}, which lists the dropped and relabelled episodes, cannot be read ({error}). "
            "Mend it, or delete it to undo those edits."
        ) from None


@contextmanager
def changing_edits(folder: Path) -> Iterator[Edits]:
    """Yield a task's edits, and store them as the block leaves them. Two editors at once take turns."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # a file system without locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        edits = read_edits(folder)
        yield edits
        if remaining := {episode_id: edit for episode_id, edit in sorted(edits.items()) if edit != NO_EDIT}:
            write_file(folder / FILE_NAME, msgspec.json.format(msgspec.json.encode(remaining)) + b"\n")
        else:
            (folder / FILE_NAME).unlink(missing_ok=True)
    finally:
        os.close(descriptor)
