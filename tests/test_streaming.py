"""Episodes that are longer than a chunk, and the end of a budget."""

import numpy as np
import pytest

from benchmarks.turns import Turns
from helpers import toy, toy_config
from simulation import simulate

LONG = {"tasks": [toy("a", "Counting", length=100)], "workers.turn_steps": 30, "workers.chunk_episodes": 1}


def test_a_long_episode_reaches_replay_piece_by_piece_with_no_step_lost_or_doubled(tmp_path):
    turns, seen = Turns(toy_config(LONG), tmp_path), []
    for _ in range(5):
        turns.take_one()
        seen.append((turns.training.learner.replay.added[0], turns.training.balance.tallies[0].episodes))
    assert seen == [(30, 0), (60, 0), (90, 0), (100, 1), (130, 1)]
    episode, step, *_, discount, _, next_step = turns.training.learner.replay.stored.rows[0, :100].numpy().T
    assert (len(set(episode)), step.tolist(), next_step.tolist()) == (1, list(range(100)), list(range(1, 101)))
    assert np.all(discount > 0)
    assert turns.training.balance.tallies[0].mean_return == 5050


def test_a_deterministic_run_keeps_no_episode_in_its_workers(tmp_path):
    assert Turns(toy_config(LONG | {"train.deterministic": True}), tmp_path).collect().steps == 100


@pytest.mark.parametrize(
    "settings",
    [{}, {"policy.action_repeat": 4}, {"train.deterministic": True}, {"algorithm": "a3c", "workers.collectors": 1}],
    ids=str,
)
def test_a_budget_is_met_to_the_step_by_any_number_of_collectors(lab, settings):
    simulate(lab, {"tasks": [toy("a", length=500)], "train.total_steps": 1237, "workers.collectors": 3} | settings)
    assert lab.latest("env_steps") == 1237


@pytest.mark.parametrize(("inline", "updates"), [(False, 0.25), (True, 0.05)])
def test_a_learner_makes_spare_updates_while_it_waits_and_never_keeps_a_collector_waiting(lab, inline, updates):
    settings = {"train.spare_updates_per_step": 0.2, "train.total_steps": 500}
    lab.inline(settings).finish() if inline else simulate(lab, settings)
    assert lab.latest("updates") == pytest.approx(400 * updates, abs=6)
