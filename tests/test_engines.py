"""The engines that run the update: compiling, its cache, and falling back when an engine does not work."""

import logging
import shutil
import threading

import pytest
import torch

import mtsac
from helpers import assert_earns_its_score, learner_of, toy, toy_config, train
from mtsac.agents.learner import fitted_replay, policy_spec
from mtsac.config.settling import settle
from mtsac.engine import building, compiler, placement
from mtsac.engine.engines import CompileOptions, Eager, job_for
from mtsac.engine.tracing import FlatUpdate
from mtsac.replay.ring import count_slots
from mtsac.replay.rows import row_bytes
from mtsac.sweeping.launching import TrainCommand, gpu_share, on_this_machine

needs_compiler = pytest.mark.skipif(not shutil.which(building.compiler_name()), reason="needs a C++ compiler")

SHORT = {"train.total_steps": 500, "train.precision": "float32", "train.deterministic": True}
RECIPE = {"network.hidden": [16, 16], "sac.twin_value": "mean", "sac.critic_loss": "huber"}
CAMERA = {"tasks": [toy("a", "Spot", size=16)], "policy.sees": ["camera", "noise"]}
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


def sized(observations, actions, discrete=False):
    kwargs = {"observations": observations, "actions": actions, "discrete": discrete}
    return {"tasks": [toy("a", "Sized", **kwargs)], "network.critic_hidden": [128, 16], "train.compile": True}


@needs_compiler
@pytest.mark.parametrize(
    ("settings", "discrete"),
    [({}, False), ({"sac.objective": "categorical", "policy.history": 3, "sac.imitation": 1.0}, False), ({}, True)],
    ids=["plain", "history", "discrete"],
)
@pytest.mark.slow
def test_one_library_makes_the_eager_round_for_tasks_of_any_size(tmp_path, monkeypatch, settings, discrete):
    monkeypatch.setenv("MTSAC_CACHE", str(tmp_path))
    engine_of(sized(5, 3, discrete) | settings).await_build()
    for sizes in ((1 + discrete, 1 + discrete), (3, 2), (16, 16), (77, 19)):
        task = sized(*sizes, discrete) | settings
        compiled, eager = engine_of(task), engine_of(task | {"train.compile": False})
        assert (compiled.ready(), compiled.name) == (True, "compiled")
        for engine in (compiled, eager):
            with engine.update.dummy_inputs():
                engine.step()
        assert_agree(compiled, eager)
    assert len(list(tmp_path.iterdir())) == 1

    short = sized(4, 2, discrete) | settings | {"train.compile": "auto"}  # too short to compile, but not to load
    for deterministic, name in ((False, "compiled"), (True, "eager")):
        engine = engine_of(short | {"train.deterministic": deterministic})
        assert (engine.ready(), engine.name) == (True, name)


def test_tasks_share_a_library_only_if_they_differ_in_nothing_but_their_sizes(monkeypatch):
    keys = []
    monkeypatch.setattr(compiler.Build, "start", lambda build: keys.append(compiler.cache_key(build._job)))
    monkeypatch.setattr(FlatUpdate, "graph", lambda update: None)
    for settings in (sized(1, 1), sized(40, 9), sized(40, 9) | {"sac.batch_size": 24}, sized(40, 9, discrete=True)):
        engine_of(settings).close()
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


def test_the_cache_key_follows_whatever_changes_the_update_even_a_patch(monkeypatch):
    def key(settings):
        engine = engine_of({"sac.actor_every": 1, "sac.critics": 1} | settings)
        update = FlatUpdate(engine.update, engine.state, engine.inputs, low_precision=False)
        return compiler.cache_key(job_for(update, CompileOptions(False, 1, False, False))[0])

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


class OtherSeed(Eager):
    def step(self):
        torch.manual_seed(7)
        super().step()


class Mirrored(Eager):
    def step(self):
        self.inputs["reward_scale"].neg_()
        super().step()


