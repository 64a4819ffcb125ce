"""Stopping and resuming a trainer that is a real process: by signal, by kill, and on a full disk."""

import json
import signal
import sys

import numpy as np
import psutil
import pytest

from forking import fork_trainer
from helpers import ENDLESS, assert_earns_its_score, is_alive, toy, wait_until
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.logs import read_rows
from odd_tasks import odd
from simulation import simulate

SAVING = ENDLESS | {"train.save_every_seconds": 0.5}
# Code for the trainer's process, which then freezes itself once, while a round's work is with the collectors.
FREEZE_IN_MID_ROUND = """
import os, signal
from mtsac.service.coordinator import LockStep
usual = LockStep.assign
def assign(schedule, *arguments):
    work = usual(schedule, *arguments)
    if work and schedule.training.pacing.steps >= 400:
        LockStep.assign = usual
        os.kill(os.getpid(), signal.SIGSTOP)
    return work
LockStep.assign = assign
"""


def newest_state(lab):
    return max((lab.run / "resume").glob("state-*.npz"), default=None)


def saved_steps(path):
    with np.load(path) as arrays:
        return json.loads(arrays["header"].tobytes())["values"]["training"]["steps"]


def with_simulators(lab):
    return {"tasks": [odd("OwnsASimulator", name, folder=str(lab.folder), delay=0.003) for name in ("left", "right")]}


def open_tasks(lab):
    return list(lab.folder.glob("open-*"))


@pytest.mark.parametrize("algorithm", ["sac", "a3c"])
def test_an_interrupted_deterministic_run_ends_on_the_digest_of_an_unbroken_inline_one(lab, algorithm):
    """The digest would change if the resume left anything out or did it twice, or if timing mattered."""
    settings = {"algorithm": algorithm, "train.deterministic": True, "train.total_steps": 800}
    settings |= {"train.final_learning_rate": 0.1, "workers.collectors": 2, "eval.every_steps": 10**6}
    settings |= {"tasks": [toy("a"), toy("b", goal=0.0)]}
    trainer = fork_trainer(lab, settings | {"workers.evaluators": 0}, preamble=FREEZE_IN_MID_ROUND)
    trainer.wait_until(lambda: psutil.Process(trainer.pid).status() == psutil.STATUS_STOPPED)
    workers = trainer.workers()
    trainer.send_signal(signal.SIGTERM)
    trainer.send_signal(signal.SIGCONT)
    assert "resumes it" in trainer.finish(128 + signal.SIGTERM).output
    assert (len(workers), any(map(is_alive, workers)), lab.final.exists()) == (2, False, False)
    assert saved_steps(newest_state(lab)) == lab.latest("env_steps") < 800
    assert lab.latest("updates") > 4

    assert "resuming from" in lab.inline(settings).finish().output
    lab.inline(settings, run=lab.folder / "unbroken").finish()
    digests = {read_checkpoint(run / "final.safetensors").snapshot.digest for run in (lab.run, lab.folder / "unbroken")}
    assert len(digests) == 1


def test_a_second_ctrl_c_exits_at_once(lab):
    slow_save = "import time, numpy; numpy.savez = lambda *_, **__: [print('saving', flush=True), time.sleep(3600)]"
    trainer = fork_trainer(lab, {"workers.collectors": 0, "workers.evaluators": 0}, preamble=slow_save)
    trainer.wait_for("saving")
    wait_until(lambda: trainer.send_signal(signal.SIGINT) or trainer.poll() is not None, 10)
    trainer.finish(128 + signal.SIGINT)


def test_a_killed_run_closes_its_tasks_and_resumes_past_half_written_and_damaged_files(lab, caplog):
    settings = SAVING | with_simulators(lab)
    trainer = fork_trainer(lab, settings)
    lab.wait_for_progress(trainer)
    trainer.wait_until(lambda: lab.latest("env_steps") > 1200)
    workers = trainer.workers()
    workers[0].suspend()  # even a frozen worker must end with its trainer
    assert open_tasks(lab)
    trainer.kill()
    wait_until(lambda: not any(map(is_alive, workers)), 10)
    assert not open_tasks(lab)

    used = lab.latest("version")
    best = read_checkpoint(lab.best).evaluation
    logged = lab.metrics()
    *_, before, newest = sorted((lab.run / "resume").glob("state-*.npz"))
    content = bytearray(newest.read_bytes())
    content[content.index(b"replay.0") + 300] ^= 1
    newest.write_bytes(content)
    for log in ("metrics.jsonl", "evaluations.jsonl"):
        with (lab.run / log).open("a") as file:
            file.write('{"version": 12')
    scored = len(lab.evaluations())
    steps = saved_steps(before)

    def until_a_worse_score(world):
        yield lambda: any(row["return"] < best.mean_return for row in lab.evaluations()[scored + 1 :])
        world.stop()

    simulate(lab, settings | {"sac.target_entropy": 0.6, "sac.actor_learning_rate": 10.0}, until_a_worse_score)
    assert f"resuming from {steps:,} steps" in caplog.text
    assert f"{newest.name} is damaged" in caplog.text
    rows = lab.evaluations()
    undone = read_rows(lab.run / "metrics-undone.jsonl")
    assert min(row["version"] for row in rows[scored + 1 :]) > used
    assert read_checkpoint(lab.best).evaluation.mean_return == max(row["return"] for row in rows)
    assert len(list((lab.run / "resume").glob("state-*"))) == 2
    assert undone and all(row in lab.metrics() + undone for row in logged)
    for key, log in (("seconds", rows), ("version", rows), ("seconds", lab.metrics()), ("env_steps", lab.metrics())):
        assert [row[key] for row in log] == sorted(row[key] for row in log)
    lab.call("mtsac.inspect_checkpoint", lab.run).finish()


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_disk_that_takes_no_more_gives_a_clear_error_and_leaves_files_whole_and_tasks_closed(lab):
    import resource

    settings = SAVING | with_simulators(lab) | {"network.hidden": [128, 128]}
    trainer = fork_trainer(lab, settings)
    lab.wait_for_progress(trainer)
    resource.prlimit(trainer.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))  # writes fail part of the way through
    output = trainer.finish(1).output
    assert "cannot write" in output
    assert "Earlier files are whole" in output
    assert "Traceback" not in output
    assert not list(lab.run.rglob("*.partial")) + open_tasks(lab)
    assert_earns_its_score(lab.best)

    output = lab.inline(settings | {"train.total_steps": 1}).finish().output
    assert "resuming from" in output
    assert "damaged" not in output
