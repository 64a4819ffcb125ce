"""Serves users' own loops: takes their episodes, once each, and gives them weights and scored episodes to run."""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtsac.core.experience import Recording
from mtsac.core.settings import Config, External
from mtsac.core.snapshot import Snapshot
from mtsac.errors import BadMessage
from mtsac.service.collection.training import Training
from mtsac.service.members.roster import Member
from mtsac.service.selection.scoring import Scoring
from mtsac.store.run_folder import RunFolder
from mtsac.suites.external import TRAINING_OVER_SCORING
from mtsac.wire.messages import Claim, Score, Stop, Turn, Visit

log = logging.getLogger(__name__)

SHORTEST_VISIT, _LONGEST_VISIT = 0.02, 0.5  # seconds until it is answered, which bounds a loop's rate


@dataclass
class _Guest:
    visit: Visit
    urgent: bool = True
    refusal: str | None = None
    told_to_rest: bool = False


class Loops:
    def __init__(self, config: Config, folder: RunFolder, scoring: Scoring) -> None:
        from mtsac.datasets.journal import Journal  # which is slow to load

        self._config, self._scoring, self._journal = config, scoring, Journal(folder, config)
        self._training: Training | None = None
        self._caught_up = False
        self._scoring_credit: Counter[str] = Counter()  # in steps, by task
        self._guests: dict[str, _Guest] = {}

    def feed(self, training: Training | None) -> None:
        """From now on episodes go there, and first those that its saved state lacks. None keeps them for a resume."""
        self._training = training
        if training:
            for recording in self._journal.since(training.recordings):
                training.absorb_recording(recording)
            training.recordings = self._journal.count

    def take(self, member: Member, visit: Visit, start: str) -> None:
        earlier, recording, claim = self._guests.get(member.name), visit.recording, visit.claim
        guest = _Guest(
            visit, urgent=bool(recording or not earlier), told_to_rest=bool(earlier and earlier.told_to_rest)
        )
        self._guests[member.name] = guest
        try:
            if recording:
                self._take_recording(recording, claim if claim and claim.start == start else None)
        except BadMessage as error:
            guest.refusal = str(error)
            raise
        finally:
            self._scoring.ledger.keep_only(member.name, visit.jobs, member.heard)

    def answer(self, member: Member, now: float, run_is_over: bool) -> tuple[Turn | Stop, Snapshot | None] | None:
        guest, waited, ledger = self._guests.get(member.name), now - member.heard, self._scoring.ledger
        if guest is None or waited < SHORTEST_VISIT:
            return None
        visit, training = guest.visit, self._training
        if run_is_over and guest.told_to_rest and not (visit.busy or visit.recording):
            return Stop(), None
        trains = bool(training and not training.pacing.collected_all)
        tasks = self._config.external.intersection(visit.tasks if visit.wants_job else ())
        if trains and self._config.simulated:  # whose steps bring scores due far more often than a robot can afford
            tasks = frozenset(task for task in tasks if self._scoring_credit[self._config.task_names[task]] >= 0)
        job = ledger.lease(member.name, now, tasks) if tasks else None
        if not (job or guest.urgent or waited > _LONGEST_VISIT):
            return None
        guest.told_to_rest = not trains
        snapshot = ledger.open.snapshot if job and ledger.open else self._trained() if trains else None
        return Turn(trains, job, snapshot is not None, guest.refusal), snapshot

    def forget(self, name: str) -> None:
        self._guests.pop(name, None)

    def _trained(self) -> Snapshot | None:
        """After a start, none until the learner has made up for the demonstrations, or for what a kill has undone."""
        assert self._training
        self._caught_up |= self._training.pacing.debt <= self._config.train.max_debt
        return self._training.recent() if self._caught_up else None

    def _take_recording(self, recording: Recording, claim: Claim | None) -> None:
        names = self._config.task_names
        if recording.task not in names or not (external := self._config.tasks[names.index(recording.task)].external):
            raise BadMessage(f"the run has no external task '{recording.task[:200]}'")
        _check(recording, external)
        if len(recording.actions) and self._journal.add(recording) and self._training:
            self._training.absorb_recording(recording)
            self._training.recordings = self._journal.count
        factor = -TRAINING_OVER_SCORING if recording.purpose == "score" else 1
        self._scoring_credit[recording.task] += factor * len(recording.actions)
        if claim and recording.purpose == "score":
            outcome = recording.outcome(names.index(recording.task))
            self._scoring.record(Score(claim.job, recording.version or 0, claim.digest, (outcome,)))


def _check(recording: Recording, external: External) -> None:
    steps, parts = recording.rewards.size, external.parts
    arrays: list[Any] = [
        recording.actions,
        recording.rewards,
        recording.corrected,
        *map(recording.observations.get, parts),
    ]
    expected = [((steps, *external.action.shape), "float64"), ((steps,), "float64"), ((steps,), "bool")]
    expected += [((steps + bool(steps), *part.shape), part.dtype) for part in parts.values()]
    if steps > external.max_steps:
        raise BadMessage(f"an episode has {steps} steps, and its task's max_steps is {external.max_steps}")
    if (
        len(recording.observations) != len(parts)
        or [(np.shape(a), getattr(a, "dtype", None)) for a in arrays] != expected
    ):
        raise BadMessage("an episode's arrays are not those that its task declares")
    if not all((np.abs(array, dtype=float) < 1e30).all() for array in arrays if array.dtype.kind == "f"):
        raise BadMessage("an episode has a number that is not finite")
    if external.action.choices and not np.isin(recording.actions, range(external.action.choices)).all():
        raise BadMessage("an episode has an action that its task does not have")
