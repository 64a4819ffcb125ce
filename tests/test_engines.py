"""The engines that run the update: compiling, its cache, and falling back when an engine does not work."""

import logging
import shutil

import pytest
import torch

import mtsac
from helpers import assert_earns_its_score, learner_of, toy, train
from mtsac.engine import compiler, placement
from mtsac.engine.engines import Eager
from mtsac.engine.tracing import FlatUpdate

needs_compiler = pytest.mark.skipif(not shutil.which(compiler.compiler_name()), reason="needs a C++ compiler")

SHORT = {"train.total_steps": 500, "train.precision": "float32", "train.deterministic": True}
RECIPE = {"network.hidden": [16, 16], "sac.twin_value": "mean", "sac.critic_loss": "huber"}
# What RECIPE leaves out: Soft Modularization, images, and plug-ins that keep state and draw random numbers.
EVERYTHING_ELSE = {
    "network": {"family": "soft_modules", "kwargs": {"module_width": 8, "router_hidden": [8]}, "layer_norm": False},
    "network.critic_family": "own_parts:Normed",
    "sac": {"actor_every": 1, "max_grad_norm": 1.0, "temperature_weights": True, "objective": "own_parts:Restless"},
    "tasks": [toy(name, "Spot", size=12) for name in ("one", "other")],
    "policy.sees": ["camera", "noise"],
    "sac.sampler": "prioritized",
    "sac.optimizer": "adamw",
    "algorithm": "own_parts:Shrinking",
}


def trained(settings, folder):
    learner = train(folder, SHORT | settings)[1]
    assert learner.updates == 20
    return learner.engine


def engine_of(settings):
    return learner_of(SHORT | settings).engine


def assert_agree(engine, other):
    torch.testing.assert_close((engine.state, engine.report()), (other.state, other.report()), atol=2e-4, rtol=1e-3)


@needs_compiler
@pytest.mark.parametrize("settings", [RECIPE, EVERYTHING_ELSE], ids=["recipe", "plug-ins"])
@pytest.mark.slow
def test_compiled_and_eager_updates_agree_and_the_library_is_kept(tmp_path, monkeypatch, settings):
    monkeypatch.setenv("MTSAC_CACHE", str(cache := tmp_path / "cache"))
    settings = settings | {"train.compile": True}
    compiled = trained(settings, tmp_path)
    assert compiled.name == "compiled"
    assert_agree(compiled, trained(settings | {"train.compile": False}, tmp_path))

    later = engine_of(settings | {"seed": 5, "sac.tau": 0.5, "sac.actor_learning_rate": 0.1})
    (archive,) = cache.iterdir()
    archive.write_bytes(archive.read_bytes()[:-9000])
    assert (later.ready(), later.name) == (True, "compiled")  # at once, and even though the file is now damaged
    with later.update.dummy_inputs():
        later.step()

    rebuilding = engine_of(settings)
    assert not rebuilding.ready()
    rebuilding.close()


def test_the_cache_key_follows_whatever_changes_the_update_even_a_patch(monkeypatch):
    def key(settings):
        engine = engine_of({"sac.actor_every": 1, "sac.critics": 1} | settings)
        return FlatUpdate(engine.update, engine.state, engine.inputs, low_precision=False).fingerprint()

    plain = key({})
    assert key({"seed": 3}) == plain
    keys = {plain}
    for weights in ([1.0], [2.0]):
        constant = torch.tensor(weights)
        monkeypatch.setattr(mtsac.Objective, "pool", lambda self, q, constant=constant: constant * q[0])
        keys.add(key({}))
    assert len(keys) == 3


def test_tracing_leaves_the_plug_ins_their_real_tensors():
    engine = engine_of({"sac.sampler": "success", "sac.objective": "own_parts:Restless", "sac.actor_every": 1})
    FlatUpdate(engine.update, engine.state, engine.inputs, low_precision=False).graph()
    for module in (engine.update.assembly.sampler, engine.update.assembly.plug_ins):
        assert {type(tensor) for tensor in module.buffers()} == {torch.Tensor}


