"""The ratio of updates to steps, and the balance between tasks."""

import pytest

from mtsac.records.experience import StepCount
from mtsac.service.pacing import Balance, Pacing
from mtsac.settings.schema import TrainSettings


@pytest.mark.parametrize(
    ("chunks", "debt", "wants_data"),
    [([100], 0, True), ([80, 40], 10, True), ([100, 40], 20, True), ([100, 42], 21, False)],
)
def test_debt_is_the_ratio_times_the_steps_past_the_warm_up(chunks, debt, wants_data):
    pacing = Pacing(TrainSettings(warmup_steps=100, updates_per_step=0.5, max_debt=20))
    for steps in chunks:
        pacing.add_steps(steps)
    assert (pacing.debt, pacing.wants_data) == (debt, wants_data)


def test_an_unsolved_task_gets_five_times_the_steps_of_a_solved_one():
    balance = Balance(2, by_success=True)
    balance.tallies[0].success, balance.tallies[1].success = 1.0, 0.0
    for _ in range(300):
        balance.record([StepCount(task, (30, 10)[task]) for task in balance.draw(4)], [])
    assert balance.tallies[1].steps / balance.tallies[0].steps == pytest.approx(5, rel=0.05)
