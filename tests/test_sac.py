import math

import numpy as np
import pytest
import torch

from benchmarks.turns import Turns, begin_training
from helpers import toy, toy_config
from mtsac.agents.sac.adam import adam, decayed
from mtsac.agents.sac.replay import n_step_rows
from mtsac.agents.sac.sampling import Batch, sample, tasks_by_share
from mtsac.core.experience import Trajectories, Trajectory

QUICK = {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2, "train.updates_per_step": 0.5}


def nets_of(learner, normal=None):
    return learner.update.nets(learner.engine.state, torch.zeros(99) if normal is None else normal, torch.zeros(()))


@pytest.mark.parametrize(
    ("loss", "pooling", "losses", "value"),
    [("huber", "mean", [0.125 + 3.0, 2.5 + 0.5], 3.0), ("mse", "min", [0.125 + 6.125, 4.5 + 0.5], 1.0)],
)
def test_the_losses_by_hand(tmp_path, loss, pooling, losses, value):
    """The critics say 1 and 5 to everything."""
    learner = begin_training(toy_config({"sac.critic_loss": loss, "sac.twin_value": pooling}), tmp_path).learner
    nets, objective = nets_of(learner), learner.update.objective
    nets.q = lambda *_, **__: torch.tensor([[1.0, 1], [5, 5]])
    nets.act = lambda *_: (torch.zeros(2, 1), torch.tensor([-2.0, 4]))
    rewards, discounts, targets = torch.tensor([[1, 2], [0.5, 0], [1.5, 4]])
    batch = Batch(torch.tensor([0, 1]), None, None, rewards, discounts, None, targets)
    assert objective.critic_loss(nets, batch).tolist() == pytest.approx(losses)
    assert objective.target(nets, batch).tolist() == pytest.approx([1 + 0.5 * (value + 0.2), 2])
    assert objective.actor_loss(nets, batch).tolist() == pytest.approx([-0.2 - value, 0.4 - value])


@pytest.mark.parametrize("family", ["mlp", "multihead", "soft_modules"])
def test_tasks_that_answer_their_observations_in_opposite_ways_are_both_learned(tmp_path, family):
    tasks = [toy("down", goal=-0.3, lean=0.2), toy("up", goal=8.0, low=1.0, high=11.0, lean=-0.2)]
    network = {"network.family": family, "network.module_width": 16, "network.router_hidden": [16]}
    settings = {"tasks": tasks, "train.total_steps": 1000, "sac.discount": 0.0, "sac.initial_temperature": 0.02}
    policy = Turns(toy_config(QUICK | network | settings), tmp_path).finish()
    for seen in (-0.7, 0.7):
        assert policy.episode("down")([1 + seen, 1]) == pytest.approx(-0.3 + 0.4 * seen, abs=0.2)
        assert policy.episode("up")([1 + seen, 1]) == pytest.approx(8 - 2 * seen, abs=1)


@pytest.mark.parametrize("n_step", [1, 3])
def test_q_bootstraps_at_truncation_and_not_at_a_terminal_step(tmp_path, n_step):
    tasks = [toy("cut", "Steady", terminal=False, length=4), toy("ends", "Steady", terminal=True, length=1)]
    no_entropy = {"sac.initial_temperature": 1e-9, "sac.temperature_learning_rate": 0}
    settings = {"tasks": tasks, "train.total_steps": 700, "sac.discount": 0.8, "sac.tau": 0.5, "sac.n_step": n_step}
    turns = Turns(toy_config(QUICK | no_entropy | settings), tmp_path)
    turns.finish()
    q = nets_of(turns.training.learner).q(torch.zeros(2, 2), torch.zeros(2, 1), torch.tensor([0, 1]))
    assert q.mean(0).tolist() == pytest.approx([1 / (1 - 0.8), 1], abs=0.2)


@pytest.mark.parametrize(("n_step", "repeat"), [(1, 1), (3, 1), (2, 2)])
def test_no_stored_transition_crosses_a_reset(tmp_path, n_step, repeat):
    tasks = [toy("own end", "Counting", length=6), toy("cut by us", "Counting", length=50)]
    settings = {"tasks": tasks, "train.episode_steps": 8, "sac.replay_size": 37, "sac.discount": 0.5}
    acting = {"sac.n_step": n_step, "policy.action_repeat": repeat, "train.warmup_steps": 1500}
    acting |= {"train.total_steps": 1400}  # whole chunks
    turns = Turns(toy_config(settings | acting), tmp_path)
    turns.finish()
    for rows, length in zip(turns.training.learner.replay.stored.rows.tolist(), (6, 8), strict=True):
        assert len({row[0] for row in rows}) > 4
        for episode, step, _, reward, discount, next_episode, next_step in rows:
            decisions = min(n_step, int(length - step) // repeat)
            assert (next_episode, next_step, discount) == (episode, step + decisions * repeat, 0.5**decisions)
            assert reward == sum(0.5**k * (step + k * repeat + (repeat + 1) / 2) for k in range(decisions))


def test_the_entropy_follows_its_target_down(tmp_path):
    entropy = {"sac.target_entropy": 0.4, "sac.entropy_decline": 1.6, "sac.temperature_learning_rate": 0.03}
    turns = Turns(
        toy_config(QUICK | entropy | {"train.total_steps": 2000, "sac.discount": 0.0, "train.updates_per_step": 0.3}),
        tmp_path,
    )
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
    assert replay.stored.mean.tolist() == [[0, 0], [1002, 5]]
    assert replay.stored.scale.flatten().tolist() == pytest.approx([1, 1, 1 / 2, 1 / 0.03])


def test_batches_follow_the_weights_and_hold_only_stored_rows(tmp_path):
    learner = begin_training(toy_config({"policy.normalize": False, "sac.normalize_rewards": True}), tmp_path).learner
    learner.replay.stored.rows.fill_(math.nan)
    for task, reward in enumerate((4.0, 0.01)):
        arrays = np.zeros((4, 2), "f"), np.zeros((3, 1), "f"), np.full(3, reward, "f")
        learner.replay.add(Trajectories.join([Trajectory(task, *arrays, False)]))
    learner.replay.refresh([3, 1])
    for draw in (0.0, 0.5, 1 - 2**-24):
        task = tasks_by_share(learner.replay.stored, torch.full((2,), draw), 32)
        batch = sample(learner.replay.stored, task, torch.full((64,), draw), normalize=False)
        assert batch.task.bincount().tolist() == pytest.approx([48, 16], abs=2)
        assert batch.reward.tolist() == pytest.approx([(1.0, 0.1)[task] for task in batch.task])


def test_the_log_probability_is_that_of_a_tanh_gaussian(tmp_path):
    nets = nets_of(begin_training(toy_config(), tmp_path).learner, torch.linspace(-1, 1, 8))
    nets.weights["actor"] = 20 * nets.weights["actor"]
    features, task = torch.linspace(-2, 2, 16).view(8, 2), torch.zeros(8, dtype=torch.long)
    (action, log_prob), (mean, log_std) = nets.act(features, task), nets.policy(features, task)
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