@pytest.mark.parametrize(
    ("how", "words"), [("item", ".item()"), ("if", "branches on"), ("numpy", "cannot be compiled")]
)
@pytest.mark.slow
def test_what_cannot_be_compiled_runs_eagerly_with_one_line_that_says_why(tmp_path, caplog, how, words):
    settings = {"sac.objective": "own_parts:Branching", "sac.objective_kwargs": {"how": how}}
    engine = trained(settings | {"train.compile": True}, tmp_path)
    (line,) = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert (engine.name, words in line) == ("eager", True), line
    assert_agree(engine, trained(settings | {"train.compile": False}, tmp_path))


@pytest.mark.parametrize(("name", "words"), [("no-such-compiler", "no C++ compiler"), ("false", "compiling failed")])
@pytest.mark.slow
def test_without_a_working_compiler_updates_run_eagerly_and_say_so(tmp_path, monkeypatch, caplog, name, words):
    monkeypatch.setenv("CXX", name)
    with caplog.at_level(logging.INFO, "mtsac"):
        assert trained({"train.compile": True, "sac.actor_every": 1}, tmp_path).name == "eager"
    assert sum(words in message for message in caplog.messages) == 1


def test_bfloat16_products_give_nearly_the_gradients_of_float32_and_the_state_stays_float32():
    engine = engine_of(RECIPE)
    with engine.update.dummy_inputs():
        exact, rounded = (engine.update(engine.state, engine.inputs, low)[0] for low in (False, True))
    assert {tensor.dtype for tensor in rounded.values()} == {torch.float32, torch.int64}
    for name in ("actor.optimizer.mean", "critics.optimizer.mean"):
        assert 1e-5 < (rounded[name] - exact[name]).norm() / exact[name].norm() < 0.1


class Crashing(Eager):
    def step(self):
        raise RuntimeError("no kernel image is available\nand much more")


class Drifting(Eager):
    def step(self):
        self.inputs["reward_scale"].mul_(1.1)
        super().step()


class Overflowing(Eager):
    def step(self):
        self.inputs["reward_scale"].mul_(torch.inf)
        super().step()


@pytest.mark.parametrize(("objective", "passes"), [("sac", Eager), ("own_parts:Restless", Drifting)])
def test_an_engine_that_fails_or_differs_is_replaced_by_the_next(caplog, objective, passes):
    """If the objective draws its own random numbers, only an error or a value that is not finite can be detected."""

    def update():
        return engine_of({"sac.objective": objective}).update

    kinds = Crashing, Overflowing, Drifting, Eager
    candidates = [
        placement.Candidate(kind.__name__, lambda kind=kind: kind(update(), placement.CPU), 0.01) for kind in kinds
    ]
    engine = placement.first_that_agrees(update(), candidates)
    assert (type(engine), engine.report()) == (passes, None)  # the trial round leaves no report
    torch.testing.assert_close(engine.state, update().start(placement.CPU)[0], atol=0, rtol=0)
    assert caplog.messages[0] == "not using Crashing: RuntimeError: no kernel image is available"
    assert all("differs from the CPU's" in line for line in caplog.messages[1:])
    assert len(caplog.messages) == kinds.index(passes)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch whose CUDA calls fail")
def test_a_gpu_that_torch_sees_and_cannot_use_costs_the_run_nothing(lab, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("CXX", "no-such-compiler")
    output = lab.inline({"train.device": "cuda", "train.compile": True, "train.total_steps": 300}).finish().output
    assert output.index("not using cuda:0, as a graph") < output.index("not using cuda:0, eagerly")
    assert "the learner runs on the CPU" in output
    assert_earns_its_score(lab.best)

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**5, 10**5))
    assert "'sac.replay_size' needs" in lab.inline({"train.device": "cuda"}, run=lab.folder / "large").finish(2).output
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    output = lab.inline({"train.device": "auto", "train.total_steps": 300}, run=lab.folder / "auto").finish().output
    assert "not using cuda:0, eagerly: InputError: 'sac.replay_size' needs" in output
