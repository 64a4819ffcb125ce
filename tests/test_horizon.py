"""A task's horizon grows if, and only if, its policy has turned out short-sighted."""

import numpy as np
import pytest

from helpers import toy, toy_config, train
from mtsac.records.experience import Trajectories, Trajectory
from mtsac.service.horizon import Horizons
from toys import Sprint

SETTINGS = {"tasks": [toy("sprint", "Sprint")], "sac.discount": 0.9, "sac.horizon_growth": 5}


def growth_after(rewards_at, has_success_flag=False, terminates=False):
    """Play 200 episodes of 50 steps, in slices of 7. `rewards_at(progress)` gives the early and the late reward."""
    horizons, rng = Horizons(toy_config(SETTINGS)), np.random.default_rng(0)
    for episode in range(200):
        progress = episode / 200
        means = rewards_at(progress) if episode >= 5 else rewards_at(0)
        rewards = np.repeat(means, [10, 40]) + rng.normal(0, 0.2, 50)
        for piece in np.split(rewards, range(7, 50, 7)):
            rows = np.zeros((len(piece) + 1, 1), np.float32)
            ends = terminates and episode == 0 and len(piece) < 7
            chunk = Trajectories.join([Trajectory(0, rows, rows[1:], piece, ends, episode + 1)])
            horizons.add(chunk, progress, [has_success_flag])
    return horizons.growth[0]


@pytest.mark.parametrize(
    ("first", "later", "growth"),
    [
        ((0, 0), (1, 0.1), 5),
        ((-50, -50), (-49, -49.9), 5),
        ((0, 0), (1, 1), 1),
        ((0, 0), (0, 0), 1),
        ((1, 0), (1, 0), 1),
        ((0, 1), (0.8, 1), 1),
    ],
    ids=["one stroke", "one stroke at a cost", "a gait", "nothing learned", "a free start", "arrives sooner"],
)
def test_only_a_policy_that_has_learned_to_earn_early_and_not_late_gets_a_longer_horizon(first, later, growth):
    assert growth_after(lambda progress: later if progress else first) == growth


def test_a_task_that_is_still_improving_or_has_a_success_flag_or_can_terminate_keeps_its_horizon():
    assert growth_after(lambda progress: (20 ** (2 * progress), 1)) == 1
    assert growth_after(lambda progress: (float(progress > 0), 0), has_success_flag=True) == 1
    assert growth_after(lambda progress: (float(progress > 0), 0), terminates=True) == 1


@pytest.mark.parametrize(("growth", "paces_itself"), [(5, True), (1, False)])
def test_a_sprinter_learns_to_pace_itself_and_a_resumed_run_keeps_the_long_horizon(tmp_path, growth, paces_itself):
    settings = SETTINGS | {"sac.horizon_growth": growth, "train.total_steps": 12_000, "train.warmup_steps": 500}
    settings |= {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2, "sac.tau": 0.3, "sac.n_step": 3}
    settings |= {"sac.normalize_returns": True, "train.pushed_share": 0, "train.updates_per_step": 0.1}
    policy, _ = train(tmp_path, settings)
    assert (policy.episode()(Sprint().reset()[0])[0] < 0) == paces_itself

    (run,) = tmp_path.iterdir()
    _, resumed = train(tmp_path, settings | {"train.total_steps": 12_100}, run)
    assert resumed.replay.tensors["discount_power"].item() == pytest.approx(1 / growth)
