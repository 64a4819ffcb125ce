"""What the trainer decides when workers are slow, frozen, absent or failing. No process, socket or real wait."""

import pytest

import mtsac
from collectors.collector import Collector
from helpers import assert_earns_its_score, fresh_snapshot, toy, toy_config, work
from mtsac.acting.policy import Policy
from mtsac.envs.pool import EnvPool
from mtsac.records.experience import Fault
from mtsac.service.coordinator import Faults
from mtsac.service.ledger import LEASE_SECONDS
from mtsac.settings import schema
from mtsac.store.checkpoint import read_checkpoint
from mtsac.wire.messages import Evaluate
from mtsac.workers.launchers import Exit
from mtsac.workers.roster import Roster
from mtsac.workers.supervisor import START_SECONDS, Supervisor
from simulation import simulate

ENDLESS = {"train.total_steps": 10**9, "train.compile": False, "eval.every_steps": 200, "log.every_seconds": 1}


def test_max_minutes_ends_training_and_adds_up_over_resumes(lab):
    def stop_half_way(world):
        yield world.after(3)
        world.stop()

    settings = ENDLESS | {"train.max_minutes": 0.1, "train.final_learning_rate": 0.0}
    simulate(lab, settings, stop_half_way)
    steps = lab.latest("env_steps")
    simulate(lab, settings)
    last = read_checkpoint(lab.final).snapshot
    assert last.seconds == pytest.approx(6, abs=0.3)
    assert last.env_steps == pytest.approx(2 * steps, rel=0.3)
    assert "is finished" in lab.inline(settings).finish().output


def test_with_no_evaluator_training_goes_on_and_the_same_command_scores_it_later(lab, caplog):
    assert simulate(lab, {"workers.evaluators": 0}).best is None
    assert "no evaluator turned up" in caplog.text
    facts = lab.call("mtsac.inspect_checkpoint", lab.run, "--json").json()
    assert (facts["scored"], facts["success"], facts["env_steps"]) == (False, None, 1500)

    rows, best = lab.metrics(), simulate(lab).best
    assert (best.version, best.digest, lab.metrics()) == (facts["version"], facts["digest"], rows)
    assert read_checkpoint(lab.final).evaluation == best


def test_a_missing_collector_is_reported_with_the_command_that_starts_one(lab, caplog):
    def script(world):
        yield world.after(65)
        assert caplog.text.count("nothing is collected without a worker") == 1
        world.add("late", "collect")

    assert simulate(lab, {"workers.collectors": 0, "log.every_seconds": 10}, script).best


def test_a_frozen_evaluators_job_goes_to_another_and_its_late_answer_is_not_counted(lab):
    def script(world):
        yield lambda: isinstance(world.work_of("evaluate-0"), Evaluate)
        world.frozen |= {"evaluate-0", "collect-0"}
        world.add("other", "evaluate")
        yield world.after(LEASE_SECONDS - 2)
        assert not lab.evaluations()
        yield lab.evaluations
        world.frozen = {"other"}
        yield lambda: len(lab.evaluations()) > 2
        world.stop()

    simulate(lab, ENDLESS, script)
    rows = lab.evaluations()
    assert len({row["version"] for row in rows}) == len(rows)
    assert {row["tasks"]["left"]["episodes"] for row in rows} == {2}
    assert_earns_its_score(lab.best)


@pytest.mark.parametrize("collectors", [1, 2, 8])
def test_the_ratio_and_the_balance_hold_with_any_number_of_collectors(lab, monkeypatch, collectors):
    monkeypatch.setattr(schema, "UPDATES_PER_VERSION", 2)
    tasks = [toy("short", length=5), toy("long", length=20)]
    settings = {"tasks": tasks, "train.total_steps": 3000, "train.updates_per_step": 0.04, "train.max_debt": 10}
    simulate(lab, settings | {"workers.collectors": collectors, "log.every_seconds": 0.02})

    rows = lab.metrics()
    last, most_in_flight = rows[-1], collectors * 40
    assert last["env_steps"] == 3000
    assert last["updates"] == pytest.approx(0.04 * (last["env_steps"] - 100), abs=2)
    assert max(row["debt"] for row in rows) <= 10 + 0.04 * most_in_flight
    assert last["tasks"]["short"]["steps"] / last["env_steps"] == pytest.approx(0.5, abs=0.05)
    assert any(row["policy_lag"] for row in rows) or collectors == 1


