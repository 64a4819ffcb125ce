"""The background thread of a `CollectorClient`. It sends episodes and fetches weights, one piece of each at a time."""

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
from mtsac.acting.in_numpy import require_torch
from mtsac.acting.policy import Policy
from mtsac.envs.external import spaces_of
from mtsac.errors import InputError, suggest
from mtsac.policy_files import load_version
from mtsac.records.snapshot import Snapshot
from mtsac.settings.schema import Config
from mtsac.spaces.structure import images_in
from mtsac.wire.client import Client
from mtsac.wire.messages import LARGEST_PIECE, ClientReply, ClientRequest, Evaluate, Rejoin, weights_id

_SMALLEST_BYTES = 256
_FIRST_BYTES = 2**14
_TARGET_SECONDS = 1.0
_FAST_BYTES_PER_SECOND = 10e6  # on a faster link, compressing takes longer than sending


class PieceSize:
    """The current size of a piece, and whether to compress it. A cut link loses only the piece that is on its way."""

    def __init__(self) -> None:
        self.bytes = _FIRST_BYTES
        self.compresses = True
        self._largest_growth = 2.0
        self._shortest_round_trip = math.inf

    def note_answer(self, seconds: float, was_full: bool, wire_bytes: int) -> None:
        """Adapt to an exchange that took `seconds`. Only a full piece shows how much the link can carry."""
        self._shortest_round_trip = min(self._shortest_round_trip, seconds)
        if was_full:
            factor = min(max(_TARGET_SECONDS, 2 * self._shortest_round_trip) / seconds, self._largest_growth)
            self.bytes = int(min(max(self.bytes * factor, _SMALLEST_BYTES), LARGEST_PIECE))
            self.compresses = wire_bytes / seconds < _FAST_BYTES_PER_SECOND

    def note_loss(self) -> None:
        """Shrink the pieces, and from now on grow them slowly: a link that has been cut may be cut again."""
        self.bytes = max(self.bytes // 4, _SMALLEST_BYTES)
        self._largest_growth = 1.15


_IDLE_POLL_SECONDS = 0.25  # the time between requests when there is nothing to send or fetch
_EAGER_POLL_SECONDS = 0.03  # the same, while the user's loop is waiting for an episode
_CLOSE_SECONDS = 5.0  # `close` gives up after this long without progress, if the trainer is away
_CLOSE_SECONDS_IF_CONNECTED = 60.0


@dataclass
class Download:
    """Weights that are on their way."""

    snapshot: Snapshot  # without its tensors
    job: Evaluate | None  # None if the weights are for training
    content: bytearray = field(default_factory=bytearray)


class Link(threading.Thread):
    """Does all of a client's talking to the trainer, so that the user's loop never waits for the network."""

    config: Config  # the run's config, once the run is joined

    def __init__(self, path: Path, task_names: Sequence[str] | None, trusted: bool) -> None:
        super().__init__(name="mtsac link", daemon=True)
        self._client = Client(path, "loop", patience=math.inf, trusted=trusted)
        self._task_names = task_names
        self.dispatcher = Dispatcher(self._client.seconds_unreachable)
        self._piece_size = PieceSize()
        self._download: Download | None = None
        # By whether it is for a score: the latest policy, with its `weights_id`.
        self._policies: dict[bool, tuple[str, Policy]] = {}
        self._progressed_at = 0.0
        self._is_closing = self._is_abandoned = False

    def close(self, longest_wait: float) -> int:
        """Deliver the waiting episodes while the link makes progress. Return how many episodes are left on disk.

        An episode that is only in memory is waited for beyond `longest_wait`, because it would be lost.
        """
        dispatcher = self.dispatcher
        began = time.monotonic()
        self._is_closing = True
        dispatcher.leave()
        with dispatcher.changed:
            while True:
                dispatcher.retry_saving()
                keeps_delivering = time.monotonic() - began < longest_wait and self._is_delivering(began)
                if not (keeps_delivering or dispatcher.has_unsaved_episode()):
                    break
                dispatcher.changed.wait(0.05)
            self._is_abandoned = True
            self._client.patience = 0
            return len(dispatcher.outbox.waiting) if dispatcher.has_joined else 0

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
        """Return whether episodes are waiting, and the link has made progress recently."""
        if not (self.is_alive() and self.dispatcher.has_joined and self.dispatcher.outbox.waiting):
            return False
        patience = _CLOSE_SECONDS if self.dispatcher.trainer_is_away() else _CLOSE_SECONDS_IF_CONNECTED
        return time.monotonic() - max(since, self._progressed_at) < patience

    def _serve_one_start(self) -> bool:
        """Exchange messages with the trainer until it stops or restarts. Return whether to join again."""
        self._apply_welcome()
        while not self._is_abandoned:
            request = self.dispatcher.make_request()
            if self.dispatcher.is_leaving and not request.busy:
                return False
            answer = self._exchange(request)
            if not isinstance(answer, ClientReply | None):
                return isinstance(answer, Rejoin)
            self._wait_for_next_request()
        return False

    def _apply_welcome(self) -> None:
        """Take the run's config, check the user's task names against it, and tell the dispatcher."""
        config = self._client.config
        assert config
        external = [config.task_names[task] for task in sorted(config.external)]
        if unknown := [name for name in self._task_names or () if name not in external]:
            raise InputError(f"the run has no external task '{unknown[0]}'.{suggest(unknown[0], external)}")
        # Checked now, and not when the first policy arrives, which may be after all the demonstrations.
        declared = (task.external for task in config.tasks if task.external)
        require_torch(config.network, has_images=any(images_in(spaces_of(task)[0]) for task in declared))
        self.config = config
        self._download = None
        tasks = [config.task_names.index(name) for name in self._task_names or external]
        self.dispatcher.join(self._client.start, self._client.run_ids, tasks)

    def _exchange(self, request: ClientRequest) -> object:
        """Send a piece of the oldest episode, and ask for a piece of the weights. Return None if no answer comes."""
        dispatcher = self.dispatcher
        size = self._piece_size
        download = self._download
        with dispatcher.changed:
            episode = next(iter(dispatcher.outbox.waiting), None)
        plain_piece = episode.next_piece(size.bytes) if episode else None
        piece = plain_piece.compressed() if plain_piece and size.compresses else plain_piece
        request = replace(
            request,
            jobs=(*request.jobs, download.job.job) if download and download.job else request.jobs,
            piece=piece,
            holds=tuple(name for name, _ in self._policies.values()),
            download=(weights_id(download.snapshot), len(download.content)) if download else None,
            piece_bytes=0 if self._is_closing else size.bytes,
        )
        began = time.monotonic()
        reply = self._client.ask_once(request)
        if reply is None and self._client.was_connected:
            size.note_loss()
        if not isinstance(reply, ClientReply):
            return reply
        lengths = [len(carried.data) for carried in (plain_piece, reply.weights) if carried]
        size.note_answer(time.monotonic() - began, size.bytes in lengths, len(piece.data) if piece else 0)
        with dispatcher.changed:  # under one lock, or an episode's steps would briefly be in neither count
            if episode and reply.receipt:
                dispatcher.outbox.apply_receipt(episode, reply.receipt)
                self._progressed_at = time.monotonic()
            dispatcher.apply_reply(reply)
        self._take_weights(reply)
        return reply

    def _take_weights(self, reply: ClientReply) -> None:
        """Add a reply's piece of weights to the download. Pass on a policy that is complete, or already held."""
        if reply.snapshot:
            self._client.require_trust(reply.snapshot.spec.imports)
            self._download = Download(reply.snapshot, reply.job)
        if reply.weights and (download := self._download):
            download.content += reply.weights.data
            if len(download.content) == reply.weights.size:
                snapshot = replace(download.snapshot, tensors=safetensors.numpy.load(bytes(download.content)))
                # Build a new policy, because running episodes must keep their weights.
                self._set_policy(weights_id(snapshot), self._build_policy(snapshot), download.job)
            return
        self._download = None
        if reply.weights_id and (policy := dict(self._policies.values()).get(reply.weights_id)):
            self._set_policy(reply.weights_id, policy, reply.job)

    def _build_policy(self, snapshot: Snapshot) -> Policy:
        """Build a policy. All versions share one base, which may be slow to load."""
        earlier = next(
            (policy for _, policy in self._policies.values() if policy.spec_json == snapshot.spec_json), None
        )
        if earlier:
            return Policy(snapshot, self.config.network, earlier.controllers)
        return load_version(None, snapshot, self.config, self._client.folder)

    def _set_policy(self, name: str, policy: Policy, job: Evaluate | None) -> None:
        self._policies[job is not None] = (name, policy)
        self._download = None
        self.dispatcher.set_policy(policy, job)

    def _wait_for_next_request(self) -> None:
        """Wait until there is something to send or fetch, or until it is time to poll the trainer."""
        dispatcher = self.dispatcher
        began = time.monotonic()
        with dispatcher.changed:
            while not (dispatcher.outbox.waiting or self._download or self._is_abandoned):
                pause = _EAGER_POLL_SECONDS if dispatcher.is_asking else _IDLE_POLL_SECONDS
                if time.monotonic() - began >= pause:
                    return
                dispatcher.changed.wait(_EAGER_POLL_SECONDS)
