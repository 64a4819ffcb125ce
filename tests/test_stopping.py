"""Stopping and resuming, with real processes."""

import json
import signal
import sys

import numpy as np
import pytest

from helpers import ENDLESS, assert_earns_its_score, is_alive, toy, wait_until
from mtsac.store.checkpoint import read_checkpoint

SAVING = ENDLESS | {"train.save_every_seconds": 0.5}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def newest_state(lab):
    return max((lab.run / "resume").glob("state-*.npz"), default=None)


def saved_steps(path):
    with np.load(path) as arrays:
        return json.loads(arrays["header"].tobytes())["values"]["training"]["steps"]


def assert_one_run(lab):
    for rows in (lab.metrics(), lab.evaluations()):
        assert [row["seconds"] for row in rows] == sorted(row["seconds"] for row in rows)
    versions, steps = [row["version"] for row in lab.evaluations()], [row["env_steps"] for row in lab.metrics()]
    assert (versions, steps) == (sorted(set(versions)), sorted(steps))
    assert_earns_its_score(lab.best)
    lab.python("mtsac.inspect_checkpoint", lab.run).finish()


@pytest.mark.parametrize("algorithm", ["sac", "a3c"])
def test_an_interrupted_deterministic_run_ends_on_the_digest_of_an_unbroken_one(lab, algorithm):
    """Anything that resuming left out, or did twice, would change the digest. So would timing."""
    settings = {"algorithm": algorithm, "train.deterministic": True, "train.total_steps": 3000, "workers.evaluators": 1}
    settings |= {"tasks": [toy("a", delay=0.002), toy("b", goal=0.0)], "train.final_learning_rate": 0.1}
    settings |= {"workers.collectors": 2, "eval.every_steps": 10**6}
    unbroken = lab.train(settings, run=lab.folder / "unbroken")  # at the same time: they must never meet
    trainer = lab.train(settings)
    trainer.wait_until(lambda: lab.latest("updates") > 4)
    trainer.send_signal(signal.SIGTERM)
    trainer.finish(128 + signal.SIGTERM)
    assert not lab.final.exists()
    assert "resuming from" in lab.train(settings).finish().output
    unbroken.finish()
    digests = {read_checkpoint(run / "final.safetensors").snapshot.digest for run in (lab.run, lab.folder / "unbroken")}
    assert len(digests) == 1


def test_each_signal_saves_everything_and_the_same_command_goes_on(lab):
    steps = 0
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        trainer = lab.train(ENDLESS)
        lab.wait_for_progress(trainer)
        workers = trainer.workers()
        trainer.send_signal(number)
        assert "resumes it" in trainer.finish(128 + number, seconds=20).output
        assert not steps or f"resuming from {steps:,} steps" in trainer.output
        assert len(workers) == 2
        assert not any(map(is_alive, workers))
        steps = lab.latest("env_steps")
        assert saved_steps(newest_state(lab)) == steps
    for row in lab.metrics():  # no second warm-up, and no burst to catch up
        assert row["updates"] + row["debt"] == pytest.approx(0.05 * max(row["env_steps"] - 100, 0), abs=0.1)
    assert_one_run(lab)


def test_a_second_ctrl_c_exits_at_once(lab):
    slow_save = "import time, numpy; numpy.savez = lambda *_, **__: [print('saving', flush=True), time.sleep(3600)]"
    trainer = lab.train(ENDLESS, preamble=slow_save)
    lab.wait_for_progress(trainer)
    workers = trainer.workers()
    trainer.send_signal(signal.SIGINT)
    trainer.wait_for("saving")
    trainer.send_signal(signal.SIGINT)
    trainer.finish(128 + signal.SIGINT, seconds=10)
    wait_until(lambda: not any(map(is_alive, workers)), 10)


