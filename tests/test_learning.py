"""Each recipe and algorithm learns a task whose reward is delayed, and fails to once bootstrapping is broken."""

import numpy as np
import pytest

import mtsac
from helpers import break_bootstrapping, toy, train
from mtsac.settings import keys

GOALS = {"left": -0.6, "right": 0.6}
GENERAL = {"tasks": [{"gym": "Pendulum-v1"}], "sac.discount": 0.95}  # the recipe's discount for such short episodes
QUICK = {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2, "train.updates_per_step": 0.5}
QUICK |= {"train.total_steps": 500, "sac.discount": 0.8, "train.compile": False}
QUICK |= {"train.varied_warmup": False}  # a held action would give away its delayed reward without bootstrapping
# Each learning test runs twice. The second run breaks bootstrapping, to show that the test can fail.
both_ways = pytest.mark.parametrize(
    "bootstraps", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["learns", "needs bootstrapping"]
)


def largest_miss(policy, delay):
    """Return the largest distance, over the tasks, between the goal and the action in the middle of an episode."""
    return max(abs(policy.episode(name)(np.full(delay, 0.5)).item() - goal) for name, goal in GOALS.items())


@both_ways
@pytest.mark.parametrize(
    ("recipe", "steps", "batch_size"),
    [
        (GENERAL, 2000, 128),
        ("dmc10.yaml", 8000, 64),
        ("locomotion.yaml", 2000, 768),
        ("mt10.yaml", 5000, 64),
        ("mt10_standard.yaml", 6000, 64),
        ("mt10_fast_shallow.yaml", 4000, 64),
    ],
    ids=lambda value: "general" if value is GENERAL else str(value),
)
def test_each_recipe_learns_with_its_own_learning_rates_networks_and_losses(
    tmp_path, monkeypatch, recipe, steps, batch_size, bootstraps
):
    budget = {"train.total_steps": steps, "train.max_minutes": None, "train.stop_at": None}
    real = keys.flatten(mtsac.load_config(recipe, budget))
    delay = real["sac.n_step"] * real["policy.action_repeat"]
    tasks = [toy(name, "Delayed", goal=goal, delay=delay) for name, goal in GOALS.items()]
    small = {"tasks": tasks, "policy.features": "raw", "eval.episodes": 0, "metaworld.protocol": "fast"}
    small |= {"train.warmup_steps": min(real["train.warmup_steps"], 400), "sac.replay_size": 10_000}
    small |= {"log.tensorboard": False, "train.compile": False, "sac.batch_size": batch_size}
    # A recipe that updates rarely would spend this test on collecting.
    small |= {"train.updates_per_step": max(real["train.updates_per_step"], 1 / 32)}
    if not bootstraps:
        break_bootstrapping(monkeypatch)
    policy = mtsac.load_policy(
        mtsac.run(mtsac.load_config(real | small), tmp_path, inline=True).final_file, trust_imports=True
    )
    assert (largest_miss(policy, delay) < 0.3) == bootstraps


@both_ways
def test_td3_learns(tmp_path, monkeypatch, bootstraps):
    tasks = [toy(name, "Delayed", goal=goal) for name, goal in GOALS.items()]
    if not bootstraps:
        break_bootstrapping(monkeypatch)
    policy, _ = train(tmp_path, QUICK | {"tasks": tasks, "algorithm": "td3", "sac.actor_learning_rate": 2e-3})
    assert (largest_miss(policy, 1) < 0.3) == bootstraps


@both_ways
@pytest.mark.parametrize("objective", ["sac", "categorical"])
def test_sac_learns_discrete_actions(tmp_path, monkeypatch, objective, bootstraps):
    tasks = [toy(str(goal), "Delayed", goal=goal, choices=5) for goal in (0, 2, 4)]
    if not bootstraps:
        break_bootstrapping(monkeypatch)
    policy, _ = train(tmp_path, QUICK | {"tasks": tasks, "sac.objective": objective})
    assert all(policy.episode(name)([0.5]) == int(name) for name in policy.tasks) == bootstraps
