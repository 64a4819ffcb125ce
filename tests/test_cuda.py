"""The learner on a device other than the CPU. All but the first test need a real GPU."""

import gc
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import mtsac
from helpers import assert_earns_its_score, learner_of, needs_cuda, toy, train
from mtsac.engine.plug_in import copied
from mtsac.engine.tracing import FlatUpdate

GRAPH = {"train.device": "cuda", "train.compile": True, "train.precision": "float32"}
EAGER = {"train.device": "cuda", "train.compile": False}
SMALL = {"sac.actor_every": 2, "sac.batch_size": 30}
CAMERA = {"tasks": [toy(name, "Spot", size=16) for name in ("one", "other")], "policy.sees": ["camera", "noise"]}

# Together these use most built-in plug-ins. None draws its own random numbers, so devices can be compared.
RECIPES = {
    "plain": {"sac.twin_value": "mean", "sac.critic_loss": "huber", "sac.sampler": "success", "sac.imitation": 1.0},
    "categorical": {"sac.objective": "categorical", "network.critic_family": "separate"},
    "td3": {"algorithm": "td3", "network.family": "multihead", "sac.optimizer": "adamw", "sac.max_grad_norm": 1.0},
    "discrete": {"tasks": [toy("a", "Pick"), toy("b", "Pick")], "network.family": "film"},
    "unlike": {"tasks": [toy("a"), toy("b", "Wide")], "network.family": "moore", "sac.sampler": "prioritized"},
    "cagrad": {"sac.gradient_rule": "cagrad", "network.family": "care"},
    "famo": {"sac.gradient_rule": "famo", "network.family": "soft_modules", "sac.temperature_weights": True},
    "paco": {"network.family": "paco"},
    "camera": CAMERA | {"network.encoder_kwargs": {"shift": 0.0}},
    "own network": {"algorithm": "own_parts:WithModel", "network.critic_family": "own_parts:Normed"},
    "hardware": {"tasks": [{"gym": "hardware_tasks:Switchboard-v0"}], "policy.history": 3}
    | {"policy.base": "hardware_tasks:wrong_grip"},
    "own objective": {"sac.objective": "own_parts:Anchored"},
}
# These plug-ins make tensors without naming a device, in a round and between rounds, and draw random numbers.
RESTLESS = CAMERA | {
    "algorithm": "own_parts:Shrinking",
    "sac": {"objective": "own_parts:Restless", "sampler": "own_parts:Latest", "gradient_rule": "pcgrad"},
}


@pytest.mark.parametrize("settings", [*RECIPES.values(), RESTLESS], ids=[*RECIPES, "restless"])
def test_a_round_on_another_device_leaves_nothing_on_the_host(monkeypatch, settings):
    """A CUDA graph cannot capture a CPU tensor. Torch's `meta` device, which has no values, stands in for a GPU."""
    learner = learner_of(SMALL | settings | {"sac.actor_every": 1})  # tracing takes time for each step
    meta = torch.device("meta")
    monkeypatch.setattr(torch, "autocast", lambda *given, **options: nullcontext())  # autocast refuses that device
    learner.assembly.to(meta)
    for tensors in (learner.engine.state, learner.engine.inputs, learner.replay.tensors):
        tensors |= {name: tensor.to(meta) for name, tensor in tensors.items()}
    nodes = FlatUpdate(learner.update, learner.engine.state, learner.engine.inputs, False).graph().graph.nodes
    assert {node.meta["val"].device for node in nodes if torch.is_tensor(node.meta.get("val"))} == {meta}
    if settings is RESTLESS:
        learner.replay.announce(0, np.arange(3), np.zeros(3, bool))
        assert learner.replay.tensors["sampler.latest"].device == meta


def after_rounds(learner, rounds=3):
    engine = learner.engine
    with learner.update.dummy_inputs():
        for _ in range(rounds):
            engine.step()
    return [tensor.cpu() for tensor in learner.update.tensors_to_compare(engine.state, engine.report())]


@needs_cuda
@pytest.mark.parametrize("name", RECIPES)
def test_both_cuda_engines_make_the_rounds_that_the_cpu_makes(name):
    settings = SMALL | RECIPES[name]
    expected = after_rounds(learner_of(settings | {"train.compile": False}))
    for engine, placed in (("cuda graph", GRAPH), ("eager", EAGER)):
        learner = learner_of(settings | placed)
        assert (learner.engine.name, learner.engine.device.type) == (engine, "cuda")
        for found, wanted in zip(after_rounds(learner), expected, strict=True):
            assert (found - wanted).norm() <= 1e-3 * wanted.norm() + 1e-9


@needs_cuda
def test_a_graph_learns_what_eager_cuda_learns_and_never_waits_for_the_host(tmp_path, caplog):
    learners = [train(tmp_path, {"train.total_steps": 500} | placed)[1] for placed in (GRAPH, EAGER)]
    assert [learner.updates for learner in learners] == [20, 20]
    graph, eager = (learner.engine for learner in learners)
    assert (graph.name, graph.inputs["numbers"].is_cuda) == ("cuda graph", True)
    assert "not using" not in caplog.text
    torch.testing.assert_close((graph.state, graph.report()), (eager.state, eager.report()), atol=2e-4, rtol=1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        graph.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_cuda
def test_users_plug_ins_need_not_know_of_the_device_and_draw_anew_in_each_round(tmp_path):
    learner = train(tmp_path, SMALL | RESTLESS | GRAPH | {"train.total_steps": 500})[1]
    engine, losses = learner.engine, set()
    assert (engine.name, engine.state["agent.resets"].item()) == ("cuda graph", 2)
    state = copied(engine.state)
    gc.collect()
    torch.cuda.empty_cache()
    for _ in range(3):
        engine.rewind(state)
        engine.step()
        losses.add(round(engine.report().overall["critic_loss"].item(), 6))
    assert len(losses) == 3


@needs_cuda
def test_replay_is_the_same_on_either_device_after_it_has_wrapped(tmp_path):
    random = {"train.total_steps": 600, "train.warmup_steps": 600, "sac.replay_size": 70}
    on_cpu, on_gpu = (train(tmp_path, CAMERA | random | placed)[1].replay.state() for placed in ({}, EAGER))
    for state in (on_cpu, on_gpu):
        assert state["replay.0.counts"][1] > 70
    np.testing.assert_equal(on_gpu, on_cpu)


@needs_cuda
def test_a_run_moves_between_the_cpu_and_a_gpu(lab):
    for stage, placed in enumerate(({"train.device": "cpu"}, EAGER, {"train.device": "cpu"}), 1):
        output = lab.inline(placed | {"train.total_steps": 500 * stage, "sac.actor_every": 1}).finish().output
        assert f"the learner runs on {'cuda:0' if placed is EAGER else 'the CPU'}" in output
        assert (lab.latest("updates"), lab.latest("replay")) == (25 * stage - 5, 500 * stage)
    assert_earns_its_score(lab.best)

    start = {"train.init_from": str(lab.run), "train.init_critics": True, "train.warmup_steps": 1500}
    policy, _ = train(lab.folder, start | EAGER)
    parent, seen = mtsac.load_policy(lab.best), np.full(2, 0.1, "f")
    assert policy.episode("left")(seen) == parent.episode("left")(seen)


@needs_cuda
def test_a_cuda_run_earns_its_score_on_the_cpu(lab):
    assert "warning" not in lab.train(GRAPH | {"train.precision": "auto"}).finish(seconds=600).output.lower()
    assert lab.latest("engine") == "cuda graph"
    assert_earns_its_score(lab.best)
