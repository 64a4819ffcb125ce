"""Compared runs differ only in what was varied, and a run stays right after its task or its inputs are edited."""

import csv
import importlib
import json
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import mtsac
from helpers import TESTS, learner_of, nets_of, one_round, toy
from mtsac.extensions import code
from mtsac.replay.batches import Batch
from mtsac.replay.ring import Ring
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.logs import append_row

without_plots = mock.patch("mtsac.reporting.writing.draw_all", lambda groups: [])  # which take most of a report's time
BRIEF = {"train.total_steps": 20, "train.warmup_steps": 10, "train.compile": False, "eval.episodes": 1}
ONE_TASK = BRIEF | {"tasks": [toy("a")]}


def save_demonstration(file, action=0.5, reward=1.0, **more):
    np.savez(file, observations=np.ones((4, 2)), actions=np.full((3, 1), action), rewards=[reward, 0.5, 0.25], **more)


def summary(folder):
    return list(csv.DictReader((folder / "summary.csv").read_text().splitlines()))


@without_plots
def test_a_report_tells_runs_apart_by_what_they_were_given_and_says_what_that_was(lab):
    settings = ONE_TASK | {"demonstrations": ["demonstration.npz"], "train.offline_updates": 2}
    for seed, content in enumerate([{}, {}, {"action": -0.5}, {"success": False}]):
        save_demonstration(lab.folder / "demonstration.npz", **content)
        lab.inline(settings | {"seed": seed}, run=lab.folder / "runs" / str(seed)).finish()
    for seed in (0, 1):  # a starting policy that is replaced, under one path
        shutil.copy(lab.folder / "runs" / str(seed) / "best.safetensors", lab.folder / "start")
        lab.inline(ONE_TASK | {"seed": seed}, "--init-from", "start", run=lab.folder / "runs" / f"x{seed}").finish()
    lab.call("mtsac.report", "runs", "--out", "report").finish()
    rows = summary(lab.folder / "report")
    assert [row["runs"] for row in rows] == ["2", "1", "1", "1", "1"]
    assert all(row["given"].startswith("1 demonstration of 3 steps") for row in rows)
    assert "a starting policy of" in (lab.folder / "report" / "report.html").read_text()


@without_plots
def test_seeds_with_scripted_demonstrations_are_one_group(lab):
    settings = BRIEF | {"tasks": ["reach-v3"], "demonstrations": [{"scripted": 1}], "train.offline_updates": 2}
    for seed in (0, 1):
        lab.inline(settings | {"seed": seed, "eval.max_steps": 100}, run=lab.folder / "runs" / str(seed)).finish()
    lab.call("mtsac.report", "runs", "--out", "report").finish()
    assert [(row["runs"], row["given"]) for row in summary(lab.folder / "report")] == [
        ("2", "1 scripted demonstration")
    ]


@pytest.mark.parametrize("kind", ["demonstrations", "teacher"])
@without_plots
def test_a_sweep_refuses_to_go_on_after_what_it_was_given_has_changed(lab, kind):
    def write(version):
        if kind == "demonstrations":
            return save_demonstration(lab.folder / "given.npz", action=0.5 - version)
        lab.inline(ONE_TASK | {"seed": version}, run=lab.folder / f"teacher-{version}").finish()
        return shutil.copy(lab.folder / f"teacher-{version}" / "best.safetensors", lab.folder / "given.npz")

    given = {"demonstrations": ["given.npz"], "train.offline_updates": 2}
    config = lab.config_file(ONE_TASK | (given if kind == "demonstrations" else {"train.teacher": "given.npz"}))
    sweep = "mtsac.sweep", "--config", config, "--out", "sweep", "--seeds"
    write(0)
    with mock.patch("mtsac.sweeping.progress.run_trials", side_effect=mtsac.RunError("cut short")):
        lab.call(*sweep, 1).finish(1)
    lab.call(*sweep, 0).finish()
    write(1)
    assert "it was given given.npz, which has changed" in lab.call(*sweep, 0, 1).finish(2).output
    (waiting,) = lab.folder.glob("sweep/*/seed-1")  # as when the file changes while the sweep runs
    assert (
        "given.npz has changed since the sweep"
        in lab.call("mtsac.train", "--config", config, "--run-dir", waiting).finish(2).output
    )


