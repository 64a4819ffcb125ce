"""The ledger credits each score to the version that earned it, whatever evaluators lose, repeat or spoil."""

import functools
import math
from dataclasses import replace as replace_fields

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from helpers import toy, toy_config
from mtsac.errors import BadMessage
from mtsac.records.scores import Outcome, Plan, summarise
from mtsac.records.snapshot import Snapshot
from mtsac.service.ledger import LEASE_SECONDS, Candidate, Ledger
from mtsac.wire.messages import Score

TASKS = ("a", "b")
PLAN = Plan(episodes=7, seed=0, max_steps=10, stop_at_success=False)


@functools.cache
def config_of(names):
    return toy_config({"tasks": [toy(name) for name in names]})


def candidate(version, check=None):
    return Candidate(Snapshot(version, f"digest {version}", "{}", {}), PLAN, check)


def true_outcome(version, task, episode):
    """Return an outcome whose return encodes its version and its episode, so that any mix-up shows in the sum."""
    return Outcome(task, 1, (version + 1.0) * 2.0**episode, (version * 5 + episode * 3 + task) % 7 < version % 5)


def answer(job, version):
    outcomes = tuple(true_outcome(version, job.task, episode) for episode in range(job.first, job.first + job.count))
    return Score(job.job, version, f"digest {version}", outcomes)


def true_score(version):
    outcomes = {name: [true_outcome(version, task, i) for i in range(PLAN.episodes)] for task, name in enumerate(TASKS)}
    return summarise(version, f"digest {version}", 0, 0.0, outcomes)


SPOILERS = {
    "wrong digest": lambda score: replace(score, digest="other", outcomes=score.outcomes[:1] * len(score.outcomes)),
    "wrong version": lambda score: replace(score, version=score.version + 1),
    "nan": lambda score: replace(score, outcomes=tuple(replace(o, total_reward=math.nan) for o in score.outcomes)),
    "short": lambda score: replace(score, outcomes=score.outcomes[1:]),
    "other task": lambda score: replace(score, outcomes=tuple(replace(o, task=1 - o.task) for o in score.outcomes)),
}
EVENTS = ["offer", "wait", "lose", "double", *["lease", "deliver"] * 5, *SPOILERS]


class World:
    """A ledger, and evaluators whose answers are delayed, lost, doubled or spoiled by the given events."""

    def __init__(self):
        self.ledger = Ledger(config_of(TASKS))
        self.now = 0.0
        self.offered = 0
        self.in_flight = []
        self.scored = []
        self.skipped = []

    def happen(self, event, choice):
        ledger = self.ledger
        if event == "offer":
            if skipped := ledger.offer(candidate(self.offered)):
                self.skipped.append(skipped.snapshot.version)
            self.offered += 1
        elif event == "wait":
            self.now += LEASE_SECONDS * 0.6
        elif event == "lease":
            if job := ledger.lease(f"worker {choice % 4}", self.now):
                self.in_flight.append(answer(job, ledger.open.snapshot.version))
        elif self.in_flight:
            score = self.in_flight.pop(choice % len(self.in_flight))  # in any order, however late
            if event == "double":
                self.in_flight += [score, score]
            elif event != "lose":
                self.deliver(SPOILERS.get(event, lambda score: score)(score))

    def deliver(self, score):
        before = self.ledger.best
        try:
            scored = self.ledger.record(score)
        except BadMessage:
            scored = None
        if scored:
            self.scored.append(scored.evaluation)
            assert scored.evaluation == true_score(scored.candidate.snapshot.version)
        assert before is None or self.ledger.best.success >= before.success


@settings(max_examples=200)
@given(st.lists(st.tuples(st.sampled_from(EVENTS), st.integers(0, 20)), min_size=40, max_size=200))
def test_scores_stay_whole_under_any_faults_and_finish_once_they_stop(events):
    world = World()
    for event, choice in [("offer", 0), *events]:
        world.happen(event, choice)
        assert world.offered - len(world.scored) - len(world.skipped) <= 2  # only the open and the waiting candidate

    world.now += LEASE_SECONDS
    world.in_flight.clear()
    for _ in range(8):  # the jobs of two candidates
        world.happen("lease", 0)
        world.happen("deliver", 0)

    versions = [evaluation.version for evaluation in world.scored]
    assert world.ledger.open is None
    assert sorted(versions + world.skipped) == list(range(world.offered))
    assert versions[-1] == world.offered - 1
    assert world.ledger.best == max(world.scored, key=lambda evaluation: evaluation.rank(PLAN))


