"""Built-in and users' algorithms, optimisers, samplers, and networks that keep state."""

import numpy as np
import pytest
import torch

import mtsac
from helpers import assert_earns_its_score, learner_of, nets_of, one_round, toy, train
from mtsac.agents.network_set import Weights
from mtsac.agents.optimizers import Adam, AdamW
from mtsac.replay.batches import Batch

QUICK = {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2, "train.updates_per_step": 0.5}
QUICK |= {"train.total_steps": 400, "sac.discount": 0.0, "sac.initial_temperature": 0.02}


def test_td3_learns_and_its_checkpoint_earns_its_score(lab):
    settings = {key: value for key, value in QUICK.items() if "temperature" not in key}
    lab.inline(settings | {"algorithm": "td3", "sac.actor_learning_rate": 2e-3, "train.total_steps": 800}).finish()
    policy = mtsac.load_policy(lab.final)
    assert [policy.episode(task)(np.ones(2))[0] for task in policy.tasks] == pytest.approx([-0.5, 0.5], abs=0.2)
    assert_earns_its_score(lab.best)
    for settings, words in (
        ({"tasks": [toy("a", "Pick")]}, "Discrete actions, which td3 cannot take"),
        ({"sac.objective": "own_parts:Cautious"}, "must be a subclass of mtsac.TD3.losses"),
    ):
        assert words in lab.inline({"algorithm": "td3"} | settings, run="other").finish(2).output


def test_td3s_target_is_the_lower_target_critic_at_the_target_actors_action_with_clipped_noise():
    learner = learner_of({"algorithm": "td3", "sac.objective_kwargs": {"noise": 100.0, "noise_limit": 0.25}})
    learner.assembly.actor.named(learner.engine.state["actor.target"].zero_())["head.task_bias"].fill_(np.arctanh(0.5))
    nets, ones = nets_of(learner, [0] * 50), torch.ones(50)
    nets.q = lambda features, action, target: torch.stack([action[:, 0], 9 * ones]) * target
    targets = learner.assembly.objective.target(
        nets, Batch(nets.task, *[None] * 2, ones, 2 * ones, torch.ones(50, 2), *[None] * 6)
    )
    assert targets.quantile(torch.tensor([0, 0.2, 0.8, 1])).tolist() == pytest.approx([1.5, 1.5, 2.5, 2.5])


def test_sac_learns_discrete_actions_and_their_values(tmp_path):
    policy, learner = train(tmp_path, QUICK | {"tasks": [toy("a", "Pick", goal=1), toy("b", "Pick", goal=3)]})
    assert [policy.episode(task)(np.ones(2)) for task in "ab"] == [1, 3]
    q = nets_of(learner, [1] * 3).q(torch.zeros(3, 2), torch.eye(3))
    assert q.mean(0).tolist() == pytest.approx([0, 0, 1], abs=0.15)


@pytest.mark.parametrize(("ours", "theirs", "kwargs"), [(Adam, "Adam", {}), (AdamW, "AdamW", {"weight_decay": 0.5})])
def test_the_optimisers_take_the_same_steps_as_torchs(ours, theirs, kwargs):
    weights, kwargs = torch.nn.Parameter(torch.linspace(-1, 1, 5)), kwargs | {"betas": (0.8, 0.99)}
    theirs, ours = getattr(torch.optim, theirs)([weights], lr=0.01, **kwargs), ours.create(kwargs)
    params, state = weights.detach().clone(), ours.init(weights.detach())
    for step in range(20):
        weights.grad = torch.sin(step * torch.arange(5.0))
        theirs.step()
        params, state = ours.step(params, weights.grad, state, 0.01)
    torch.testing.assert_close(params, weights.detach())


def test_weight_decay_reaches_the_networks_and_neither_their_buffers_nor_the_temperatures():
    settings = {"network.family": "own_parts:Normed", "sac.optimizer": "adamw", "sac.actor_every": 1}
    learners = [learner_of(settings | {"sac.optimizer_kwargs": {"weight_decay": decay}}) for decay in (0, 1000)]
    plain, decayed = (one_round(learner)[0] for learner in learners)
    assert torch.equal(plain["temperature.weights"], decayed["temperature.weights"])
    before, after = (learners[0].assembly.critic.named(state["critics.weights"]) for state in (plain, decayed))
    torch.testing.assert_close(after["layers.0.weight"], 0.9 * before["layers.0.weight"], atol=1e-4, rtol=0)
    assert torch.equal(after["norm.running_var"], before["norm.running_var"])


