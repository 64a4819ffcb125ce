"""The learner's choice between several threads and a single thread."""

import pytest

from mtsac.engine.threads import Threads


def seconds_taken(threaded_seconds, fixed=False):
    """Return the total time of simulated rounds. Each takes 1 s on a single thread, or its given time on several."""
    now = 0.0
    threads = Threads(4, fixed, lambda: now)
    for seconds in threaded_seconds:
        with threads.round() as count:
            now += {1: 1.0, 4: seconds}[count]
    return now


@pytest.mark.parametrize(
    "threaded_seconds",
    [[0.5] * 5000, [8.0] * 5000, [1.2] * 5000, [0.5] * 2000 + [30.0] * 2000 + [0.5] * 4000, ([0.5] * 99 + [4.0]) * 50],
    ids=["free cores", "busy cores", "small networks", "busy for a while", "rare stalls"],
)
def test_the_learner_is_nearly_as_fast_as_with_the_better_choice(threaded_seconds):
    assert seconds_taken(threaded_seconds) < 1.15 * sum(min(seconds, 1) for seconds in threaded_seconds)


def test_a_run_that_must_repeat_keeps_its_threads():
    assert seconds_taken([8.0] * 100, fixed=True) == 800
