"""SAC: its losses against values worked out by hand, and what it learns on tiny tasks."""

import numpy as np
import pytest
import torch

from helpers import learner_of, nets_of, stored_rows, toy, train
from mtsac.replay.batches import Batch

QUICK = {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2, "train.updates_per_step": 0.5}


@pytest.mark.parametrize(
    ("loss", "pooling", "losses", "value"),
    [("huber", "mean", [0.125 + 3.0, 2.5 + 0.5], 3.0), ("mse", "min", [0.125 + 6.125, 4.5 + 0.5], 1.0)],
)
def test_the_losses_match_values_worked_out_by_hand(loss, pooling, losses, value):
    """One critic gives 1 for every input, and the other gives 5."""
    learner = learner_of({"sac.critic_loss": loss, "sac.twin_value": pooling})
    nets, objective = nets_of(learner, [0, 1]), learner.assembly.objective
    nets.q = lambda *_, **__: torch.tensor([[1.0, 1], [5, 5]])
    nets.act = lambda *_: (torch.zeros(2, 1), torch.tensor([-2.0, 4]))
    rewards, discounts, targets = torch.tensor([[1, 2], [0.5, 0], [1.5, 4]])
    batch = Batch(torch.tensor([0, 1]), None, None, rewards, discounts, None, targets, *[None] * 5)
    assert objective.critic_loss(nets, batch).tolist() == pytest.approx(losses)
    assert objective.target(nets, batch).tolist() == pytest.approx([1 + 0.5 * (value + 0.2), 2])
    assert objective.actor_loss(nets, batch).tolist() == pytest.approx([-0.2 - value, 0.4 - value])


@pytest.mark.parametrize(("family", "steps"), [("mlp", 1000), ("multihead", 800), ("soft_modules", 500)])
def test_tasks_whose_best_actions_follow_the_observation_in_opposite_ways_are_both_learned(tmp_path, family, steps):
    tasks = [toy("down", goal=-0.3, lean=0.2), toy("up", goal=8.0, low=1.0, high=11.0, lean=-0.2)]
    network = {"network.family": family}
    network |= {"network.kwargs": {"module_width": 16, "router_hidden": [16]}} if family == "soft_modules" else {}
    settings = {"tasks": tasks, "train.total_steps": steps, "sac.discount": 0.0, "sac.initial_temperature": 0.02}
    policy = train(tmp_path, QUICK | network | settings)[0]
    for seen in (-0.7, 0.7):
        assert policy.episode("down")([1 + seen, 1]) == pytest.approx(-0.3 + 0.4 * seen, abs=0.2)
        assert policy.episode("up")([1 + seen, 1]) == pytest.approx(8 - 2 * seen, abs=1)


@pytest.mark.parametrize("n_step", [1, 3])
def test_q_bootstraps_at_truncation_and_not_at_a_terminal_step(tmp_path, n_step):
    tasks = [toy("cut", "Steady", terminal=False, length=4), toy("ends", "Steady", terminal=True, length=1)]
    no_entropy = {"sac.initial_temperature": 1e-9, "sac.temperature_learning_rate": 0}
    settings = {"tasks": tasks, "train.total_steps": 400, "sac.discount": 0.8, "sac.tau": 0.5, "sac.n_step": n_step}
    q = nets_of(train(tmp_path, QUICK | no_entropy | settings)[1], [0, 1]).q(torch.zeros(2, 2), torch.zeros(2, 1))
    assert q.mean(0).tolist() == pytest.approx([1 / (1 - 0.8), 1], abs=0.2)


@pytest.mark.parametrize(("n_step", "repeat"), [(1, 1), (3, 1), (2, 2)])
def test_no_stored_transition_crosses_a_reset(tmp_path, n_step, repeat):
    tasks = [toy("own end", "Counting", length=6), toy("cut by us", "Counting", length=50)]
    settings = {"tasks": tasks, "train.episode_steps": 8, "sac.replay_size": 37, "sac.discount": 0.5}
    acting = {"sac.n_step": n_step, "policy.action_repeat": repeat, "train.warmup_steps": 1500}
    acting |= {"train.total_steps": 1400}  # whole chunks
    replay = train(tmp_path, settings | acting)[1].replay
    for task, length in enumerate((6, 8)):
        rows = stored_rows(replay, task).tolist()
        assert len({row[0] for row in rows}) > 4
        for episode, step, _, reward, discount, next_episode, next_step in rows:
            decisions = min(n_step, int(length - step) // repeat)
            assert (next_episode, next_step, discount) == (episode, step + decisions * repeat, 0.5**decisions)
            assert reward == sum(0.5**k * (step + k * repeat + (repeat + 1) / 2) for k in range(decisions))


def test_the_entropy_follows_its_target_down(lab):
    entropy = {"sac.target_entropy": 0.4, "sac.entropy_decline": 1.6, "sac.temperature_learning_rate": 0.03}
    settings = {
        "train.total_steps": 2000,
        "sac.discount": 0.0,
        "train.updates_per_step": 0.3,
        "log.every_seconds": 0.01,
    }
    lab.inline(QUICK | entropy | settings).finish()
    for share in (0.45, 0.95):
        seen = [row["entropy"] for row in lab.metrics() if abs(row["env_steps"] / 2000 - share) <= 0.05]
        assert np.mean(seen) == pytest.approx(0.4 - 1.6 * share, abs=0.25)


def test_the_log_probability_is_that_of_a_tanh_gaussian():
    nets = nets_of(learner_of(), [0] * 8, torch.linspace(-1, 1, 8))
    nets.state["actor.weights"] = 20 * nets.state["actor.weights"]
    features, task = torch.linspace(-2, 2, 16).view(8, 2), torch.zeros(8, dtype=torch.long)
    (action, log_prob), (mean, log_std) = nets.act(features, task), nets.policy(features, task)
    normal = torch.distributions.Normal(mean, log_std.exp())
    reference = torch.distributions.TransformedDistribution(normal, torch.distributions.TanhTransform())
    torch.testing.assert_close(log_prob, reference.log_prob(action).sum(1), atol=1e-3, rtol=1e-3)
