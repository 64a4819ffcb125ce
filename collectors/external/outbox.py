"""The queue of ended episodes. Each stays on the client's computer until the trainer has it on its own disk."""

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
class WaitingEpisode:
    """An episode in the outbox."""

    spool: Spool
    training_steps: int = 0  # the steps that it will count against the run's budget
    claim: EvalJobRef | None = None  # the evaluation job that it answers, if any
    sent: int = 0  # the bytes that the trainer has confirmed
    was_resent: bool = False
    read_error: OSError | None = None

    def next_piece(self, length: int) -> Piece:
        """Read the next bytes that the trainer lacks.

        If the file is gone, return an empty piece. The trainer's receipt then says whether another client has sent it.
        """
        data = b""
        try:
            data = self.spool.read(self.sent, length)
        except OSError as error:
            self.read_error = error
        return Piece(self.spool.id, self.spool.size, self.sent, data)


class Outbox:
    """The episodes that wait for one run, oldest first. This class is not thread-safe.

    All of a run's clients on one computer share the folder. If two clients send the same episode, the trainer takes it
    once.
    """

    def __init__(self, run_ids: Sequence[str]) -> None:
        """Find the episodes that wait under any of `run_ids`. New episodes go under the first id, the run's own."""
        folders = [state_folder() / "outbox" / run_id for run_id in run_ids]
        self.folder = folders[0]
        files = [file for folder in folders for file in sorted(folder.glob(f"*{ENDED}"))]
        self.waiting = deque(WaitingEpisode(Spool.of_file(file)) for file in files if _is_episode_name(file.stem))
        self.training_steps = 0  # in all waiting episodes
        self.scored: set[WaitingEpisode] = set()  # the waiting episodes that answer evaluation jobs
        self._unsaved: list[WaitingEpisode] = []
        remove_abandoned(self.folder)

    def put(self, episode: WaitingEpisode) -> None:
        """Queue an episode. An episode that is only in memory goes to the front, since a crash would lose it."""
        if episode.spool.is_saved:
            self.waiting.append(episode)
        else:
            self.waiting.appendleft(episode)
            self._unsaved.append(episode)
        self.training_steps += episode.training_steps
        if episode.claim:
            self.scored.add(episode)

    def unsaved(self) -> list[Spool]:
        """List the waiting episodes that are only in memory, because the disk has refused them."""
        return [episode.spool for episode in self._unsaved if not episode.spool.is_saved]

    def apply_receipt(self, episode: WaitingEpisode, receipt: Receipt) -> None:
        """Act on the trainer's receipt for a piece. Remove the episode once it is stored or finally refused."""
        spool = episode.spool
        episode.sent = receipt.received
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
        """Warn that an episode cannot be delivered, and rename its file so that it is not sent again."""
        kept = ""
        with suppress(OSError):
            kept = f" It is kept as {spool.path.replace(spool.path.with_suffix('.refused')).name}."
        log.warning(f"the episode {spool.path} does not reach the run: {reason}.{kept}")


def _is_episode_name(stem: str) -> bool:
    return bool(re.fullmatch(r"\d+-[0-9a-f]{32}", stem))