def test_the_setting_for_weight_decay_shrinks_only_the_weights_that_have_a_gradient():
    settings = {"network.family": "own_parts:Normed", "sac.actor_every": 1}
    learners = [learner_of(settings | {"sac.weight_decay": decay}) for decay in (0, 1)]
    plain, decayed = (one_round(learner)[0] for learner in learners)
    assert torch.equal(plain["temperature.weights"], decayed["temperature.weights"])
    named = learners[0].assembly.critic.named
    before, after = (named(state["critics.weights"]) for state in (plain, decayed))
    has_gradient = named(plain["critics.optimizer.mean"])["layers.0.weight"] != 0
    expected = torch.where(has_gradient, 1 - 1e-4, 1.0) * before["layers.0.weight"]  # the round's learning rate is 1e-4
    torch.testing.assert_close(after["layers.0.weight"], expected, atol=1e-6, rtol=0)
    assert torch.equal(after["norm.running_var"], before["norm.running_var"])


def test_batch_norm_and_dropout_work_in_training_and_the_policy_acts_without_their_noise(lab):
    settings = {"tasks": [toy("a", goal=0.5)], "network.family": "own_parts:Normed", "network.kwargs": {"drop": 0.1}}
    policy, learner = train(lab.folder, QUICK | settings | {"policy.normalize": False})
    assert policy.tensors["actor.norm.running_mean"] == pytest.approx([1, 1], abs=0.2)  # of observations from 0 to 2
    assert policy.tensors["actor.norm.num_batches_tracked"] == learner.updates // 2
    assert policy.episode("a")(np.ones(2)) == policy.episode("a")(np.ones(2)) == pytest.approx(0.5, abs=0.2)
    nets, rows = nets_of(learner, [0] * 9), (torch.rand(9, 2), torch.rand(9, 1))
    assert torch.equal(nets.q(*rows), nets.q(*rows))
    assert not torch.equal(nets.q(*rows, training=True), nets.q(*rows, training=True))


def test_a_users_algorithm_trains_an_extra_network_and_a_users_sampler_keeps_state(lab):
    settings = {"algorithm": "own_parts:WithModel", "tasks": [toy("a", lean=0)], "log.every_seconds": 0.01}
    lab.inline(QUICK | settings).finish()
    losses = [row["model_loss"] for row in lab.metrics() if row["updates"]]
    assert losses[-1] < losses[0] / 5
    lab.inline(QUICK | settings | {"sac.sampler": "own_parts:Latest", "train.total_steps": 440}).finish()
    assert lab.latest("place") == 439


def test_a_reset_reinitialises_a_network_with_its_target_network_and_its_optimiser(tmp_path):
    learner = train(tmp_path, {"train.total_steps": 300})[1]
    state = learner.engine.state
    before = {name: tensor.clone() for name, tensor in state.items()}
    Weights(learner.assembly, state).reset("critics")
    assert {name.partition(".")[0] for name in state if not torch.equal(state[name], before[name])} == {"critics"}
    assert torch.equal(state["critics.weights"], state["critics.target"])
    assert not state["critics.optimizer.mean"].any()
    assert not torch.equal(*state["critics.weights"])


@pytest.mark.parametrize(
    "settings", [{"tasks": [toy("a", shape=[39])]}, {"tasks": "reach-v3", "policy.normalize": True}]
)
def test_nets_turn_a_raw_observation_into_the_features_that_the_policy_gets(tmp_path, settings):
    policy, learner = train(tmp_path, settings | {"train.total_steps": 200, "eval.max_steps": 2})
    (before, now), observe, task = torch.rand(2, 1, 39), policy.spec.features(), torch.tensor([0])
    observe(before[0].numpy())
    mean, scale = (policy.tensors[f"task_{name}"] for name in ("mean", "scale"))
    expected = torch.tensor((observe(now[0].numpy()) - mean) * scale).clamp(-8, 8)
    torch.testing.assert_close(nets_of(learner, [0]).features(now, task, before), expected, atol=1e-3, rtol=1e-3)


def test_a_loss_that_is_not_finite_is_named_with_its_class(lab):
    output = lab.inline({"sac.objective": "own_parts:Infinite"}).finish(1).output
    assert ": Infinite.actor_loss is not finite" in output
