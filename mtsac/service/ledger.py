"""Which version earned which score. No torch, socket, file or clock."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from msgspec import UNSET
from msgspec.structs import replace

from mtsac.errors import BadMessage
from mtsac.records.scores import Evaluation, Outcome, Plan, summarise
from mtsac.records.snapshot import Snapshot
from mtsac.settings.schema import Config
from mtsac.wire.messages import Evaluate, Score

JOB_EPISODES = 5
LEASE_SECONDS = 15.0  # without a sign of progress, after which a job is offered again


class WrongWeights(BadMessage):
    """The evaluator scored something other than the candidate."""


@dataclass(frozen=True)
class Candidate:
    snapshot: Snapshot
    plan: Plan
    check: str | None = None  # the name of a further score, which cannot become the best
    needs: float | None = None  # the value that it is played for; it is given up once that is out of reach
    sample: Mapping[int, range] | None = None  # by task, the only episodes to play. They make no score.


@dataclass(frozen=True)
class Scored:
    candidate: Candidate
    evaluation: Evaluation | None  # None: it was given up, or is a sample
    outcomes: Mapping[int, list[Outcome]]  # by task

    @property
    def steps(self) -> int:
        return sum(outcome.steps for some in self.outcomes.values() for outcome in some)


@dataclass
class _Job:
    work: Evaluate
    holder: str | None = None
    due: float = -math.inf
    outcomes: tuple[Outcome, ...] = field(default=())


class Ledger:
    """Holds the open candidate and at most one waiting. A newer one replaces only the waiting one."""

    def __init__(self, config: Config, best: Evaluation | None = None) -> None:
        self.best = best
        self.open: Candidate | None = None
        self.waiting: Candidate | None = None
        self._config, self._task_names = config, config.task_names
        self._external = config.external  # whose episodes are handed out one at a time, and only to loops
        self._jobs: dict[int, _Job] = {}
        self._job_count = 0
        self._failures = Counter[int]()  # by task, in all scores so far

    @property
    def progress(self) -> float:
        """The share of the open candidate's jobs that are answered."""
        return sum(bool(job.outcomes) for job in self._jobs.values()) / max(len(self._jobs), 1)

    def offer(self, candidate: Candidate) -> Candidate | None:
        """Return the candidate that is skipped to make room, if any."""
        if self.open is None:
            self._open(candidate)
            return None
        skipped, self.waiting = self.waiting, candidate
        return skipped

    def put_first(self, candidate: Candidate) -> None:
        """Call right after a score. The candidate that was opened then waits again."""
        displaced = self.open
        self.clear()
        self._open(candidate)
        self.waiting = displaced

    def clear(self) -> None:
        self.open, self.waiting, self._jobs = None, None, {}

    def lease(self, worker: str, now: float, tasks: Collection[int] | None = None) -> Evaluate | None:
        """A loop names its `tasks`, and may hold several jobs."""
        if tasks is None:
            self.release(worker)  # one that asks for work is no longer doing any
        for job in self._jobs.values():
            suits = job.work.task not in self._external if tasks is None else job.work.task in tasks
            if suits and not job.outcomes and job.due <= now:
                job.holder, job.due = worker, now + LEASE_SECONDS
                return job.work
        return None

    def is_open(self, job: int) -> bool:
        """Return whether an answer to this job would still count."""
        return job in self._jobs and not self._jobs[job].outcomes

    def renew(self, worker: str, now: float) -> None:
        self._set_due(worker, now + LEASE_SECONDS)

    def keep_only(self, worker: str, jobs: Collection[int], now: float) -> None:
        self.release(worker)
        for job in filter(None, map(self._jobs.get, jobs)):
            if job.work.task in self._external and job.due <= now:
                job.holder, job.due = worker, now + LEASE_SECONDS

    def release(self, worker: str) -> None:
        self._set_due(worker, -math.inf)

    def record(self, score: Score) -> Scored | None:
        """Take the first valid answer to a job. Return the verdict on the candidate once there is one."""
        job = self._jobs.get(score.job)
        if self.open is None or job is None or job.outcomes:
            return None  # late, or doubled
        snapshot = self.open.snapshot
        if (score.version, score.digest) != (snapshot.version, snapshot.digest):
            raise WrongWeights(
                f"it scored version {score.version} ({score.digest[:12]}), "
                f"not {snapshot.version} ({snapshot.digest[:12]})"
            )
        if [outcome.task for outcome in score.outcomes] != [job.work.task] * job.work.count:
            raise BadMessage("a score does not cover its job's episodes")
        if not all(abs(outcome.total_reward) < 1e300 for outcome in score.outcomes):
            raise BadMessage("a score is not finite")
        job.outcomes = score.outcomes
        self._failures[job.work.task] += sum(outcome.success is False for outcome in job.outcomes)
        if all(job.outcomes for job in self._jobs.values()):
            return self._close(self.open, None if self.open.sample else self._evaluation(self.open))
        return self._close(self.open, None) if self._is_out_of_reach(self.open) else None

    def _is_out_of_reach(self, candidate: Candidate) -> bool:
        """Even if all further episodes succeed. Where a task has a range, returns may make up for failures."""
        if candidate.needs is None or self._config.return_ranges:
            return False
        counted = [job for job in self._jobs.values() if self._config.tasks[job.work.task].collect]
        failures = sum(outcome.success is False for job in counted for outcome in job.outcomes)
        return failures > 0 and 1 - failures / sum(job.work.count for job in counted) < candidate.needs

    def _set_due(self, worker: str, due: float) -> None:
        for job in self._jobs.values():
            if job.holder == worker:
                job.due = due
                job.holder = worker if due > -math.inf else None

    def _open(self, candidate: Candidate) -> None:
        self.open, plan = candidate, candidate.plan
        # Weak tasks go first: their jobs are the longest, and they decide soonest whether a value is in reach.
        for task in sorted(range(len(self._task_names)), key=lambda task: -self._failures[task]):
            size = 1 if task in self._external else plan.episodes if self._config.tasks[task].vector else JOB_EPISODES
            episodes = candidate.sample.get(task, range(0)) if candidate.sample else range(plan.episodes)
            for first in episodes[::size]:
                count = min(size, episodes.stop - first)
                self._jobs[self._job_count] = _Job(
                    Evaluate(job=self._job_count, plan=plan, task=task, first=first, count=count)
                )
                self._job_count += 1

    def _outcomes(self) -> dict[int, list[Outcome]]:
        outcomes: dict[int, list[Outcome]] = {task: [] for task in range(len(self._task_names))}
        for job in self._jobs.values():
            outcomes[job.work.task].extend(job.outcomes)
        return outcomes

    def _evaluation(self, candidate: Candidate) -> Evaluation:
        snapshot = candidate.snapshot
        evaluation = summarise(
            snapshot.version,
            snapshot.digest,
            snapshot.env_steps,
            snapshot.seconds,
            {self._task_names[task]: some for task, some in self._outcomes().items()},
            self._config.return_ranges,
            self._config.protocol,
            self._config.held_out,
        )
        return replace(evaluation, stage=self.best.stage if self.best else UNSET)

    def _close(self, candidate: Candidate, evaluation: Evaluation | None) -> Scored:
        plan, competes = candidate.plan, candidate.check is None
        if evaluation and competes and (self.best is None or evaluation.rank(plan) > self.best.rank(plan)):
            self.best = evaluation
        outcomes, following = self._outcomes(), self.waiting
        self.clear()
        if following:
            self._open(following)
        return Scored(candidate, evaluation, outcomes)
