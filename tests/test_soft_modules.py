"""Soft Modularization: its routing, and its weights on the tasks' losses."""

import math

import pytest
import torch

from helpers import learner_of, one_round
from mtsac.agents.round import loss_weights
from mtsac.networks.building import Blueprint
from mtsac.settings.schema import NetworkSettings

LOG_3 = math.log(3)


def test_the_routing_matches_values_worked_out_by_hand():
    sizes = {"module_width": 1, "router_hidden": [1]}
    settings = NetworkSettings(family="soft_modules", hidden=(1,), layer_norm=False, kwargs=sizes)
    network = Blueprint.of(settings, inputs=1, outputs=1, tasks=2).build()
    weights = {
        "encoder.layers.0.weight": [2],  # the observation 1 is encoded as 2
        "task_embedding": [0.5, 0],  # so the router sees 1 for task 0, and 0 for task 1
        "router.trunk.layers.0.weight": [1],
        "router.logits.0.weight": [LOG_3, 0, 0, LOG_3],  # task 0: [[3/4, 1/4], [1/4, 3/4]]
        "router.conditions.0.weight": [2, 2, 0, 0],  # 2 x (3/4 + 1/4) = 2
        "router.logits.1.weight": [0, LOG_3],  # softmax(0, 2 log 3) = [1/10, 9/10]
        "layers.0.weight": [2, -2],  # the modules give 4 and -4
        "layers.1.weight": [5, 7],
        "layers.1.bias": [0, 1],
        "head.weight": [10],
    }
    network.load_state_dict(
        {
            name: torch.tensor(weights.pop(name)).view(like.shape) if name in weights else 0 * like
            for name, like in network.state_dict().items()
        }
    )
    assert not weights

    between, last = network.router(torch.ones(1, 1))
    assert between.flatten().tolist() == pytest.approx([0.75, 0.25, 0.25, 0.75])
    assert last.flatten().tolist() == pytest.approx([0.1, 0.9])
    # Task 0: the second layer gets relu(3 - 1) = 2 and relu(1 - 3) = 0, gives 10 and 1, mixed to 1.9.
    # Task 1: even mixes. It gets 0 and 0, gives 0 and 1, mixed to 0.5.
    assert network(torch.ones(2, 1), torch.tensor([0, 1]))[:, 0].tolist() == pytest.approx([19, 5])


def test_a_deep_router_sees_all_earlier_mixes():
    sizes = {"module_layers": 4, "modules": 4, "router_hidden": [8]}
    settings = NetworkSettings(family="soft_modules", hidden=(8,), kwargs=sizes)
    router = Blueprint.of(settings, inputs=3, outputs=1, tasks=2).build().router
    mixes = router(torch.randn(5, 8))
    assert [tuple(mix.shape) for mix in mixes] == [(5, 4, 4)] * 3 + [(5, 1, 4)]
    assert [condition.weight.shape[1] for condition in router.conditions] == [16, 32, 48]
    for mix in mixes:
        torch.testing.assert_close(mix.sum(-1), torch.ones(mix.shape[:2]))


def test_losses_are_weighted_towards_the_task_with_the_lower_temperature():
    weights = loss_weights(torch.tensor([1.0, 3.0]))
    assert weights.tolist() == pytest.approx([1.5, 0.5])  # 2 x (1, 1/3) / (4/3)

    def critic_losses(weighted):
        settings = {"sac.temperature_weights": weighted, "sac.actor_every": 1}
        learner = learner_of(settings)
        learner.engine.state["temperature.weights"][:] = torch.tensor([1.0, 3.0]).log()
        return one_round(learner)[1].by_task["critic_loss"]

    torch.testing.assert_close(critic_losses(True), weights * critic_losses(False))
