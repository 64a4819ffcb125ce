"""Serves users' own loops: takes their episodes, once each, and gives them weights and scored episodes to run."""

from collections import Counter
from dataclasses import dataclass

import safetensors.numpy
from msgspec.structs import replace

from mtsac.core.experience import Recording
from mtsac.core.origin import Given
from mtsac.core.settings import Config
from mtsac.core.snapshot import Snapshot
from mtsac.errors import BadMessage
from mtsac.service.collection.inbox import Inbox
from mtsac.service.collection.training import Training
from mtsac.service.members.roster import Member
from mtsac.service.selection.scoring import Scoring
from mtsac.store.run_folder import RunFolder
from mtsac.suites.external import TRAINING_OVER_SCORING, check_recording
from mtsac.wire import episode_file
from mtsac.wire.messages import Claim, Evaluate, Piece, Receipt, Score, Stop, Turn, Visit, weights_id

_PRESENT_SECONDS = 15.0  # since a loop's last visit, for which what it said there still counts


@dataclass
class _Guest:
    """One loop, as of its latest visit."""

    visit: Visit
    heard: float = 0.0
    receipt: Receipt | None = None
    told_to_rest: bool = False
    weights: tuple[str, bytes] = "", b""  # the id and the content of those that it is fetching
    episode_steps: int = 0  # of its latest episode


class Loops:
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
    def given(self) -> list[Given]:
        """The demonstrations and corrections that the loops have sent."""
        return self.journal.given

    def feed(self, training: Training | None) -> None:
        """Send episodes to `training`, first those that its saved state lacks. With None, only store them."""
        self._training = training
        if training:
            for recording in self.journal.since(training.recordings):
                training.absorb_recording(recording)
            training.recordings = self.journal.count

    def take(self, member: Member, visit: Visit, start: str) -> None:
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

    def answer(self, member: Member, now: float, run_is_over: bool) -> Turn | Stop:
        guest, training, ledger = self._guests[member.name], self._training, self._scoring.ledger
        visit = guest.visit
        if run_is_over and guest.told_to_rest and not (visit.busy or visit.piece):
            return Stop()
        trains = bool(training and not training.pacing.collected_all)
        guest.told_to_rest = not trains
        turn = Turn(trains=trains, receipt=guest.receipt, open_jobs=tuple(filter(ledger.is_open, visit.jobs)))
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

    def _lease(self, member: Member, visit: Visit, now: float, trains: bool) -> Evaluate | None:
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

    def _take_recording(self, recording: Recording, claim: Claim | None) -> None:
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