@pytest.mark.parametrize("seed", [0, 1])
def test_a_chunk_is_acted_on_one_version_and_stamped_with_it(seed):
    config = toy_config()
    policy, batches = Policy(fresh_snapshot(config, version=5)), []
    policy.outputs = lambda rows, tasks, ask=policy.outputs: batches.append(len(rows)) or ask(rows, tasks)
    collect = Collector(config, EnvPool(config), lambda: None)
    chunk, again = (collect(work((0, 1, 1), seed), policy) for _ in range(2))
    assert (chunk.version, chunk.steps, batches) == (5, 30, [3] * 20)
    assert chunk.outcomes == again.outcomes


def test_in_a_row_means_in_a_row():
    faults, fault = Faults(("a", "b")), Fault(0, "its traceback")
    for _ in range(3):
        faults.note("collect", {0}, [fault] * 9)  # among episodes that worked
        faults.note("collect", {1}, [fault] * 7)
        faults.note("evaluate", {0}, [])
    with pytest.raises(mtsac.RunError, match="'a' failed 8 times in a row"):
        faults.note("collect", {1}, [fault])


class Site:
    """A supervisor, with stand-ins for its launcher and workers, on a clock that the test moves."""

    placed = True

    def __init__(self, *roles):
        self.seconds, self.started, self.exits = 0.0, {}, {}
        self.roster, self.supervisor = Roster(30, lambda: self.seconds), Supervisor(self, 30)
        for role in roles:
            self.supervisor.add(role, 1)

    def start(self, role, name):
        self.started[name] = self.seconds
        methods = {"poll": lambda _: self.exits.get(name), "end": lambda _: None, "placed": True}
        return type("Handle", (), methods)()

    def let_pass(self, seconds, step=0.25, meanwhile=lambda: None):
        for _ in range(round(seconds / step)):
            self.seconds += step
            self.roster.tick()
            meanwhile()
            self.supervisor.check(self.roster)


def test_a_worker_that_keeps_crashing_is_retried_with_back_off_and_then_ends_the_run():
    site = Site("collect")
    site.exits = {f"collect-{number}": Exit("exited with status 3", own_fault=True) for number in range(1, 9)}
    with pytest.raises(mtsac.RunError, match=r"status 3, the last of 4 in a row .* output is above"):
        site.let_pass(60)
    assert list(site.started.values()) == [0, 0.75, 2.0, 4.25]  # each is noticed a step after its start


def test_slow_workers_and_slow_saves_kill_nobody_and_silence_does():
    site = Site("collect")
    site.let_pass(START_SECONDS)
    site.roster.admit("collect-1", "collect")
    site.let_pass(100, meanwhile=lambda: site.roster.hear(site.roster.get("collect-1")))
    site.let_pass(1000, step=500)  # the trainer was away
    assert site.supervisor.replaced == 0
    site.let_pass(30)
    assert list(site.started) == ["collect-1", "collect-2"]


def test_a_refused_worker_is_not_started_again_and_ends_the_run_only_if_it_was_the_last():
    site, refused = Site("evaluate", "evaluate"), Exit("exited with status 2", own_fault=True, refused=True)
    site.exits["evaluate-2"] = refused
    site.let_pass(20)
    assert len(site.started) == 2
    site.exits["evaluate-1"] = refused
    with pytest.raises(mtsac.RunError, match="could not take part"):
        site.let_pass(1)
