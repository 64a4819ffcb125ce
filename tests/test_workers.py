"""Workers that die, hang, freeze, fail or come from outside."""

import signal

import numpy as np
import psutil
import pytest

from helpers import ENDLESS, assert_earns_its_score, is_alive, toy, toy_config
from mtsac.store.checkpoint import read_checkpoint
from mtsac.wire.client import Client
from mtsac.wire.messages import Act, Poll

OUTSIDE = {"workers.collectors": 0, "workers.evaluators": 0}


def test_with_no_evaluator_training_goes_on_and_ends_unscored(lab):
    trainer = lab.train({"workers.evaluators": 0}).finish()
    assert "no evaluator turned up" in trainer.output
    assert not lab.best.exists()
    facts = lab.python("mtsac.inspect_checkpoint", lab.run, "--json").json()
    assert (facts["scored"], facts["success"], facts["env_steps"]) == (False, None, 1500)


def test_the_evaluator_and_collectors_beyond_the_free_cpus_run_in_the_background(lab):
    trainer = lab.train(ENDLESS | {"workers.collectors": 2}, SLURM_CPUS_PER_TASK="2")

    def priorities():
        return sorted(worker.nice() - psutil.Process().nice() for worker in trainer.workers())

    trainer.wait_until(lambda: priorities() == [0, 8, 8])
    first = min(trainer.workers("collect"), key=psutil.Process.nice)
    first.kill()
    trainer.wait_until(lambda: lab.latest("collectors") == 2 and lab.latest("replaced_workers") == 1)
    assert priorities() == [0, 8, 8]


def test_a_frozen_evaluators_job_goes_to_another_and_its_late_answer_is_not_counted(lab):
    trace = lab.folder / "at work"
    trainer = lab.train(ENDLESS | {"workers.evaluators": 0, "tasks": [toy("slow", delay=0.01)]})
    frozen = lab.worker("evaluate", TOY_DELAY="0.1", TOY_TRACE=str(trace))
    trainer.wait_until(trace.exists)
    frozen.send_signal(signal.SIGSTOP)
    other = lab.worker("evaluate")
    trainer.wait_until(lab.evaluations, seconds=30)

    other.terminate()
    other.finish(128 + signal.SIGTERM)
    frozen.send_signal(signal.SIGCONT)
    scored = len(lab.evaluations())
    trainer.wait_until(lambda: len(lab.evaluations()) > scored + 1)
    rows = lab.evaluations()
    assert len({row["version"] for row in rows}) == len(rows)
    assert {row["tasks"]["slow"]["episodes"] for row in rows} == {2}
    assert_earns_its_score(lab.best)


def test_workers_that_die_or_hang_are_replaced(lab):
    trigger = lab.folder / "hang now"
    tasks = [toy("a", "Faulty", fault="hang", delay=0.003, trigger=str(trigger))]
    trainer = lab.train(ENDLESS | {"tasks": tasks, "workers.timeout_seconds": 5})
    lab.wait_for_progress(trainer)
    victims = trainer.workers()
    trainer.workers("collect")[0].kill()
    trainer.workers("evaluate")[0].suspend()
    trainer.wait_until(lambda: lab.latest("replaced_workers") >= 2)
    lab.wait_for_progress(trainer)
    assert not any(map(is_alive, victims))

    replaced = lab.latest("replaced_workers")
    trigger.touch()
    trainer.wait_until(lambda: lab.latest("replaced_workers") > replaced)
    lab.wait_for_progress(trainer)
    assert "was ended by signal 9" in trainer.output
    assert trainer.output.count("made no progress") >= 2


def test_a_worker_that_keeps_crashing_is_retried_with_back_off_and_then_ends_the_run(lab):
    output = lab.train({"tasks": [toy("a", "Faulty", fault="exit")], "workers.evaluators": 0}).finish(1).output
    assert all(f"Another starts in {delay} s" in output for delay in (0.5, 1, 2))
    assert "exited with status 3, the last of 4 in a row" in output


def test_a_task_that_keeps_raising_ends_the_run_with_its_name_and_traceback(lab):
    trainer = lab.train(ENDLESS | {"tasks": [toy("fine"), toy("brökén", "Faulty", fault="raise")]})
    output = trainer.finish(1, seconds=60).output
    assert "error: task 'brökén' failed" in output
    assert 'raise ZeroDivisionError("the toy broke")' in output


