"""The learner's choice between several threads and a single thread."""

import os
import subprocess
import time

import pytest

import mtsac
from helpers import toy
from mtsac.engine.threads import Threads
from mtsac.processes import Child


def seconds_taken(threaded_seconds, fixed=False):
    """Return the total time of simulated rounds. Each takes 1 s on a single thread, or its given time on several."""
    now = 0.0
    threads = Threads(fixed, lambda: now)
    for seconds in threaded_seconds:
        with threads.round(4) as count:
            now += {1: 1.0, 4: seconds}[count]
    return now


@pytest.mark.parametrize(
    "threaded_seconds",
    [[0.5] * 5000, [8.0] * 5000, [1.2] * 5000, [0.5] * 2000 + [30.0] * 2000 + [0.5] * 4000, ([0.5] * 99 + [4.0]) * 50],
    ids=["free cores", "busy cores", "small networks", "busy for a while", "rare stalls"],
)
def test_the_learner_is_nearly_as_fast_as_with_the_better_choice(threaded_seconds):
    assert seconds_taken(threaded_seconds) < 1.15 * sum(min(seconds, 1) for seconds in threaded_seconds)


@pytest.mark.parametrize(
    ("cpus", "settings", "most"),
    [
        (2, {}, 2),
        (1, {}, 1),
        (2, {"train.deterministic": True}, 1),
        (2, {"tasks": ["reach-v3"]}, 1),
        (2, {"tasks": [toy("a") | {"instances": 1}]}, 1),
    ],
)
def test_the_learner_may_borrow_the_core_of_a_simulators_collector(monkeypatch, cpus, settings, most):
    monkeypatch.setattr("mtsac.machine.usable_cpus", lambda: cpus)
    train = mtsac.load_config({"tasks": [toy("a")]} | settings).train
    assert train.most_threads(is_small_update=False) == most
    assert train.most_threads(is_small_update=True) == 1


def test_a_worker_that_waits_is_told_from_one_that_computes(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    child = Child("timeit", ["-s", f"open({str(pipe)!r}).read()", "while True: pass"], subprocess.DEVNULL)

    def comes_to_be(is_computing):
        deadline = time.monotonic() + 30
        while child.is_computing() != is_computing and time.monotonic() < deadline:
            time.sleep(0.01)
        return child.is_computing() == is_computing

    try:
        with pipe.open("w"):
            assert comes_to_be(False)
        assert comes_to_be(True)
    finally:
        child.end()
    assert not child.is_computing()


def test_a_run_that_must_repeat_keeps_its_threads():
    assert seconds_taken([8.0] * 100, fixed=True) == 800
