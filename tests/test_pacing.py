import pytest

from helpers import toy
from mtsac.core.settings import Train
from mtsac.service.collection.pacing import Balance, Pacing
from mtsac.wire.messages import Span


@pytest.mark.parametrize(
    ("chunks", "debt", "wants_data"),
    [([100], 0, True), ([80, 40], 10, True), ([100, 40], 20, True), ([100, 42], 21, False)],
)
def test_debt_is_the_ratio_times_the_steps_past_the_warm_up(chunks, debt, wants_data):
    pacing = Pacing(Train(warmup_steps=100, updates_per_step=0.5, max_debt=20))
    for steps in chunks:
        pacing.add_steps(steps)
    assert (pacing.debt, pacing.wants_data) == (debt, wants_data)


def test_an_unsolved_task_gets_five_times_the_steps_of_a_solved_one():
    balance = Balance(2, by_success=True)
    balance.tallies[0].success, balance.tallies[1].success = 1.0, 0.0
    for _ in range(300):
        balance.record([Span(task, (30, 10)[task]) for task in balance.draw(4)], [])
    assert balance.tallies[1].steps / balance.tallies[0].steps == pytest.approx(5, rel=0.05)


@pytest.mark.parametrize("collectors", [1, 2, 8])
def test_the_ratio_and_the_balance_hold_with_any_number_of_collectors(lab, collectors):
    tasks = [toy("short", length=5), toy("long", length=20)]
    settings = {"tasks": tasks, "train.total_steps": 8000, "train.updates_per_step": 0.04, "train.max_debt": 10}
    lab.train(settings | {"workers.collectors": collectors, "train.publish_every": 2}).finish()

    rows = lab.metrics()
    last, most_in_flight = rows[-1], collectors * 2 * 40
    assert 8000 <= last["env_steps"] < 8040
    assert last["updates"] == pytest.approx(0.04 * (last["env_steps"] - 100), abs=2)
    assert max(row["debt"] for row in rows) <= 10 + 0.04 * most_in_flight
    assert last["tasks"]["short"]["steps"] / last["env_steps"] == pytest.approx(0.5, abs=0.05)
    assert any(row["policy_lag"] for row in rows)
