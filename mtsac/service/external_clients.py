"""Serves clients, which are users' own loops around a robot or another external task.

The trainer takes each of a client's episodes exactly once. It gives the client weights, and episodes to run for a
score. Episodes and weights travel in pieces, so that a slow or broken link loses little.
"""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from msgspec.structs import replace

from mtsac.envs.external import TRAINING_OVER_SCORING, check_recording
from mtsac.errors import BadMessage, MtsacError
from mtsac.records.experience import Recording
from mtsac.records.snapshot import Snapshot
from mtsac.service.run import Run
from mtsac.service.scoring import Scoring
from mtsac.service.stored_episodes import StoredEpisodes
from mtsac.service.training import Training
from mtsac.settings.schema import GIVEN
from mtsac.store.files import explain_write_errors
from mtsac.store.run_folder import RunFolder
from mtsac.wire import episode_file
from mtsac.wire.messages import (
    ClientReply,
    ClientRequest,
    EvalJobRef,
    Evaluate,
    Piece,
    Receipt,
    Score,
    Stop,
    weights_id,
)
from mtsac.workers.roster import JoinedWorker

_INBOX_SECONDS = 7 * 24 * 3600  # a half-received episode is deleted after this long. Its client still has all of it.
_PRESENT_SECONDS = 15.0  # a client's latest request counts for this long


