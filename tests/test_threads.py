"""The learner's choice between its threads and one."""

import pytest

from mtsac.engine.threads import Threads


def seconds_taken(together, fixed=False):
    """Of rounds that take 1 alone, and each of these on several threads."""
    now = 0.0
    threads = Threads(4, fixed, lambda: now)
    for seconds in together:
        with threads.round() as count:
            now += {1: 1.0, 4: seconds}[count]
    return now


@pytest.mark.parametrize(
    "together",
    [[0.5] * 5000, [8.0] * 5000, [1.2] * 5000, [0.5] * 2000 + [30.0] * 2000 + [0.5] * 4000, ([0.5] * 99 + [4.0]) * 50],
    ids=["free cores", "busy cores", "small networks", "busy for a while", "rare stalls"],
)
def test_the_learner_is_nearly_as_fast_as_with_the_better_choice(together):
    assert seconds_taken(together) < 1.15 * sum(min(seconds, 1) for seconds in together)


def test_a_run_that_must_repeat_keeps_its_threads():
    assert seconds_taken([8.0] * 100, fixed=True) == 800