def test_a_killed_run_resumes_past_half_written_and_damaged_files(lab):
    trainer = lab.train(SAVING)
    lab.wait_for_progress(trainer)
    trainer.wait_until(lambda: (path := newest_state(lab)) and path.name >= "state-00000003")
    workers = trainer.workers()
    workers[0].suspend()  # even a frozen worker has to go
    trainer.kill()
    wait_until(lambda: not any(map(is_alive, workers)), 10)

    used, best = lab.latest("version"), read_checkpoint(lab.best).evaluation
    *_, before, newest = sorted((lab.run / "resume").glob("state-*.npz"))
    content = bytearray(newest.read_bytes())
    content[content.index(b"replay.0") + 300] ^= 1
    newest.write_bytes(content)
    for log in ("metrics.jsonl", "evaluations.jsonl"):
        with (lab.run / log).open("a") as file:
            file.write('{"version": 12')
    scored, steps = len(lab.evaluations()), saved_steps(before)

    trainer = lab.train(SAVING | {"sac.target_entropy": 0.6, "sac.actor_learning_rate": 10.0})  # to ruin the policy
    trainer.wait_for(f"resuming from {steps:,} steps")
    assert f"{newest.name} is damaged" in trainer.output
    trainer.wait_until(lambda: any(row["return"] < best.mean_return for row in lab.evaluations()[scored:]))
    trainer.terminate()
    trainer.finish(128 + signal.SIGTERM)
    assert min(row["version"] for row in lab.evaluations()[scored:]) > used
    assert read_checkpoint(lab.best).evaluation.mean_return == max(row["return"] for row in lab.evaluations())
    assert len(list((lab.run / "resume").glob("state-*"))) == 2
    assert_one_run(lab)


def test_a_finished_run_stays_as_it_is_until_the_budget_grows(lab):
    trainer = lab.train()
    trainer.wait_until((lab.run / "connection.json").exists)
    trainer.send_signal(signal.SIGSTOP)
    assert "another trainer is running" in lab.train().finish(2).output
    trainer.send_signal(signal.SIGCONT)
    trainer.finish()

    before = contents(lab.run)
    assert "is finished" in lab.train().finish().output
    refusal = lab.train({"train.total_steps": 2500, "eval.episodes": 3, "network.hidden": [8]}).finish(2).output
    assert "'eval.episodes' (was 2, is 3)" in refusal
    assert "'network.hidden'" in refusal
    assert contents(lab.run) == before

    lab.train({"train.total_steps": 2500}).finish()
    assert read_checkpoint(lab.final).snapshot.env_steps == 2500
    assert_one_run(lab)


def test_a_folder_with_someone_elses_files_is_not_taken_over(lab):
    lab.run.mkdir()
    lab.best.write_text("precious")
    assert "is in the way" in lab.train().finish(2).output
    assert contents(lab.run) == {lab.best: b"precious"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_disk_that_takes_no_more_gives_a_clear_error_and_leaves_earlier_files_whole(lab):
    import resource

    settings = SAVING | {"network.hidden": [128, 128]}
    trainer = lab.train(settings)
    lab.wait_for_progress(trainer)
    trainer.wait_until(lambda: newest_state(lab))
    resource.prlimit(trainer.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))  # writes fail part of the way through
    output = trainer.finish(1).output
    assert "cannot write" in output
    assert "Earlier files are whole" in output
    assert "Traceback" not in output
    assert not list(lab.run.rglob("*.partial"))
    assert_earns_its_score(lab.best)

    trainer = lab.train(settings)
    trainer.wait_for("resuming from")
    assert "damaged" not in trainer.output


def test_divergence_ends_the_run_and_the_last_good_state_stays(lab):
    trainer = lab.train(ENDLESS)
    lab.wait_for_progress(trainer)
    trainer.terminate()
    trainer.finish(128 + signal.SIGTERM)
    good = newest_state(lab)

    rates = {"sac.critic_learning_rate": 1e15, "sac.actor_learning_rate": 1e15, "sac.temperature_learning_rate": 1e15}
    output = lab.train(ENDLESS | rates).finish(1).output
    assert "training diverged" in output
    assert "Traceback" not in output
    assert newest_state(lab) == good
    assert_earns_its_score(lab.best)