class Inbox:
    """Holds half-received episodes as files, so that a transfer goes on after a cut link or a restart."""

    def __init__(self, folder: RunFolder, largest_size: int) -> None:
        self._folder = folder
        self._largest_size = largest_size
        for path in folder.incoming.glob("*"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _INBOX_SECONDS:
                    path.unlink()

    def add(self, piece: Piece) -> int | memoryview:
        """Return the whole episode if this piece completes it, and otherwise how many of its bytes are here."""
        if piece.size > self._largest_size:
            raise BadMessage(f"it has {piece.size:,} bytes, which is more than any of the run's tasks can fill")
        data = piece.plain_data()
        path = self._folder.incoming / piece.name
        if len(data) == piece.size:
            return memoryview(data)
        with explain_write_errors(path):
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                if file.tell() == piece.offset:  # any other piece is a repeat, or follows a piece that was lost
                    file.write(data)
                received = file.tell()
        return received if received < piece.size else np.memmap(path, mode="r").data

    def remove(self, name: str) -> None:
        (self._folder.incoming / name).unlink(missing_ok=True)


@dataclass
class _ClientState:
    """What the trainer knows of one client, as of that client's latest request."""

    request: ClientRequest
    heard_at: float = 0.0
    receipt: Receipt | None = None  # for the piece of an episode that came with the request
    knows_training_is_over: bool = False
    weights: tuple[str, bytes] = "", b""  # the id and the content of the weights that the client is fetching
    episode_steps: int = 0  # the length of the client's latest episode


class ExternalClients:
    """Applies the clients' requests, stores their episodes, and composes the replies."""

    def __init__(self, run: Run, scoring: Scoring) -> None:
        from mtsac.datasets.journal import Journal  # it is slow to load, and most runs have no clients

        self.last_piece_at = 0.0  # when a piece of an episode last arrived, on the roster's clock
        self._run = run
        self._config = run.config
        self._scoring = scoring
        self._journal = Journal(run.folder, run.config)
        self._tasks = {task.name: task.external for task in run.config.tasks if task.external}
        self._inbox = Inbox(run.folder, max(map(episode_file.largest_size, self._tasks.values())))
        self._training: Training | None = None
        self._stored: StoredEpisodes | None = None
        self._has_caught_up = False  # the learner's debt has been within `train.max_debt` since this start
        self._scoring_credit: Counter[str] = Counter()  # by task: training steps add to it, and scored steps use it up
        self._clients: dict[str, _ClientState] = {}
        scoring.saver.add_given(self._journal.given)

    def start_training(self, training: Training) -> None:
        """Pass each episode to the learner from now on. Start with the stored episodes that its saved state lacks."""
        self._training = training
        self._stored = StoredEpisodes(self._journal, training, str(self._run.folder.shown))
        self._stored.catch_up()
        edits = [self._journal.describe_edits()]
        self._scoring.saver.add_given(edits)
        self._run.add_given(edits)

    def stop_training(self) -> None:
        """Only store the episodes that arrive from now on."""
        self._training = self._stored = None

    def publish_episodes(self) -> None:
        """List the new episodes in the run's datasets, and note their demonstrations and corrections in its record."""
        self._journal.publish()
        self._run.add_given(self._journal.given)

    def close(self) -> None:
        with suppress(MtsacError):  # the episodes themselves are stored, and the next start lists them
            self._journal.drop_missing()
            self.publish_episodes()

    def take(self, worker: JoinedWorker, request: ClientRequest, start_id: str) -> None:
        """Apply a client's request.

        If its episode is refused, raise `BadMessage`, and put the reason in the receipt.
        """
        client = self._clients.setdefault(worker.name, _ClientState(request))
        client.request = request
        client.heard_at = worker.heard_at
        client.receipt = None
        try:
            if request.piece:
                self.last_piece_at = worker.heard_at
                client.receipt = self._take_piece(client, request.piece, start_id)
        except BadMessage as error:
            client.receipt = Receipt(refusal=str(error), is_damaged=isinstance(error, episode_file.DamagedEpisode))
            raise
        finally:
            if request.piece and client.receipt and (client.receipt.is_stored or client.receipt.refusal):
                self._inbox.remove(request.piece.name)
            self._scoring.ledger.keep_only(worker.name, request.jobs, worker.heard_at)

    def answer(self, worker: JoinedWorker, now: float, run_is_over: bool) -> ClientReply | Stop:
        """Compose the reply to a client's latest request.

        The reply says whether the client should train, and gives it an evaluation job if one is open. It carries a
        piece of the weights for that job, or for training, unless the client holds them already.
        """
        client = self._clients[worker.name]
        training = self._training
        ledger = self._scoring.ledger
        request = client.request
        if run_is_over and client.knows_training_is_over and not (request.busy or request.piece):
            return Stop()
        trains = bool(training and not training.pacing.collected_all)
        client.knows_training_is_over = not trains
        reply = ClientReply(
            trains=trains, receipt=client.receipt, open_jobs=tuple(filter(ledger.is_open, request.jobs))
        )
        if training and trains:
            others_steps = self.count_steps_under_way(now) - request.training_steps
            steps_left = max(training.pacing.steps_left - others_steps, 0)
            reply = replace(reply, steps_left=steps_left, is_behind=self._is_behind(training, now))
        if not request.piece_bytes:  # the client is closing, and wants no weights
            return reply
        if request.download and request.download[0] == client.weights[0]:
            return replace(reply, weights=_piece_of_weights(client, request.download[1]))
        job = self._lease(worker, request, now, trains)
        snapshot = None
        if job and ledger.open:
            snapshot = ledger.open.snapshot
        elif trains:
            snapshot = self._training_weights()
        if snapshot is None:
            return reply
        name = weights_id(snapshot)
        reply = replace(reply, job=job, weights_id=name)
        if name in request.holds:
            return reply
        client.weights = name, safetensors.numpy.save(snapshot.tensors)
        return replace(reply, snapshot=replace(snapshot, tensors={}), weights=_piece_of_weights(client, 0))

    def forget(self, name: str) -> None:
        self._clients.pop(name, None)

    def describe_transfer(self, now: float) -> str | None:
        """Say how far a long episode has come, if one is on its way."""
        for client in self._present(now):
            if (piece := client.request.piece) and client.receipt and client.receipt.received:
                return (
                    f"receiving an episode ({client.receipt.received / piece.size:.0%} of {piece.size / 1e6:,.0f} MB)"
                )
        return None

    def count_steps_under_way(self, now: float) -> int:
        """Count the training steps that clients have played, in episodes that are not yet ended or delivered."""
        return sum(client.request.training_steps for client in self._present(now))

    def _present(self, now: float) -> list[_ClientState]:
        return [client for client in self._clients.values() if now - client.heard_at < _PRESENT_SECONDS]

    def _is_behind(self, training: Training, now: float) -> bool:
        """Return whether clients should wait for the learner before they begin another training episode."""
        train = self._config.train
        allowed_debt: float = train.max_debt
        if self._has_caught_up:  # from then on, the learner may be one episode behind each client
            allowed_debt += train.updates_per_step * sum(client.episode_steps for client in self._present(now))
        return training.pacing.debt > allowed_debt

    def _lease(self, worker: JoinedWorker, request: ClientRequest, now: float, trains: bool) -> Evaluate | None:
        """Give the client an evaluation job, if it wants one and one is open for its tasks."""
        tasks = self._config.external.intersection(request.tasks if request.wants_job else ())
        if trains and self._config.simulated:  # simulated steps make scores due far more often than a robot can afford
            tasks = frozenset(task for task in tasks if self._scoring_credit[self._config.task_names[task]] >= 0)
        return self._scoring.ledger.lease(worker.name, now, tasks) if tasks else None

    def _training_weights(self) -> Snapshot | None:
        """Return the newest weights, or None while the learner is catching up on demonstrations or after a kill."""
        assert self._training
        self._has_caught_up |= self._training.pacing.debt <= self._config.train.max_debt
        return self._training.publish_if_due() if self._has_caught_up else None

    def _take_piece(self, client: _ClientState, piece: Piece, start_id: str) -> Receipt:
        if piece.name in self._journal:
            return Receipt(is_stored=True)
        if isinstance(content := self._inbox.add(piece), int):
            return Receipt(received=content)
        recording, job_ref = episode_file.decode(content)
        self._take_recording(recording, job_ref if job_ref and job_ref.start == start_id else None)
        client.episode_steps = len(recording.actions) or client.episode_steps
        return Receipt(is_stored=True)

    def _take_recording(self, recording: Recording, job_ref: EvalJobRef | None) -> None:
        """Check and store a whole episode. Pass it to the learner, and to the ledger if it answers a job."""
        if recording.task not in self._tasks:
            raise BadMessage(f"the run has no external task '{recording.task[:200]}'")
        check_recording(recording, self._tasks[recording.task])
        if self._config.policy.base == GIVEN and len(recording.actions) and recording.base_actions is None:
            raise BadMessage("'policy.base' is given, and the episode does not say what the base chose")
        if len(recording.actions) and self._journal.add(recording):
            self._scoring.saver.add_given(self._journal.given)
            if self._stored:
                self._stored.absorb(recording)
        factor = -TRAINING_OVER_SCORING if recording.purpose == "score" else 1
        self._scoring_credit[recording.task] += factor * len(recording.actions)
        if job_ref and recording.purpose == "score":
            outcome = recording.outcome(self._config.task_names.index(recording.task))
            self._scoring.record(Score(job_ref.job, recording.version or 0, job_ref.digest, (outcome,)))


def _piece_of_weights(client: _ClientState, offset: int) -> Piece:
    name, content = client.weights
    return Piece(name, len(content), offset, content[offset : offset + client.request.piece_bytes])
