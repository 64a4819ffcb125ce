"""Workers that are real processes, and that die, hang, pause or join from outside."""

from contextlib import suppress

import psutil

from forking import fork_trainer
from helpers import ENDLESS, assert_earns_its_score, is_alive, toy
from mtsac.wire.client import Client
from mtsac.wire.messages import Act, Poll

OUTSIDE = {"workers.collectors": 0, "workers.evaluators": 0}


def niceness_asked(worker):
    """Return the niceness that a worker's command line asks for, which does not depend on the tests' own niceness."""
    with suppress(psutil.Error, StopIteration):  # the process has just ended, or has not begun
        return next(int(word.removeprefix("--nice=")) for word in worker.cmdline() if word.startswith("--nice="))
    return -1


def test_workers_that_die_or_hang_are_replaced_at_the_same_priority(lab):
    trigger = lab.folder / "hang now"
    tasks = [toy("a", "Faulty", fault="hang", delay=0.003, trigger=str(trigger))]
    settings = {"tasks": tasks, "workers.timeout_seconds": 4, "workers.collectors": 2}
    trainer = fork_trainer(lab, ENDLESS | settings, SLURM_CPUS_PER_TASK="2")

    def priorities():  # the evaluator, and a collector beyond the free CPUs, run in the background
        return sorted(map(niceness_asked, trainer.workers()))

    trainer.wait_until(lambda: priorities() == [0, 2, 8] and lab.latest("evaluators"))
    victims = [min(trainer.workers("collect"), key=niceness_asked), *trainer.workers("evaluate")]
    victims[0].kill()
    victims[1].suspend()
    trainer.wait_until(lambda: not is_alive(victims[0]))
    trigger.touch()
    trainer.wait_until(lambda: lab.latest("replaced_workers") >= 3 and priorities() == [0, 2, 8])
    lab.wait_for_progress(trainer)
    assert not any(map(is_alive, victims))
    assert "was ended by signal 9" in trainer.output
    assert trainer.output.count("made no progress") >= 2


def test_collectors_yield_to_scores_whose_cost_is_bounded(lab):
    trainer = fork_trainer(lab, ENDLESS | {"workers.collectors": 2, "eval.step_share": 0.1}, SLURM_CPUS_PER_TASK="2")
    trainer.wait_until(lambda: lab.latest("collectors") == 2 and lab.latest("evaluators"))
    nice = [sorted(map(niceness_asked, trainer.workers(role))) for role in ("collect", "evaluate")]
    assert nice == [[8, 16], [2]]


def test_a_paused_worker_costs_no_memory_and_wakes_to_the_newest_version(lab):
    big = {"network.hidden": [512, 512], "network.critic_hidden": [8], "sac.batch_size": 4}
    quiet = {"workers.evaluators": 0, "eval.every_steps": 10**9, "train.max_debt": 2, "tasks": [toy("a", length=20)]}
    unlimited = "import mtsac.service.coordinator as coordinator; coordinator.WEIGHT_BYTES_PER_SECOND = 1e12"
    every_update = "import mtsac.settings.schema as schema; schema.UPDATES_PER_VERSION = 1"
    trainer = fork_trainer(lab, ENDLESS | big | quiet, preamble=f"{unlimited}; {every_update}")
    paused = Client(lab.run, "collect")
    assert paused.join()
    paused.send(Poll())  # it does not read the answer

    def memory_at(version):
        trainer.wait_until(lambda: lab.latest("version") >= version)
        return psutil.Process(trainer.pid).memory_info().rss

    before = memory_at(20)
    first = lab.latest("version")
    assert memory_at(first + 60) - before < 40e6  # a queue of those snapshots would be 63 MB
    newest = lab.latest("version")
    paused.receive()
    while not isinstance(paused.ask(Poll()), Act):
        pass
    assert paused.snapshot.version >= newest
    paused.close()


def test_outside_workers_start_first_outlive_a_restart_and_exit_0_at_the_end(lab):
    collector = lab.worker("collect")
    collector.wait_for("waiting for")
    trainer = fork_trainer(lab, ENDLESS | OUTSIDE | {"train.save_every_seconds": 0.5})
    trainer.wait_until((lab.run / "connection.json").exists)
    copy = lab.folder / "copied.json"
    copy.write_bytes((lab.run / "connection.json").read_bytes())
    evaluator = lab.worker("evaluate", connect=copy)
    lab.wait_for_progress(trainer)
    trainer.kill()
    trainer.wait()

    config = lab.config_file(ENDLESS | OUTSIDE | {"train.total_steps": lab.latest("env_steps") + 1000})
    lab.call("mtsac.train", "--config", config, "--run-dir", lab.run).finish()
    for worker in (collector, evaluator):
        assert worker.finish().output.count("joined the run") == 2
    assert_earns_its_score(lab.final)
    assert "the run is over" in lab.call("collectors.collect", "--connect", lab.run).finish().output  # it is too late
