"""Episodes that have ended, on this computer until the trainer has them on its disk."""

import logging
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from collectors.external.spool import ENDED, Spool, remove_abandoned
from mtsac.machine import state_folder
from mtsac.wire.messages import EvalJobRef, Piece, Receipt

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Waiting:
    """An episode in the outbox."""

    spool: Spool
    training_steps: int = 0  # that it will count against the run's budget
    claim: EvalJobRef | None = None
    sent: int = 0  # bytes that the trainer has confirmed
    was_resent: bool = False
    read_error: OSError | None = None

    def next_piece(self, length: int) -> Piece:
        """Read what the trainer lacks. If the file is gone, an empty piece asks whether another client has sent it."""
        data = b""
        try:
            data = self.spool.read(self.sent, length)
        except OSError as error:
            self.read_error = error
        return Piece(self.spool.id, self.spool.size, self.sent, data)


class Outbox:
    """A run's clients on one computer share the folder. If two send the same episode, the trainer takes it once.

    It is not thread-safe.
    """

    def __init__(self, run_ids: Sequence[str]) -> None:
        """Find the episodes that wait under any of `run_ids`. New ones go under the first, which is the run's own."""
        self.folder, *_ = folders = [state_folder() / "outbox" / run_id for run_id in run_ids]
        files = [file for folder in folders for file in sorted(folder.glob(f"*{ENDED}"))]
        self.waiting = deque(Waiting(Spool.of_file(file)) for file in files if _is_episode_name(file.stem))
        self.training_steps = 0
        self.scored: set[Waiting] = set()
        self._unsaved: list[Waiting] = []
        remove_abandoned(self.folder)

    def put(self, episode: Waiting) -> None:
        """Queue an episode. One that is only in memory goes first."""
        if episode.spool.is_saved:
            self.waiting.append(episode)
        else:
            self.waiting.appendleft(episode)
            self._unsaved.append(episode)
        self.training_steps += episode.training_steps
        if episode.claim:
            self.scored.add(episode)

    def unsaved(self) -> list[Spool]:
        """List the waiting episodes that the disk has not taken."""
        self._unsaved = [episode for episode in self._unsaved if not episode.spool.is_saved]
        return [episode.spool for episode in self._unsaved]

    def settle(self, episode: Waiting, receipt: Receipt) -> None:
        """Act on the trainer's answer to a piece of `episode`."""
        spool, episode.sent = episode.spool, receipt.received
        if receipt.is_stored:
            spool.delete()
        elif episode.read_error:
            self._set_aside(spool, f"it cannot be read ({episode.read_error.strerror or episode.read_error})")
        elif receipt.is_damaged and not episode.was_resent:  # the damage may be in the trainer's half-received copy
            episode.was_resent = True
            return
        elif receipt.refusal:
            self._set_aside(spool, receipt.refusal)
        else:
            return
        self.waiting.remove(episode)
        self.scored.discard(episode)
        self._unsaved = [other for other in self._unsaved if other is not episode]
        self.training_steps -= episode.training_steps

    def _set_aside(self, spool: Spool, reason: str) -> None:
        kept = ""
        with suppress(OSError):
            kept = f" It is kept as {spool.path.replace(spool.path.with_suffix('.refused')).name}."
        log.warning(f"the episode {spool.path} does not reach the run: {reason}.{kept}")


def _is_episode_name(stem: str) -> bool:
    return bool(re.fullmatch(r"\d+-[0-9a-f]{32}", stem))