def test_slow_workers_and_slow_saves_kill_nobody(lab):
    slow_save = "import time, numpy; save = numpy.savez; numpy.savez = lambda *a, **k: [time.sleep(6), save(*a, **k)]"
    settings = {"tasks": [toy("slow", delay=0.3)], "train.total_steps": 40, "train.warmup_steps": 0}
    settings |= {"workers.timeout_seconds": 4, "train.save_every_seconds": 8, "eval.every_steps": 20}
    trainer = lab.train(settings, preamble=slow_save).finish()
    assert "Another starts" not in trainer.output
    assert len(list((lab.run / "resume").glob("state-*"))) == 2
    assert_earns_its_score(lab.best)


def test_rare_faults_and_non_finite_numbers_cost_only_their_episodes(lab):
    tasks = [toy(fault, "Faulty", fault=fault, share=0.3) for fault in ("observation", "reward")]
    trigger = lab.folder / "raise now"
    trigger.touch()
    lab.train({"tasks": [*tasks, toy("raise", "Faulty", fault="raise", trigger=str(trigger))]}).finish()
    assert (lab.latest("task_faults"), lab.latest("bad_messages")) == (1, 0)
    assert lab.latest("tasks")["reward"]["steps"] < 10 * lab.latest("tasks")["reward"]["episodes"]
    with np.load(max((lab.run / "resume").glob("state-*"))) as state:
        assert all(np.isfinite(array).all() for array in state.values())
    assert all(np.isfinite(array).all() for array in read_checkpoint(lab.best).snapshot.tensors.values())


def test_a_paused_worker_costs_no_memory_and_wakes_to_the_newest_version(lab):
    big = {"network.hidden": [512, 512], "network.critic_hidden": [8], "sac.batch_size": 4, "train.publish_every": 1}
    trainer = lab.train(ENDLESS | big | {"workers.evaluators": 0, "eval.every_steps": 10**9, "train.max_debt": 2})
    paused = Client(lab.run, "collect")
    assert paused.join()
    paused.send(Poll())  # and does not read the answer

    def memory_at(version):
        trainer.wait_until(lambda: lab.latest("version") >= version)
        return psutil.Process(trainer.pid).memory_info().rss

    before, first = memory_at(30), lab.latest("version")
    assert memory_at(first + 100) - before < 40e6  # a queue of those snapshots would be 100 MB
    newest = lab.latest("version")
    paused.receive()
    while not isinstance(paused.ask(Poll()), Act):
        pass
    assert paused.snapshot.version >= newest
    paused.close()


def test_outside_workers_start_first_outlive_a_restart_and_exit_0_at_the_end(lab):
    collector = lab.worker("collect")
    collector.wait_for("waiting for")
    trainer = lab.train(ENDLESS | OUTSIDE | {"train.save_every_seconds": 0.5})
    trainer.wait_until((lab.run / "connection.json").exists)
    (copy := lab.folder / "copied.json").write_bytes((lab.run / "connection.json").read_bytes())
    evaluator = lab.worker("evaluate", connect=copy)
    lab.wait_for_progress(trainer)
    trainer.kill()
    trainer.wait()

    lab.train(ENDLESS | OUTSIDE | {"train.total_steps": lab.latest("env_steps") + 1000}).finish()
    for worker in (collector, evaluator):
        assert worker.finish().output.count("joined the run") == 2
    assert_earns_its_score(lab.final)
    assert "the run is over" in lab.worker("collect").finish().output  # one that comes too late


@pytest.mark.parametrize("seed", [0, 1])
def test_a_chunk_is_acted_on_one_version_and_stamped_with_it(seed):
    from collectors.chunks import Collector
    from helpers import fresh_snapshot
    from mtsac.policy.policy import Policy
    from mtsac.suites.pool import Suite

    config = toy_config()
    policy, batches = Policy(fresh_snapshot(config, version=5)), []
    policy.model.register_forward_hook(lambda model, inputs, outputs: batches.append(len(outputs)))
    collect = Collector(config, Suite(config.tasks, config.metaworld), lambda: None)
    chunk, again = (collect(Act(ticket=1, tasks=(0, 1, 1), seed=seed), policy) for _ in range(2))
    assert (chunk.version, chunk.steps, batches) == (5, 30, [3] * 20)
    assert chunk.outcomes == again.outcomes
