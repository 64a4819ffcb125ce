"""Records which version earned which score.

A score is split into jobs of a few episodes, which are leased to evaluators. An answer counts only if it names the
candidate's exact weights, and a score exists only once every job is answered. This module uses no torch, socket, file
or clock, so that it can be tested under any order of events.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from mtsac.errors import BadMessage
from mtsac.records.scores import BaseScore, Evaluation, Outcome, Plan, summarise
from mtsac.records.snapshot import Snapshot
from mtsac.records.spec import RESIDUAL_SHARE
from mtsac.settings.schema import Config
from mtsac.wire.messages import Evaluate, Score

JOB_EPISODES = 5  # the episodes in one job, for an ordinary simulated task
LEASE_SECONDS = 15.0  # a job is offered again after this long without a sign of progress


class WrongWeights(BadMessage):
    """The evaluator scored something other than the candidate."""


@dataclass(frozen=True)
class Candidate:
    """A version that is to be scored, and the plan of episodes to score it on."""

    snapshot: Snapshot
    plan: Plan
    check: str | None = None  # names a further score, such as "official", which does not compete for the best
    required_value: float | None = None  # scoring is given up once this value is out of reach
    sample: Mapping[int, range] | None = None  # by task: play only these episodes, and make no score


@dataclass(frozen=True)
class Scored:
    """The result of scoring a candidate."""

    candidate: Candidate
    evaluation: Evaluation | None  # None if scoring was given up, or if the candidate was a sample
    outcomes: Mapping[int, list[Outcome]]  # by task

    @property
    def steps(self) -> int:
        return sum(outcome.steps for task_outcomes in self.outcomes.values() for outcome in task_outcomes)


@dataclass
class _Job:
    """A few episodes of one task, the worker that holds them, and their outcomes once they are in."""

    work: Evaluate
    holder: str | None = None
    lease_ends_at: float = -math.inf
    outcomes: tuple[Outcome, ...] = field(default=())


class Ledger:
    """Scores one candidate at a time, and remembers the best score.

    `open` is the candidate that is being scored, and `waiting` is the next. A newer candidate replaces only `waiting`.
    """

    def __init__(self, config: Config, best: Evaluation | None = None, base: BaseScore | UnsetType = UNSET) -> None:
        self._base = base
        self.best = best
        self.open: Candidate | None = None
        self.waiting: Candidate | None = None
        self._config = config
        self._task_names = config.task_names
        self._external = config.external  # these tasks' episodes are handed out singly, and only to clients
        self._jobs: dict[int, _Job] = {}
        self._job_count = 0
        self._failures = Counter[int]()  # by task: the failed episodes in all scores so far

    @property
    def progress(self) -> float:
        """The share of the open candidate's jobs that are answered."""
        return sum(bool(job.outcomes) for job in self._jobs.values()) / max(len(self._jobs), 1)

    def offer(self, candidate: Candidate) -> Candidate | None:
        """Open a candidate, or make it the waiting candidate. Return the candidate that it displaces, if any."""
        if self.open is None:
            self._open(candidate)
            return None
        skipped = self.waiting
        self.waiting = candidate
        return skipped

    def put_first(self, candidate: Candidate) -> None:
        """Open a candidate ahead of the others.

        Call this right after a score. The candidate that has just been opened goes back to waiting.
        """
        displaced = self.open
        self.clear()
        self._open(candidate)
        self.waiting = displaced

    def clear(self) -> None:
        self.open = None
        self.waiting = None
        self._jobs = {}

    def lease(self, worker: str, now: float, tasks: Collection[int] | None = None) -> Evaluate | None:
        """Give a worker a job that is unanswered and that nobody holds, if there is such a job.

        A client names the `tasks` that it can run, and may hold several jobs. An evaluator holds one job.
        """
        if tasks is None:
            self.release(worker)  # an evaluator that asks for work has stopped doing its earlier job
        for job in self._jobs.values():
            is_suitable = job.work.task not in self._external if tasks is None else job.work.task in tasks
            if is_suitable and not job.outcomes and job.lease_ends_at <= now:
                job.holder = worker
                job.lease_ends_at = now + LEASE_SECONDS
                return job.work
        return None

    def is_open(self, job: int) -> bool:
        """Return whether an answer to this job would still count."""
        return job in self._jobs and not self._jobs[job].outcomes

    def renew(self, worker: str, now: float) -> None:
        """Extend the leases of a worker that has shown progress."""
        self._set_lease_end(worker, now + LEASE_SECONDS)

    def keep_only(self, worker: str, jobs: Collection[int], now: float) -> None:
        """Renew a client's leases on these jobs, and release its other jobs."""
        self.release(worker)
        for job in filter(None, map(self._jobs.get, jobs)):
            if job.work.task in self._external and job.lease_ends_at <= now:
                job.holder = worker
                job.lease_ends_at = now + LEASE_SECONDS

    def release(self, worker: str) -> None:
        """Make a worker's jobs available to other workers at once."""
        self._set_lease_end(worker, -math.inf)

    def record(self, score: Score) -> Scored | None:
        """Take the first valid answer to a job. Return the candidate's result if this answer settles it."""
        job = self._jobs.get(score.job)
        if self.open is None or job is None or job.outcomes:
            return None  # the answer is late, or a duplicate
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
        """Return whether the candidate would miss its required value even if all its further episodes succeeded."""
        # Where a task has a return range, high returns may make up for failures.
        if candidate.required_value is None or self._config.return_ranges:
            return False
        counted = [job for job in self._jobs.values() if self._config.tasks[job.work.task].collect]
        failures = sum(outcome.success is False for job in counted for outcome in job.outcomes)
        return failures > 0 and 1 - failures / sum(job.work.count for job in counted) < candidate.required_value

    def _set_lease_end(self, worker: str, lease_ends_at: float) -> None:
        for job in self._jobs.values():
            if job.holder == worker:
                job.lease_ends_at = lease_ends_at
                job.holder = worker if lease_ends_at > -math.inf else None

    def _open(self, candidate: Candidate) -> None:
        self.open = candidate
        plan = candidate.plan
        # Weak tasks go first. Their jobs are the longest, and show soonest whether a required value is in reach.
        for task in sorted(range(len(self._task_names)), key=lambda task: -self._failures[task]):
            size = self._job_size(task, plan)
            episodes = candidate.sample.get(task, range(0)) if candidate.sample else range(plan.episodes)
            for first in episodes[::size]:
                count = min(size, episodes.stop - first)
                self._jobs[self._job_count] = _Job(
                    Evaluate(job=self._job_count, plan=plan, task=task, first=first, count=count)
                )
                self._job_count += 1

    def _job_size(self, task: int, plan: Plan) -> int:
        if task in self._external:
            return 1
        return plan.episodes if self._config.tasks[task].vector else JOB_EPISODES  # a batch plays them all together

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
            {self._task_names[task]: task_outcomes for task, task_outcomes in self._outcomes().items()},
            self._config.return_ranges,
            self._config.protocol,
            self._config.held_out,
        )
        is_selection = candidate.check is None  # a further score has other starts than the base's
        if (
            is_selection
            and RESIDUAL_SHARE in snapshot.tensors
            and not (self._base or snapshot.tensors[RESIDUAL_SHARE][0])
        ):
            self._base = BaseScore(evaluation.version, evaluation.success, evaluation.mean_return)
        stage = self.best.stage if self.best else UNSET
        return replace(evaluation, stage=stage, base=self._base if is_selection else UNSET)

    def _close(self, candidate: Candidate, evaluation: Evaluation | None) -> Scored:
        """End the scoring of the open candidate, update the best score, and open the waiting candidate."""
        plan = candidate.plan
        competes = candidate.check is None
        if evaluation and competes and (self.best is None or evaluation.rank(plan) > self.best.rank(plan)):
            self.best = evaluation
        outcomes = self._outcomes()
        next_candidate = self.waiting
        self.clear()
        if next_candidate:
            self._open(next_candidate)
        return Scored(candidate, evaluation, outcomes)
