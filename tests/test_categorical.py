"""Critics that learn the distribution of the return, and when they are the default."""

import pytest
import torch

import mtsac
from helpers import learner_of, nets_of, toy, train
from mtsac.config.settling import settle
from mtsac.networks.layers import TaskHeads
from mtsac.replay.batches import Batch

CATEGORICAL = {"sac.objective": "categorical"}


@pytest.mark.parametrize(
    ("twin_value", "reward", "discount", "expected"),
    [
        ("min", 0.25, 0.5, [0, 0.25, 0.75, 0, 0]),
        ("mean", 0.25, 0.5, [0, 0.125, 0.375, 0.375, 0.125]),
        ("min", 1.0, 0.0, [0, 0, 0, 1, 0]),
        ("mean", 7.0, 0.5, [0, 0, 0, 0, 1]),
        ("mean", -7.0, 0.5, [1, 0, 0, 0, 0]),
    ],
)
def test_the_target_is_the_pooled_distribution_moved_onto_the_atoms(twin_value, reward, discount, expected):
    settings = {"sac.objective_kwargs": {"atoms": 5, "limit": 2.0}, "sac.twin_value": twin_value}
    learner = learner_of(CATEGORICAL | settings | {"sac.initial_temperature": 1e-12})
    nets = nets_of(learner, [0])
    nets.critics = lambda features, action, target: 99 * target * torch.eye(5)[[4, 1], None]  # certain of 2, and of -1
    batch = Batch(nets.task, None, None, *torch.tensor([[reward], [discount]]), torch.ones(1, 2), *[None] * 6)
    assert learner.assembly.objective.target(nets, batch)[0].tolist() == pytest.approx(expected, abs=1e-6)


def test_values_are_learned_and_reported(tmp_path):
    tasks = [toy("cut", "Steady", terminal=False, length=4), toy("ends", "Steady", terminal=True, length=1)]
    settings = {"tasks": tasks, "train.total_steps": 400, "sac.discount": 0.8, "sac.tau": 0.5}
    settings |= {"sac.initial_temperature": 1e-9, "sac.temperature_learning_rate": 0}
    settings |= {"sac.critic_learning_rate": 2e-2, "train.updates_per_step": 1.0}
    learner = train(tmp_path, CATEGORICAL | settings)[1]
    q = nets_of(learner, [0, 1]).q(torch.zeros(2, 2), torch.zeros(2, 1))
    assert q.mean(0).tolist() == pytest.approx([1 / (1 - 0.8), 1], abs=0.25)
    assert [task["q"] for task in learner.metrics()["tasks"].values()] == pytest.approx([5, 1], abs=0.25)


@pytest.mark.parametrize(
    ("task", "settings", "objective"),
    [
        ({}, {}, "categorical"),
        ({}, {"train.max_minutes": 10}, "categorical"),
        ({}, {"sac.objective": "sac"}, "sac"),
        ({"max_episode_steps": 200}, {}, "categorical"),
        ({"joints": 6}, {}, "categorical"),
        ({"joints": 6, "max_episode_steps": 200}, {}, "sac"),
        ({}, {"algorithm": "td3"}, "sac"),
        ({}, {"algorithm": "mtsac:SAC"}, "categorical"),
        # With these time limits, values could lie beyond the atoms.
        ({"max_episode_steps": None}, {}, "sac"),
        ({"max_episode_steps": 20}, {}, "sac"),
    ],
)
def test_categorical_critics_are_the_default_for_a_large_task_where_values_are_bounded(task, settings, objective):
    tasks = [toy("body", "Wide", **{"joints": 8, "max_episode_steps": 1000} | task)]
    assert settle(mtsac.load_config({"tasks": tasks} | settings))[0].sac.objective == objective


@pytest.mark.parametrize(
    "setting",
    [
        {"sac.critic_loss": "huber"},
        {"sac.normalize_returns": False},
        {"sac.normalize_rewards": True},
        {"sac.reward_scale": 5, "sac.normalize_returns": True},
        {"algorithm": "own_parts:OwnLosses"},
    ],
    ids=str,
)
def test_a_setting_that_conflicts_with_categorical_critics_is_refused_until_they_are_off(setting):
    settings = {"tasks": [toy("body", "Wide", joints=8, max_episode_steps=1000)]} | setting
    with pytest.raises(mtsac.InputError, match=f"{next(iter(setting))}.* Set 'sac.objective: sac'"):
        settle(mtsac.load_config(settings))
    assert settle(mtsac.load_config(settings, {"sac.objective": "sac"})).config.sac.objective == "sac"


@pytest.mark.parametrize(("discount", "warns"), [(0.99, False), (0.999, True)])
def test_categorical_critics_stay_under_any_discount_with_a_warning_where_values_may_be_clipped(
    caplog, discount, warns
):
    tasks = [toy("body", "Wide", joints=8, max_episode_steps=1000)]
    assert settle(mtsac.load_config({"tasks": tasks, "sac.discount": discount})).config.sac.objective == "categorical"
    assert ("may be clipped" in caplog.text) == warns


def test_categorical_critics_give_way_to_the_objective_that_a_suite_declares(monkeypatch):
    def objective():
        return settle(mtsac.load_config({"tasks": [{"suite": "own_parts:PlainBodies"}]}))[0].sac.objective

    assert objective() == "sac"
    monkeypatch.delattr("own_parts.PlainBodies.defaults")
    assert objective() == "categorical"


def test_categorical_critics_are_not_the_default_for_a_batch_whose_episodes_grow_slowly():
    kwargs = {"id": "toys:Wide-v0", "num_envs": 2, "joints": 8, "max_episode_steps": 1000}
    config = settle(
        mtsac.load_config({"tasks": [{"name": "batch", "vector": "gymnasium:make_vec", "kwargs": kwargs}]})
    )[0]
    assert (config.sac.discount, config.sac.objective) == (0.995, "sac")


@pytest.mark.parametrize("task", [torch.arange(90) % 3, torch.tensor([[2], [0], [1]])], ids=["mixed", "by task"])
def test_task_heads_give_the_same_outputs_for_many_rows_as_for_each_row_alone(task):
    heads, rows = TaskHeads(7, 5, 3), torch.randn((90, 7) if task.ndim == 1 else (3, 30, 7))
    single_rows = zip(rows.view(90, 1, 7), task.expand(rows.shape[:-1]).reshape(90, 1), strict=True)
    torch.testing.assert_close(heads(rows, task).view(90, 5), torch.cat([heads(*pair) for pair in single_rows]))