def test_a_run_that_diverges_after_its_first_score_is_reported_as_failed(lab):
    rates = {"sac.critic_learning_rate": 1e15, "sac.temperature_learning_rate": 1e15, "train.updates_per_step": 0.1}
    settings = {"train.total_steps": 800, "train.warmup_steps": 400, "eval.every_steps": 400, "train.compile": False}
    assert "diverged" in lab.inline(settings | rates).finish(1).output
    row = lab.metrics()[-1] | {"temperature": {"left": None, "right": 0.0}, "q": None}  # as infinities are logged
    append_row(lab.run / "metrics.jsonl", row)
    assert "failed, and is left out" in lab.call("mtsac.report", lab.run).finish().output


PAYING = """
import gymnasium, numpy as np, mtsac, toys
class Paying(toys.Target):
    def step(self, action):
        observation, _, _, over, _ = super().step(action)
        return observation, {reward}, False, over, {{}}
class Suite(mtsac.Suite):
    def make(self, name):
        return Paying()
    def expert(self, name):
        return lambda observation: [0.5]
"""


@pytest.fixture
def train_paying(lab, monkeypatch):
    """A function that edits the task to pay `reward` a step, trains, and returns the saved state and the output."""
    monkeypatch.syspath_prepend(lab.folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def train(reward, settings, *arguments, run=None):
        (lab.folder / "paying.py").write_text(PAYING.format(reward=reward))
        settings = BRIEF | {"tasks": [{"name": "a", "suite": "paying:Suite"}]} | settings
        output = lab.inline(settings, *arguments, run=run).finish().output
        del sys.modules["paying"]
        with np.load(max((run or lab.run).glob("resume/state-*"))) as state:
            return dict(state), output

    return train


@pytest.mark.parametrize("source", ["scripted", "file", "rewritten file", "deleted file"])
def test_nothing_of_an_old_reward_is_left_after_a_resume(lab, train_paying, source):
    save_demonstration(file := lab.folder / "demonstration.npz", reward=1000)
    settings = {"demonstrations": [{"scripted": 1} if source == "scripted" else "demonstration.npz"]}
    settings |= {"sac.normalize_returns": True, "sac.discount": 0.5, "train.offline_updates": 2}
    assert train_paying(1000, settings)[0]["largest_return"] > 1000
    if source == "rewritten file":
        save_demonstration(file, reward=1)
    if source == "deleted file":
        file.unlink()
    state, output = train_paying(1, settings | {"train.total_steps": 40})
    is_expert, (rewards, discounts) = state["replay.0.demonstration"], state["replay.0.steps"][:, 1:].T
    assert (state["largest_return"] < 2, state["best_reward"], rewards.max(), sum(~is_expert)) == (True, 1, 1, 20)
    is_known = source in ("scripted", "rewritten file")
    assert (rewards[is_expert].max(), set(discounts[is_expert])) == ((1, {0.5}) if is_known else (0, {-1}))
    assert ("only imitated" in output) != is_known


def test_critics_learn_nothing_from_a_row_whose_reward_is_unknown():
    learner = learner_of({"demonstrations": [{"scripted": 1}]})

    def critics_after(discount):
        state, _ = one_round(learner, lambda inputs: inputs["steps"][..., -1].fill_(discount))
        return state["critics.weights"], state["actor.weights"]

    before = learner.engine.state["critics.weights"].clone()
    assert torch.equal(critics_after(-1)[0], before)
    assert not torch.equal(critics_after(0)[0], before)


def test_a3cs_reward_scale_follows_a_changed_reward(lab, train_paying):
    settings = {"algorithm": "a3c", "train.warmup_steps": 0}
    train_paying(1000, settings)
    assert read_checkpoint(lab.final).config.a3c.reward_scale == 1e-3
    train_paying(1, settings | {"train.total_steps": 40})
    assert read_checkpoint(lab.final).config.a3c.reward_scale == 1


@pytest.mark.parametrize(("reward", "inherits"), [(1000, True), (1, False)])
def test_a_parents_reward_scale_is_taken_only_for_an_unchanged_task(lab, train_paying, reward, inherits):
    train_paying(1000, {"sac.normalize_returns": True})
    settings = {"sac.normalize_returns": True, "train.init_critics": True, "train.total_steps": 2}
    state, _ = train_paying(reward, settings, "--init-from", lab.run, run=lab.folder / "child")
    assert (state["largest_return"] > 9000) == inherits


LOOP = {"name": "a", "external": {"observation": {"shape": [1]}, "action": {"choices": 2}, "max_steps": 5}}


@pytest.mark.parametrize(
    ("context", "key", "value"),
    [
        ({"algorithm": "a3c"}, "sac.discount", 0.5),
        ({"algorithm": "a3c"}, "train.noise_hold", 3),
        ({"algorithm": "a3c"}, "train.compile", True),
        ({"algorithm": "a3c"}, "a3c.combine", "sum"),
        ({}, "a3c.reward_scale", 2),
        ({}, "metaworld.cameras", ["corner"]),
        ({}, "metaworld.lean", False),
        ({"tasks": ["reach-v3"]}, "metaworld.look", "stock"),
        ({"network.family": "own_parts:Net"}, "network.hidden", [8]),
        ({"algorithm": "td3"}, "sac.initial_temperature", 0.5),
        ({"algorithm": "td3"}, "sac.target_entropy", -3),
        ({"algorithm": "imitation", "demonstrations": [{"scripted": 1}]}, "sac.tau", 0.5),
        ({"sac.sampler": "uniform"}, "sac.success_weight", 5),
        ({"sac.objective": "categorical"}, "sac.critic_loss", "huber"),
        ({"sac.critics": 1}, "sac.twin_value", "mean"),
        ({}, "sac.gradient_rule_for", "actor"),
        ({}, "train.guided_share", 0.5),
        ({}, "train.actor_freeze_updates", 5),
        ({"eval.episodes": 0}, "eval.keep_top", 2),
        ({}, "policy.image_size", 32),
        ({}, "network.encoder_kwargs", {"width": 3}),
        ({"tasks": [LOOP]}, "workers.chunk_episodes", 7),
        ({"tasks": [LOOP]}, "eval.stop_at_success", True),
    ],
    ids=str,
)
def test_a_setting_that_has_no_effect_is_refused(lab, context, key, value):
    with pytest.raises(mtsac.InputError, match=f"'{key}' has no effect, since"):
        mtsac.run(mtsac.load_config({"tasks": [toy("a")], **context, key: value}), lab.run, inline=True)
    assert not (lab.run / "run.json").exists()


def test_a_default_a_shipped_config_and_a_stored_run_may_hold_settings_that_have_no_effect(lab):
    assert mtsac.load_config({"tasks": [toy("a")], "algorithm": "td3", "sac.entropy_decline": 1.2})
    for name in ("mt10_deep.yaml", "mt10.yaml"):
        assert mtsac.load_config(name, {"algorithm": "td3", "network.family": "mlp", "tasks": ["reach-v3"]})
    shutil.copytree(TESTS / "data" / "format-3-a3c", lab.run)
    record = json.loads((lab.run / "run.json").read_text())
    record["config"]["sac"]["discount"] = 0.5
    record["defaulted"].remove("sac.discount")
    (lab.run / "run.json").write_text(json.dumps(record))
    lab.call("mtsac.train", "--inline", "--run-dir", lab.run, "--set", "train.total_steps=150").finish()
    assert lab.latest("env_steps") == 150


def test_categorical_critics_value_a_discrete_policy_at_the_mean_of_its_actions_values():
    settings = {"tasks": [toy("a", "Pick")], "sac.objective": "categorical", "sac.initial_temperature": 1e-12}
    learner = learner_of(settings | {"sac.objective_kwargs": {"atoms": 3, "limit": 8.0}})
    nets, objective, policy = nets_of(learner, [0]), learner.assembly.objective, torch.tensor([[0.4, 0.4, 0.2]])
    nets.critics_by_action = lambda *_, **__: (99 * torch.eye(3)[[1, 1, 2]]).expand(2, 1, 3, 3)  # sure of 0, 0 and 8
    nets.act = lambda features: (policy, torch.zeros(1))
    batch = Batch(nets.task, None, None, torch.zeros(1), torch.ones(1), *[None] * 7)
    assert nets.q(None, policy).tolist() == [[pytest.approx(1.6)]] * 2
    assert objective.actor_loss(nets, batch).item() == pytest.approx(-1.6)
    assert objective.target(nets, batch)[0].tolist() == pytest.approx([0, 0.8, 0.2])


def test_discrete_sac_takes_the_lower_critic_for_each_action():
    learner = learner_of({"tasks": [toy("a", "Pick")]})
    nets = nets_of(learner, [0])
    nets.critics_by_action = lambda *_, **__: torch.tensor([[0.0, 4, 1], [4, 0, 1]]).view(2, 1, 3, 1)
    assert learner.assembly.objective.pooled_q(nets, None, torch.tensor([[0.25, 0.25, 0.5]])).item() == 0.5


def test_td3_takes_the_lower_critic_whatever_the_recipe():
    assert mtsac.load_config("mt10.yaml", {"algorithm": "td3"}).sac.twin_value == "min"


@pytest.mark.parametrize("name", ["2-unlike", "3-td3"])
def test_an_earlier_formats_run_resumes_inline_after_its_task_has_changed(lab, name):
    shutil.copytree(TESTS / "data" / f"format-{name}", lab.run)
    record, old = json.loads((lab.run / "run.json").read_text()), read_checkpoint(lab.best)
    record["origin"]["packages"]["gymnasium"] = "0.0"  # which counts as an edit to its tasks does
    (lab.run / "run.json").write_text(json.dumps(record))
    more = f"train.total_steps={old.config.train.total_steps + 100}"
    output = lab.call("mtsac.train", "--inline", "--run-dir", lab.run, "--set", more, "--trust-imports").finish().output
    assert "its best version is scored again" in output
    assert lab.evaluations()[0]["digest"] == old.snapshot.digest
    assert len(lab.evaluations()) > 1


def test_replay_on_a_device_takes_the_reversed_rows_of_an_earlier_format():
    class OnDevice(torch.Tensor):
        is_cpu = False

    ring = Ring({name: torch.zeros(3, 1).as_subclass(OnDevice) for name in ("steps", "ahead", "numbers")})
    ring._put(np.arange(3), steps=np.float32([[1], [2], [3]])[::-1])
    assert ring.columns["steps"].tolist() == [[3], [2], [1]]


LOADER = """
import importlib, os, sys
loader = sys.modules.pop("lens")
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "built"))
READY = importlib.import_module("lens").READY
del sys.path[0]
sys.modules["lens"] = loader
"""


def test_a_package_that_imports_another_module_of_its_own_name_works_in_a_run(tmp_path, monkeypatch):
    (tmp_path / "lens" / "built").mkdir(parents=True)
    (tmp_path / "lens" / "built" / "lens.py").write_text("READY = True")
    (tmp_path / "lens" / "__init__.py").write_text(LOADER)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules), code.pinned(code.take_copy(["lens"])):
        assert importlib.import_module("lens").READY


def test_a_package_that_pip_has_put_on_the_path_is_no_code_of_the_users(tmp_path, monkeypatch):
    for name in ("library/__init__.py", "library-1.0.dist-info/RECORD", "mine_too.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("library/__init__.py,,\n" if "RECORD" in name else "import library")
    monkeypatch.syspath_prepend(tmp_path)
    assert code.take_copy(["mine_too"]).keys() == {"mine_too.py"}
