"""Serves users' own loops: takes their episodes, once each, and gives them weights and scored episodes to run."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from msgspec.structs import replace

from mtsac.envs.external import TRAINING_OVER_SCORING, check_recording
from mtsac.errors import BadMessage
from mtsac.records.experience import Recording
from mtsac.records.origin import Assistance
from mtsac.records.snapshot import Snapshot
from mtsac.service.scoring import Scoring
from mtsac.service.training import Training
from mtsac.settings.schema import Config
from mtsac.store.files import explained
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

_FORGOTTEN_SECONDS = 7 * 24 * 3600  # after which a half-received episode is deleted. Its loop still has all of it.


class Inbox:
    """A half-received episode is a file, so that its transfer goes on after a cut link or a restart of either side."""

    def __init__(self, folder: RunFolder, largest_size: int) -> None:
        self._run, self._largest_size = folder, largest_size
        for path in folder.incoming.glob("*"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _FORGOTTEN_SECONDS:
                    path.unlink()

    def add(self, piece: Piece) -> int | memoryview:
        """Return the whole episode if this piece completes it, and otherwise how many of its bytes are here."""
        if piece.size > self._largest_size:
            raise BadMessage(f"it has {piece.size:,} bytes, which is more than any of the run's tasks can fill")
        data, path = piece.plain_data(), self._run.incoming / piece.name
        if len(data) == piece.size:
            return memoryview(data)
        with explained(path):
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                if file.tell() == piece.offset:  # any other piece is a repeat, or follows one that was lost
                    file.write(data)
                received = file.tell()
        return received if received < piece.size else np.memmap(path, mode="r").data

    def remove(self, name: str) -> None:
        (self._run.incoming / name).unlink(missing_ok=True)


_PRESENT_SECONDS = 15.0  # since a loop's last visit, for which what it said there still counts


@dataclass
class _Guest:
    """One loop, as of its latest visit."""

    visit: ClientRequest
    heard: float = 0.0
    receipt: Receipt | None = None
    told_to_rest: bool = False
    weights: tuple[str, bytes] = "", b""  # the id and the content of those that it is fetching
    episode_steps: int = 0  # of its latest episode


class ExternalClients:
    def __init__(self, config: Config, folder: RunFolder, scoring: Scoring) -> None:
        from mtsac.datasets.journal import Journal  # which is slow to load

        self._config, self._scoring, self.journal = config, scoring, Journal(folder, config)
        self._tasks = {task.name: task.external for task in config.tasks if task.external}
        self._inbox = Inbox(folder, max(map(episode_file.largest_size, self._tasks.values())))
        self._training: Training | None = None
        self._caught_up = False
        self._scoring_credit: Counter[str] = Counter()  # in steps, by task
        self._guests: dict[str, _Guest] = {}
        self.last_piece_at = 0.0  # on the roster's clock
        scoring.saver.add_given(self.given)

    @property
    def given(self) -> list[Assistance]:
        """The demonstrations and corrections that the loops have sent."""
        return self.journal.given

    def feed(self, training: Training | None) -> None:
        """Send episodes to `training`, first those that its saved state lacks. With None, only store them."""
        self._training = training
        if training:
            for recording in self.journal.since(training.recordings):
                training.absorb_recording(recording)
            training.recordings = self.journal.count

    def take(self, member: JoinedWorker, visit: ClientRequest, start: str) -> None:
        """Apply a visit. A BadMessage says why its episode is refused, and the loop is told so too."""
        guest = self._guests.setdefault(member.name, _Guest(visit))
        guest.visit, guest.heard, guest.receipt = visit, member.heard, None
        try:
            if visit.piece:
                self.last_piece_at = member.heard
                guest.receipt = self._take_piece(guest, visit.piece, start)
        except BadMessage as error:
            guest.receipt = Receipt(refusal=str(error), is_damaged=isinstance(error, episode_file.DamagedEpisode))
            raise
        finally:
            if visit.piece and guest.receipt and (guest.receipt.is_stored or guest.receipt.refusal):
                self._inbox.remove(visit.piece.name)
            self._scoring.ledger.keep_only(member.name, visit.jobs, member.heard)

    def answer(self, member: JoinedWorker, now: float, run_is_over: bool) -> ClientReply | Stop:
        guest, training, ledger = self._guests[member.name], self._training, self._scoring.ledger
        visit = guest.visit
        if run_is_over and guest.told_to_rest and not (visit.busy or visit.piece):
            return Stop()
        trains = bool(training and not training.pacing.collected_all)
        guest.told_to_rest = not trains
        turn = ClientReply(trains=trains, receipt=guest.receipt, open_jobs=tuple(filter(ledger.is_open, visit.jobs)))
        if training and trains:
            others = self.count_steps_under_way(now) - visit.training_steps
            steps_left = max(training.pacing.steps_left - others, 0)
            turn = replace(turn, steps_left=steps_left, is_behind=self._is_behind(training, now))
        if not visit.piece_bytes:
            return turn
        if visit.download and visit.download[0] == guest.weights[0]:
            return replace(turn, weights=_piece_of(guest, visit.download[1]))
        job = self._lease(member, visit, now, trains)
        snapshot = ledger.open.snapshot if job and ledger.open else self._trained() if trains else None
        if snapshot is None:
            return turn
        turn = replace(turn, job=job, weights_id=(name := weights_id(snapshot)))
        if name in visit.holds:
            return turn
        guest.weights = name, safetensors.numpy.save(snapshot.tensors)
        return replace(turn, snapshot=replace(snapshot, tensors={}), weights=_piece_of(guest, 0))

    def forget(self, name: str) -> None:
        self._guests.pop(name, None)

    def describe_transfer(self, now: float) -> str | None:
        """Say how far a long episode has come, if one is on its way."""
        for guest in self._present(now):
            if (piece := guest.visit.piece) and guest.receipt and guest.receipt.received:
                return f"receiving an episode ({guest.receipt.received / piece.size:.0%} of {piece.size / 1e6:,.0f} MB)"
        return None

    def count_steps_under_way(self, now: float) -> int:
        """Count the training steps that loops have played, and not yet ended or delivered."""
        return sum(guest.visit.training_steps for guest in self._present(now))

    def _present(self, now: float) -> list[_Guest]:
        return [guest for guest in self._guests.values() if now - guest.heard < _PRESENT_SECONDS]

    def _is_behind(self, training: Training, now: float) -> bool:
        """Return whether loops should wait. Once it has caught up, the learner may be an episode behind each loop."""
        train, latest = self._config.train, sum(guest.episode_steps for guest in self._present(now))
        return training.pacing.debt > train.max_debt + train.updates_per_step * latest * self._caught_up

    def _lease(self, member: JoinedWorker, visit: ClientRequest, now: float, trains: bool) -> Evaluate | None:
        tasks = self._config.external.intersection(visit.tasks if visit.wants_job else ())
        if trains and self._config.simulated:  # whose steps bring scores due far more often than a robot can afford
            tasks = frozenset(task for task in tasks if self._scoring_credit[self._config.task_names[task]] >= 0)
        return self._scoring.ledger.lease(member.name, now, tasks) if tasks else None

    def _trained(self) -> Snapshot | None:
        """Return the newest weights, once the learner has made up for the demonstrations or for a kill."""
        assert self._training
        self._caught_up |= self._training.pacing.debt <= self._config.train.max_debt
        return self._training.recent() if self._caught_up else None

    def _take_piece(self, guest: _Guest, piece: Piece, start: str) -> Receipt:
        if piece.name in self.journal:
            return Receipt(is_stored=True)
        if isinstance(content := self._inbox.add(piece), int):
            return Receipt(received=content)
        recording, claim = episode_file.decode(content)
        self._take_recording(recording, claim if claim and claim.start == start else None)
        guest.episode_steps = len(recording.actions) or guest.episode_steps
        return Receipt(is_stored=True)

    def _take_recording(self, recording: Recording, claim: EvalJobRef | None) -> None:
        if recording.task not in self._tasks:
            raise BadMessage(f"the run has no external task '{recording.task[:200]}'")
        check_recording(recording, self._tasks[recording.task])
        if len(recording.actions) and self.journal.add(recording):
            self._scoring.saver.add_given(self.given)
            if self._training:
                self._training.absorb_recording(recording)
                self._training.recordings = self.journal.count
        factor = -TRAINING_OVER_SCORING if recording.purpose == "score" else 1
        self._scoring_credit[recording.task] += factor * len(recording.actions)
        if claim and recording.purpose == "score":
            outcome = recording.outcome(self._config.task_names.index(recording.task))
            self._scoring.record(Score(claim.job, recording.version or 0, claim.digest, (outcome,)))


def _piece_of(guest: _Guest, offset: int) -> Piece:
    name, content = guest.weights
    return Piece(name, len(content), offset, content[offset : offset + guest.visit.piece_bytes])
