"""Episodes that have ended, on this computer's disk until the trainer has them on its own."""

import hashlib
import logging
import time
from collections import deque
from pathlib import Path

import msgpack

from mtsac.errors import BadMessage
from mtsac.machine import state_folder
from mtsac.store.files import OWNER_ONLY, explained, write_file
from mtsac.wire import codec
from mtsac.wire.messages import Request, Visit

log = logging.getLogger(__name__)


class Outbox:
    """A run's clients on one computer share the folder. If two send the same episode, the trainer takes it once."""

    def __init__(self, trainer_key: str) -> None:
        self.folder = state_folder() / "outbox" / hashlib.sha256(trainer_key.encode()).hexdigest()[:16]
        with explained(self.folder):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.waiting = deque(sorted(self.folder.glob("*.episode")))

    def put(self, visit: Visit) -> None:
        assert visit.recording
        file = self.folder / f"{time.time_ns()}-{visit.recording.id}.episode"
        write_file(file, msgpack.packb(codec.encode(Request("", "", 0, None, visit))), OWNER_ONLY)
        self.waiting.append(file)

    def oldest(self) -> Visit | None:
        while self.waiting:
            try:
                if isinstance(
                    visit := codec.decode(msgpack.unpackb(self.waiting[0].read_bytes()), Request).body, Visit
                ):
                    return visit
                raise BadMessage("it holds no episode")
            except FileNotFoundError:
                self.waiting.popleft()
            except (BadMessage, ValueError, TypeError, AttributeError) as error:
                self.settle(f"it is damaged ({error})")
        return None

    def settle(self, refusal: str | None) -> None:
        """The oldest has been answered."""
        file: Path = self.waiting[0]
        if refusal and file.exists():
            log.warning(
                f"an episode was refused, and is kept as {file.replace(file.with_suffix('.refused'))}: {refusal}"
            )
        file.unlink(missing_ok=True)
        self.waiting.popleft()
