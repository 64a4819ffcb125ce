import math

import numpy as np
import pytest
import torch

from benchmarks.turns import Turns, begin_training
from helpers import toy, toy_config
from mtsac.agents.sac.replay import n_step_rows
from mtsac.agents.sac.update import adam, decayed
from mtsac.wire.messages import Trajectories, Trajectory

QUICK = {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2, "train.updates_per_step": 0.5}


@pytest.mark.parametrize("family", ["mlp", "multihead", "soft_modules"])
def test_tasks_that_need_opposite_actions_for_one_observation_are_both_learned(tmp_path, family):
    tasks = [toy("down", goal=-0.6), toy("up", goal=9.0, low=1.0, high=11.0)]
    network = {"network.family": family, "network.module_width": 16, "network.router_hidden": [16]}
    settings = {"tasks": tasks, "train.total_steps": 800, "sac.discount": 0.0, "sac.initial_temperature": 0.02}
    policy = Turns(toy_config(QUICK | network | settings), tmp_path).finish()
    assert policy.episode("down")(np.ones(2)) == pytest.approx(-0.6, abs=0.25)
    assert policy.episode("up")(np.ones(2)) == pytest.approx(9.0, abs=1.25)


@pytest.mark.parametrize("n_step", [1, 3])
def test_q_bootstraps_at_truncation_and_not_at_a_terminal_step(tmp_path, n_step):
    tasks = [toy("cut", "Steady", terminal=False, length=4), toy("ends", "Steady", terminal=True, length=1)]
    no_entropy = {"sac.initial_temperature": 1e-9, "sac.temperature_learning_rate": 0}
    settings = {"tasks": tasks, "train.total_steps": 700, "sac.discount": 0.8, "sac.tau": 0.5, "sac.n_step": n_step}
    turns = Turns(toy_config(QUICK | no_entropy | settings), tmp_path)
    turns.finish()
    learner = turns.training.learner
    q = learner.update.q(learner.current.critics[0], torch.zeros(2, 2), torch.zeros(2, 1), torch.tensor([0, 1]))
    assert q.mean(0).tolist() == pytest.approx([1 / (1 - 0.8), 1], abs=0.2)


@pytest.mark.parametrize(("n_step", "repeat"), [(1, 1), (3, 1), (2, 2)])
def test_no_stored_transition_crosses_a_reset(tmp_path, n_step, repeat):
    tasks = [toy("own end", "Counting", length=6), toy("cut by us", "Counting", length=50)]
    settings = {"tasks": tasks, "train.episode_steps": 8, "sac.replay_size": 37, "sac.discount": 0.5}
    acting = {"sac.n_step": n_step, "policy.action_repeat": repeat, "train.warmup_steps": 1500}
    turns = Turns(toy_config(settings | acting), tmp_path)
    turns.finish()
    for rows, length in zip(turns.training.learner.replay.data.rows.tolist(), (6, 8), strict=True):
        assert len({row[0] for row in rows}) > 4
        for episode, step, _, reward, discount, next_episode, next_step in rows:
            decisions = min(n_step, int(length - step) // repeat)
            assert (next_episode, next_step, discount) == (episode, step + decisions * repeat, 0.5**decisions)
            assert reward == sum(0.5**k * (step + k * repeat + (repeat + 1) / 2) for k in range(decisions))


def test_the_entropy_follows_its_target_down(tmp_path):
    entropy = {"sac.target_entropy": 0.4, "sac.entropy_decline": 1.6, "sac.temperature_learning_rate": 0.03}
    turns = Turns(toy_config(QUICK | entropy | {"train.total_steps": 2000, "sac.discount": 0.0}), tmp_path)
    seen = []
    while not turns.training.over:
        turns.take_one()
        seen.append(turns.training.learner.metrics()["entropy"])
    tenths = np.mean(np.reshape(seen, (10, -1)), axis=1)
    assert tenths[[4, 9]] == pytest.approx([0.4 - 1.6 * 0.45, 0.4 - 1.6 * 0.95], abs=0.25)


def test_n_step_rows_by_hand():
    features, rewards = np.arange(4, dtype=np.float32)[:, None], np.array([1, 2, 4], np.float32)
    ended, cut = (Trajectory(0, features + 10 * i, np.zeros((3, 1), "f"), rewards, i == 0) for i in range(2))
    rows = n_step_rows(Trajectories.join([ended, cut]), 2, 0.5).tolist()
    assert rows[:3] == [[0, 0, 2, 0.25, 2], [1, 0, 4, 0, 3], [2, 0, 4, 0, 3]]
    assert rows[3:] == [[10, 0, 2, 0.25, 12], [11, 0, 4, 0.25, 13], [12, 0, 4, 0.5, 13]]


def test_each_task_is_standardised_by_its_own_statistics_with_a_floor(tmp_path):
    replay = begin_training(toy_config(), tmp_path).learner.replay
    features = np.array([[1000, 5], [1004, 5]] * 2, "f")
    replay.add(Trajectories.join([Trajectory(1, features, np.zeros((3, 1), "f"), np.zeros(3, "f"), False)] * 2))
    replay.refresh([1, 1])
    assert replay.data.mean.tolist() == [[0, 0], [1002, 5]]
    assert replay.data.scale.flatten().tolist() == pytest.approx([1, 1, 1 / 2, 1 / 0.03])


def test_batches_follow_the_weights_and_hold_only_stored_rows(tmp_path):
    learner = begin_training(toy_config({"policy.normalize": False, "sac.normalize_rewards": True}), tmp_path).learner
    learner.replay.data.rows.fill_(math.nan)
    for task, reward in enumerate((4.0, 0.01)):
        arrays = np.zeros((4, 2), "f"), np.zeros((3, 1), "f"), np.full(3, reward, "f")
        learner.replay.add(Trajectories((task,), (3,), (False,), *arrays))
    learner.replay.refresh([3, 1])
    for draw in (0.0, 0.5, 1 - 2**-24):
        batch = learner.update.sample(learner.replay.data, torch.full((2, 33), draw))
        assert batch.task.bincount().tolist() == pytest.approx([48, 16], abs=2)
        assert batch.reward.tolist() == pytest.approx([(1.0, 0.1)[task] for task in batch.task])


def test_the_log_probability_is_that_of_a_tanh_gaussian(tmp_path):
    from mtsac.policy.policy import gaussian

    learner = begin_training(toy_config(), tmp_path).learner
    actor, features, task = 50 * learner.current.actor[0], torch.randn(8, 2), torch.zeros(8, dtype=torch.long)
    action, log_prob = learner.update.act(actor, features, task, torch.linspace(-1, 1, 8)[:, None])
    mean, log_std = gaussian(learner.update.actor(actor, features, task))
    normal = torch.distributions.Normal(mean, log_std.exp())
    reference = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    torch.testing.assert_close(log_prob, reference.log_prob(action).sum(1), atol=1e-3, rtol=1e-3)


def test_the_written_out_adam_is_torchs():
    weights = torch.nn.Parameter(torch.linspace(-1, 1, 5))
    optimizer = torch.optim.Adam([weights], lr=0.01)
    trained, decay = torch.stack([weights.detach(), torch.zeros(5), torch.zeros(5)]), torch.ones(2)
    for step in range(20):
        weights.grad, decay = torch.sin(step * torch.arange(5.0)), decayed(decay)
        optimizer.step()
        trained = adam(trained, weights.grad, decay, 0.01)
    torch.testing.assert_close(trained[0], weights.detach())