@pytest.mark.parametrize("settings", [{}, {"algorithm": "td3"}, CAMERA], ids=["sac", "td3", "camera"])
def test_an_engine_that_fails_or_differs_is_replaced_by_the_next(caplog, settings):
    """That holds also where a round draws random numbers, which differ between devices."""

    def update():
        return engine_of(settings).update

    kinds = Crashing, Overflowing, Mirrored if settings else Drifting, OtherSeed
    candidates = [
        placement.Candidate(kind.__name__, lambda kind=kind: kind(update(), placement.CPU), 0.01) for kind in kinds
    ]
    engine = placement.first_that_agrees(update(), candidates)
    assert (type(engine), engine.report()) == (OtherSeed, None)  # the trial round leaves no report
    torch.testing.assert_close(engine.state, update().start(placement.CPU)[0], atol=0, rtol=0)
    assert caplog.messages[0] == "not using Crashing: RuntimeError: no kernel image is available"
    assert all("differs from the CPU's" in line for line in caplog.messages[1:])
    assert len(caplog.messages) == 3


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


@pytest.mark.parametrize(
    ("device", "seconds", "chosen"), [("auto", 0.1, True), ("auto", 0.3, False), ("cuda", 9, True)]
)
def test_auto_takes_a_gpu_only_if_it_beats_the_compiled_round_on_the_cpu(monkeypatch, device, seconds, chosen):
    monkeypatch.setattr(placement, "choose_device", lambda train: torch.device("cuda", 0))
    monkeypatch.setattr(placement, "first_that_agrees", lambda update, *_: OtherSeed(update, placement.CPU))
    monkeypatch.setattr(placement, "_seconds_a_round", lambda engine: seconds if type(engine) is OtherSeed else 1.0)
    monkeypatch.setattr(placement, "Compiled", lambda update, options: Eager(update, placement.CPU))
    monkeypatch.setattr(placement, "_missing_compiler", lambda: None)
    engine = learner_of({"train.device": device, "train.compile": True}).engine
    assert isinstance(engine, OtherSeed) == chosen


def test_timing_an_engine_leaves_no_trace():
    engine, untouched = engine_of({}), engine_of({})
    assert placement.is_faster(engine, engine_of({}), by=0)
    torch.testing.assert_close(engine.state, untouched.state, atol=0, rtol=0)


def test_the_default_replay_shrinks_to_half_of_a_small_gpu(monkeypatch):
    config, spaces, *_ = settle(toy_config({"tasks": [toy("a", "Spot", size=64)], "sac.replay_size": 100_000}))
    spec = policy_spec(config, spaces)
    monkeypatch.setattr("mtsac.agents.learner.usable_memory", lambda: 10**12)
    monkeypatch.setattr(placement, "choose_device", lambda train: torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10**9, 10**9))
    fitted = fitted_replay(config, spec, is_default=True).sac
    assert count_slots(spec, fitted) * row_bytes(spec) == pytest.approx(0.5e9, rel=0.01)


def test_a_sweeps_runs_share_the_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    both_run = threading.Barrier(2)
    monkeypatch.setattr(TrainCommand, "__call__", lambda command, stop: (both_run.wait(30), command.slot)[1])
    command = TrainCommand([], tmp_path, cpus=2, needs_gpu=True)
    with on_this_machine(runs_at_once=2) as submit:
        assert sorted(job.result() for job in [submit(command) for _ in range(4)]) == [0, 0, 1, 1]
    monkeypatch.setenv("MTSAC_SLOT", "3")
    chosen = [placement.choose_device(toy_config({"train.device": name}).train) for name in ("cuda", "cuda:0")]
    assert [device.index for device in chosen] == [1, 0]

    assert [gpu_share(command, {"CPU": cpus, "GPU": 2}) for cpus in (2, 4, 16)] == [1, 1, 0.25]
    with pytest.raises(mtsac.InputError, match="has none"):
        gpu_share(command, {"CPU": 8})
