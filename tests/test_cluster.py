"""Runs that span two hosts. Ray never starts outside their network namespaces."""

import os
import secrets
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from helpers import ENDLESS, assert_earns_its_score, is_alive, toy, wait_until
from hosts import two_hosts

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"),
]

RAY = {"workers.launcher": "ray"}


@pytest.fixture
def hosts(lab, monkeypatch):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short, two_hosts() as hosts:
        monkeypatch.setenv("RAY_TMPDIR", short)  # socket paths have a length limit
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        yield hosts


def start_ray_node(lab, host, *arguments):
    options = [f"--node-ip-address={host.address}", "--num-cpus=3", f"--object-store-memory={100 * 2**20}"]
    ray = Path(sys.executable).with_name("ray")
    node = lab.start(*host.prefix, ray, "start", "--block", "--disable-usage-stats", *options, *arguments)
    node.wait_for("Ray runtime started")


def test_a_run_on_ray_outlives_a_node(lab, hosts):
    head, other = hosts
    address = f"{head.address}:6379"
    start_ray_node(lab, head, "--head", "--port=6379", "--include-dashboard=false")
    start_ray_node(lab, other, f"--address={address}")
    trigger = lab.folder / "exit now"
    tasks = [toy("a", "Faulty", fault="exit", trigger=str(trigger), delay=0.003)]
    settings = ENDLESS | RAY | {"tasks": tasks, "workers.ray_address": address, "workers.collectors": 2}
    trainer = lab.train(settings, prefix=head.prefix)

    def workers(host):
        return host.processes("-m collectors.")

    trainer.wait_until(lambda: lab.latest("collectors") == 2 and lab.latest("evaluators") == 1)
    lab.wait_for_progress(trainer)
    assert workers(head)
    assert workers(other)
    assert not any(str(lab.folder) in " ".join(worker.cmdline()) for worker in workers(other))  # no shared folder

    other.power_off()
    trainer.wait_until(lambda: len(workers(head)) == 3 and lab.latest("replaced_workers"))
    lab.wait_for_progress(trainer)
    trigger.touch()
    trainer.wait_for("exited with status 3")
    lab.wait_for_progress(trainer)

    trainer.terminate()
    assert "resumes it" in trainer.finish(128 + signal.SIGTERM, seconds=20).output
    wait_until(lambda: not workers(head) and not head.processes("ray::_Host"), 10)
    assert_earns_its_score(lab.best)


def test_a_local_ray_finishes_a_run_shows_errors_and_leaves_nothing_behind(lab, hosts):
    noisy = "import sys; print('a word from the task', file=sys.stderr)\nfrom toys import *"
    (lab.folder / "noisy.py").write_text(noisy)
    tasks = [{"name": "a", "gym": "noisy:Target-v0"}]
    trainer = lab.train(
        RAY | {"tasks": tasks}, prefix=hosts[0].prefix, PYTHONPATH=f"{lab.folder}:{Path(__file__).parent}"
    )
    trainer.wait_until(lambda: hosts[0].processes("raylet"))
    assert "collect-1: a word from the task" in trainer.finish().output
    wait_until(lambda: not any(map(is_alive, hosts[0].processes())), 15)
    assert lab.evaluations()[-1]["env_steps"] == 1500


def test_a_sweep_runs_on_ray(lab, hosts):
    arguments = ["--config", lab.config_file({"train.total_steps": 200}), "--seeds", 0, 1, "--out", "out"]
    output = lab.python("mtsac.sweep", *arguments, "--on", "ray", prefix=hosts[0].prefix).finish().output
    assert output.count("finished config") == 2
    wait_until(lambda: not any(map(is_alive, hosts[0].processes())), 15)


def test_a_ray_that_is_not_there_is_refused(lab, hosts):
    trainer = lab.train(RAY | {"workers.ray_address": f"{hosts[1].address}:6379"}, prefix=hosts[0].prefix)
    assert "cannot reach Ray" in trainer.finish(2).output


def test_a_run_heals_after_a_partition_and_counts_nothing_twice(lab, hosts):
    here, there = hosts
    settings = {"workers.collectors": 0, "workers.evaluators": 0, "sac.replay_size": 10**6, "train.warmup_steps": 0}
    settings |= {"workers.bind": "0.0.0.0", "workers.advertise": here.address, "workers.timeout_seconds": 15}
    trainer = lab.train(ENDLESS | settings | {"tasks": [toy("a", "Counting", delay=0.01)]}, prefix=here.prefix)
    trainer.wait_until((lab.run / "connection.json").exists)
    copy = shutil.copy(lab.run / "connection.json", lab.folder / "copy.json")
    workers = [lab.worker(role, connect=copy, prefix=there.prefix) for role in ("collect", "collect", "evaluate")]
    trainer.wait_until(lambda: lab.latest("collectors") == 2)
    lab.wait_for_progress(trainer)

    # Answers are lost first, so that requests are applied and then sent again. Then the link goes altogether.
    repeats = [worker.output.count("waiting for the trainer") for worker in workers]
    here.ip("route", "add", "blackhole", there.address)
    for worker, earlier in zip(workers, repeats, strict=True):
        worker.wait_until(
            lambda worker=worker, earlier=earlier: worker.output.count("waiting for the trainer") > earlier
        )
    there.ip("link", "set", "link0", "down")
    logged = len(lab.metrics())
    trainer.wait_until(lambda: len(lab.metrics()) > logged + 1)
    cut_at = lab.latest("env_steps")
    trainer.wait_until(lambda: lab.latest("collectors") == lab.latest("evaluators") == 0)  # they have timed out
    assert lab.latest("env_steps") == cut_at
    there.ip("link", "set", "link0", "up")
    here.ip("route", "delete", "blackhole", there.address)
    trainer.wait_until(lambda: lab.latest("collectors") == 2 and lab.latest("env_steps") > cut_at + 1000)
    lab.wait_for_progress(trainer)
    assert [worker.poll() for worker in workers] == [None] * 3
    trainer.terminate()
    trainer.finish(128 + signal.SIGTERM)

    with np.load(max((lab.run / "resume").glob("state-*"))) as state:
        rows = np.column_stack([state["replay.0.numbers"], state["replay.0.steps"]])
        assert len(np.unique(rows, axis=0)) == len(rows) == lab.latest("env_steps")
    rows = lab.evaluations()
    assert len({row["version"] for row in rows}) == len(rows)
    assert {(row["tasks"]["a"]["episodes"], row["return"]) for row in rows} == {(2, 55)}