def test_a_job_is_offered_again_only_when_its_holder_has_gone_quiet():
    ledger = Ledger(config_of("a"))
    ledger.offer(replace_plan(candidate(0), episodes=1))
    job = ledger.lease("slow", 0.0)
    ledger.renew("slow", 10.0)
    assert ledger.lease("other", LEASE_SECONDS + 9) is None
    assert ledger.lease("other", LEASE_SECONDS + 10) == job


def replace_plan(original, **changes):
    return Candidate(original.snapshot, replace(original.plan, **changes), original.check)


def test_a_further_score_never_becomes_the_best():
    ledger = Ledger(config_of(TASKS), best=true_score(1))
    assert true_score(4).success > true_score(1).success
    ledger.offer(candidate(4, check="official"))
    while job := ledger.lease("worker", 0.0):
        scored = ledger.record(answer(job, 4))
    assert (scored.evaluation, ledger.best) == (true_score(4), true_score(1))


@pytest.mark.parametrize(
    ("stop_at_success", "earlier", "later", "winner"),
    [
        (False, (True, 1.0), (False, 9.0), "earlier"),  # success comes before return
        (False, (True, 9.0), (True, 1.0), "earlier"),
        (True, (True, 9.0), (True, 1.0), "later"),  # a return cut short is no tie-break
        (True, (False, 9.0), (False, 1.0), "earlier"),
        (False, (None, 9.0), (None, 1.0), "earlier"),
        (False, (None, 1.0), (None, 1.0), "later"),
    ],
)
def test_success_ranks_before_return_and_the_later_version_wins_a_tie(stop_at_success, earlier, later, winner):
    plan = replace(PLAN, stop_at_success=stop_at_success)
    ranks = {
        name: summarise(version, "", 0, 0.0, {"a": [Outcome(0, 1, total, success)]}).rank(plan)
        for version, (name, (success, total)) in enumerate({"earlier": earlier, "later": later}.items())
    }
    assert max(ranks, key=ranks.get) == winner


@pytest.mark.parametrize("successes", [0, 37, 100])
def test_the_interval_is_wilsons(successes):
    from scipy.stats import binomtest

    evaluation = summarise(0, "", 0, 0.0, {"a": [Outcome(0, 1, 0.0, i < successes) for i in range(100)]})
    assert evaluation.interval() == pytest.approx(binomtest(successes, 100).proportion_ci(method="wilson"), abs=1e-6)


def play(ledger, fails):
    """Answer jobs until the candidate is settled.

    Return its result, and the task of each job. `fails` lists (task, episode).
    """
    tasks = []
    scored = None
    while scored is None:
        job = ledger.lease("worker", 0.0)
        episodes = range(job.first, job.first + job.count)
        outcomes = tuple(Outcome(job.task, 3, 0.0, (job.task, episode) not in fails) for episode in episodes)
        scored = ledger.record(Score(job.job, 1, "digest 1", outcomes))
        tasks.append(job.task)
    return scored, tasks


@pytest.mark.parametrize(("failures", "tasks"), [(2, [1, 1, 0, 0]), (3, [1])])
def test_a_check_starts_with_the_weak_tasks_and_is_given_up_once_its_value_is_out_of_reach(failures, tasks):
    ledger = Ledger(config_of(TASKS))
    fails = {(1, episode) for episode in range(failures)}
    ledger.offer(candidate(1))
    selected, order = play(ledger, fails)
    assert (order, selected.steps) == ([0, 0, 1, 1], 42)
    ledger.offer(replace_fields(candidate(1, "official"), required_value=12 / 14 - 1e-9))
    scored, order = play(ledger, fails)
    assert order == tasks
    assert (scored.evaluation is None) == (failures > 2)
    assert (ledger.open, ledger.best) == (None, selected.evaluation)


def test_failures_of_a_held_out_task_do_not_end_a_check_early():
    ledger = Ledger(toy_config({"tasks": [toy("a") | {"collect": False, "as": "b"}, toy("b")]}))
    ledger.offer(replace_fields(candidate(1, "official"), required_value=1.0))
    assert play(ledger, {(0, episode) for episode in range(7)})[0].evaluation.success == 1
