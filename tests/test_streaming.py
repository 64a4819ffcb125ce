"""Episodes that are longer than a chunk, and the end of a budget."""

import numpy as np
import pytest

from collectors.collector import Collector
from helpers import fresh_snapshot, learner_of, stored_rows, toy, toy_config, work
from mtsac.acting.policy import Policy
from mtsac.config.settling import settle
from mtsac.envs.pool import EnvPool
from mtsac.settings import schema
from simulation import simulate

LONG = {"tasks": [toy("a", "Counting", length=100)], "workers.chunk_episodes": 1}


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(schema, "SLICE_STEPS", 30)


def test_a_long_episode_reaches_replay_in_slices_with_no_step_lost_or_doubled(tmp_path):
    config = toy_config(LONG)
    collect, policy = Collector(config, EnvPool(config), lambda: None), Policy(fresh_snapshot(config))
    chunks, learner = [collect(work((0,)), policy) for _ in range(5)], learner_of(LONG)
    assert [(chunk.steps, len(chunk.outcomes)) for chunk in chunks] == [(30, 0), (30, 0), (30, 0), (10, 1), (30, 0)]
    for chunk in chunks:
        learner.take(chunk, lag=0)
    episode, step, *_, discount, _, next_step = stored_rows(learner.replay, 0)[:100].T
    assert (len(set(episode)), step.tolist(), next_step.tolist()) == (1, list(range(100)), list(range(1, 101)))
    assert np.all(discount > 0)
    assert chunks[3].outcomes[0].total_reward == 5050


@pytest.mark.parametrize("slice_steps", [7, 30, 1000])
def test_rewards_are_scaled_by_the_whole_episodes_return_however_it_is_cut(monkeypatch, slice_steps):
    monkeypatch.setattr(schema, "SLICE_STEPS", slice_steps)
    settings = LONG | {"sac.normalize_returns": True, "sac.discount": 0.99}
    config, learner = toy_config(settings), learner_of(settings)
    collect, policy = Collector(config, EnvPool(config), lambda: None), Policy(fresh_snapshot(config))
    for _ in range(20):  # into a later episode, which starts from nothing
        learner.take(collect(work((0,)), policy), lag=0)
    largest = sum(0.99 ** (100 - step) * step for step in range(1, 101))
    assert learner.replay.rewards.factors() == pytest.approx([10 / largest])


def test_an_episode_is_not_paused_if_its_task_shares_state():
    config = settle(toy_config({"tasks": [LONG["tasks"][0] | {"shares_state": True}]})).config
    assert config.workers.chunk_episodes == 1
    assert Collector(config, EnvPool(config), lambda: None)(work((0,)), Policy(fresh_snapshot(config))).steps == 100


def test_a_deterministic_run_keeps_no_episode_in_its_workers():
    config = toy_config(LONG | {"train.deterministic": True})
    assert Collector(config, EnvPool(config), lambda: None)(work((0,)), Policy(fresh_snapshot(config))).steps == 100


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
    if inline:
        lab.inline(settings).finish()
    else:
        simulate(lab, settings)
    assert lab.latest("updates") == pytest.approx(400 * updates, abs=6)
