"""The thread behind a `CollectorClient`. It sends episodes and fetches weights, a piece of each at a time."""

import math
import threading
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import safetensors.numpy
from msgspec.structs import replace

from collectors.external.dispatcher import Dispatcher
from collectors.external.piece_size import PieceSize
from mtsac.acting.policy import Policy
from mtsac.errors import InputError, suggest
from mtsac.records.snapshot import Snapshot
from mtsac.settings.schema import Config
from mtsac.wire.client import Client
from mtsac.wire.messages import ClientReply, ClientRequest, Evaluate, Rejoin, weights_id

_IDLE_VISIT_SECONDS, _EAGER_VISIT_SECONDS = 0.25, 0.03  # between visits with nothing to send or fetch
_CLOSE_SECONDS, _CLOSE_SECONDS_IF_CONNECTED = 5.0, 60.0  # without progress, after which `close` gives up


@dataclass
class Download:
    """Weights that are on their way."""

    snapshot: Snapshot  # without its tensors
    job: Evaluate | None
    content: bytearray = field(default_factory=bytearray)


class Link(threading.Thread):
    config: Config

    def __init__(self, path: Path, names: Sequence[str] | None, trusted: bool) -> None:
        super().__init__(name="mtsac link", daemon=True)
        self._client, self._names = Client(path, "loop", patience=math.inf, trusted=trusted), names
        self.dispatcher = Dispatcher(self._client.seconds_unreachable)
        self._piece_size = PieceSize()
        self._download: Download | None = None
        self._policies: dict[bool, tuple[str, Policy]] = {}  # the latest for training and for a score, with ids
        self._progressed_at = 0.0
        self._is_closing = self._is_abandoned = False

    def close(self, longest_wait: float) -> int:
        """Deliver what waits, for as long as the link makes progress. Return how many episodes are left on disk."""
        dispatcher, began = self.dispatcher, time.monotonic()
        self._is_closing = True
        dispatcher.leave()
        with dispatcher.changed:
            while dispatcher.holds_unsaved() or (
                time.monotonic() - began < longest_wait and self._is_delivering(began)
            ):
                dispatcher.changed.wait(0.05)
            self._is_abandoned, self._client.patience = True, 0
            return len(dispatcher.outbox.waiting) if dispatcher.tasks else 0

    def run(self) -> None:
        error = None
        try:
            with closing(self._client):
                while self._client.join() and self._serve_one_start():
                    pass
        except BaseException as raised:
            error = raised
        self.dispatcher.finish(error)

    def _is_delivering(self, since: float) -> bool:
        if not (self.is_alive() and self.dispatcher.tasks and self.dispatcher.outbox.waiting):
            return False
        patience = _CLOSE_SECONDS if self.dispatcher.trainer_is_away() else _CLOSE_SECONDS_IF_CONNECTED
        return time.monotonic() - max(since, self._progressed_at) < patience

    def _serve_one_start(self) -> bool:
        """Visit the trainer until it stops or restarts. Return whether to join again."""
        self._join()
        while not self._is_abandoned:
            visit = self.dispatcher.describe()
            if self.dispatcher.is_leaving and not visit.busy:
                return False
            answer = self._visit(visit)
            if not isinstance(answer, ClientReply | None):
                return isinstance(answer, Rejoin)
            self._rest()
        return False

    def _join(self) -> None:
        config = self._client.config
        assert config
        external = [config.task_names[task] for task in sorted(config.external)]
        if unknown := [name for name in self._names or () if name not in external]:
            raise InputError(f"the run has no external task '{unknown[0]}'.{suggest(unknown[0], external)}")
        self.config, self._download = config, None
        tasks = [config.task_names.index(name) for name in self._names or external]
        self.dispatcher.join(self._client.start, self._client.run_ids, tasks)

    def _visit(self, visit: ClientRequest) -> object:
        """Send a piece of the oldest episode, and ask for a piece of the weights. Return None if no answer comes."""
        dispatcher, size, download = self.dispatcher, self._piece_size, self._download
        with dispatcher.changed:
            episode = next(iter(dispatcher.outbox.waiting), None)
        plain = episode.next_piece(size.bytes) if episode else None
        piece = plain.compressed() if plain and size.compresses else plain
        visit = replace(
            visit,
            jobs=(*visit.jobs, download.job.job) if download and download.job else visit.jobs,
            piece=piece,
            holds=tuple(name for name, _ in self._policies.values()),
            download=(weights_id(download.snapshot), len(download.content)) if download else None,
            piece_bytes=0 if self._is_closing else size.bytes,
        )
        began = time.monotonic()
        turn = self._client.ask_once(visit)
        if turn is None and self._client.was_connected:
            size.note_loss()
        if not isinstance(turn, ClientReply):
            return turn
        lengths = [len(one.data) for one in (plain, turn.weights) if one]
        size.note_answer(time.monotonic() - began, size.bytes in lengths, len(piece.data) if piece else 0)
        with dispatcher.changed:  # together, or an episode's steps would be missing from both counts for a moment
            if episode and turn.receipt:
                dispatcher.outbox.settle(episode, turn.receipt)
                self._progressed_at = time.monotonic()
            dispatcher.follow(turn)
        self._take_weights(turn)
        return turn

    def _take_weights(self, turn: ClientReply) -> None:
        if turn.snapshot:
            self._client.require_trust(turn.snapshot.spec.imports)
            self._download = Download(turn.snapshot, turn.job)
        if turn.weights and (download := self._download):
            download.content += turn.weights.data
            if len(download.content) == turn.weights.size:
                snapshot = replace(download.snapshot, tensors=safetensors.numpy.load(bytes(download.content)))
                # A new policy, since running episodes keep theirs.
                self._use(weights_id(snapshot), Policy(snapshot, self.config.network), download.job)
            return
        self._download = None
        if turn.weights_id and (policy := dict(self._policies.values()).get(turn.weights_id)):
            self._use(turn.weights_id, policy, turn.job)

    def _use(self, name: str, policy: Policy, job: Evaluate | None) -> None:
        self._policies[job is not None], self._download = (name, policy), None
        self.dispatcher.use(policy, job)

    def _rest(self) -> None:
        """Wait for something to send, or until it is time to ask for news."""
        dispatcher, began = self.dispatcher, time.monotonic()
        with dispatcher.changed:
            while not (dispatcher.outbox.waiting or self._download or self._is_abandoned):
                pause = _EAGER_VISIT_SECONDS if dispatcher.is_asking else _IDLE_VISIT_SECONDS
                if time.monotonic() - began >= pause:
                    return
                dispatcher.changed.wait(_EAGER_VISIT_SECONDS)
