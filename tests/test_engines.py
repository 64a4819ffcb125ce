import logging
import os
import shutil

import pytest
import torch

from benchmarks.turns import Turns, begin_training
from helpers import toy_config

needs_compiler = pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="needs a C++ compiler")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SHORT = {"train.total_steps": 500, "train.precision": "float32"}
RECIPE = {"network.hidden": [16, 16], "sac.twin_value": "mean", "sac.critic_loss": "huber"}
PUBLISHED = {
    "network.family": "soft_modules",
    "network.module_width": 8,
    "network.router_hidden": [8],
    "network.layer_norm": False,
    "sac.actor_every": 1,
    "sac.max_grad_norm": 1.0,
    "sac.temperature_weights": True,
}


def trained(settings, folder):
    turns = Turns(toy_config(SHORT | settings | {"train.deterministic": True}), folder)
    turns.training.learner.engine.await_build()
    turns.finish()
    assert turns.training.learner.updates == 20
    return turns.training.learner


def assert_agree(one, other):
    for name, tensor in one.current._asdict().items():
        torch.testing.assert_close(tensor, getattr(other.current, name), atol=2e-4, rtol=1e-3, msg=name)


@needs_compiler
@pytest.mark.parametrize("settings", [RECIPE, PUBLISHED], ids=["recipe", "soft modules"])
def test_compiled_and_eager_updates_agree(tmp_path, settings):
    compiled = trained(settings | {"train.compile": True}, tmp_path)
    assert compiled.engine.name == "compiled"
    assert_agree(compiled, trained(settings | {"train.compile": False}, tmp_path))

    other_numbers = {"train.compile": True, "seed": 5, "sac.tau": 0.5, "sac.actor_learning_rate": 0.1}
    later = begin_training(toy_config(SHORT | settings | other_numbers), tmp_path).learner.engine
    assert later.ready()
    assert later.name == "compiled"  # at once, from the cache


@pytest.mark.parametrize(
    ("compiler", "words"), [("no-such-compiler", "no C++ compiler"), ("false", "compiling failed")]
)
def test_without_a_working_compiler_updates_run_eagerly_and_say_so(tmp_path, monkeypatch, caplog, compiler, words):
    monkeypatch.setenv("CXX", compiler)
    with caplog.at_level(logging.INFO, "mtsac"):
        assert trained({"train.compile": True}, tmp_path).engine.name == "eager"
    assert sum(words in message for message in caplog.messages) == 1


@needs_cuda
def test_the_cuda_graph_agrees_with_eager_cuda_and_never_waits_for_the_host(tmp_path):
    graph = trained({"train.device": "cuda", "train.compile": True}, tmp_path)
    assert (graph.engine.name, graph.replay.data.rows.is_cuda) == ("cuda graph", True)
    assert_agree(graph, trained({"train.device": "cuda", "train.compile": False}, tmp_path))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert graph.learn(debt=100) == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_cuda
def test_a_cuda_run_earns_its_score_on_the_cpu(lab):
    from helpers import assert_earns_its_score

    lab.train({"train.device": "auto", "train.compile": True}).finish(seconds=600)
    assert lab.latest("engine") == "cuda graph"
    assert_earns_its_score(lab.best)
