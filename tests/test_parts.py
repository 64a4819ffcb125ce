"""Users' plug-ins: objectives, gradient rules, networks and suites."""

import json
import sys

import numpy as np
import pytest
import torch

import mtsac
import own_parts
from helpers import (
    assert_earns_its_score,
    learner_of,
    nets_of,
    one_round,
    toy,
    toy_config,
    toy_settings,
    train,
    write_toy_checkpoint,
)
from mtsac.extensions.code import code_hash
from mtsac.store.checkpoint import read_checkpoint

SHORT = {"train.total_steps": 300, "eval.every_steps": 10**6}
QUICK = {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2, "train.updates_per_step": 0.5}


def state_after_a_round(settings):
    return one_round(learner_of(settings))[0]


def test_an_objective_changes_what_is_learned_and_its_metric_reaches_the_log(lab):
    lab.inline(SHORT | QUICK | {"sac.objective": "own_parts:Cautious", "log.info": ["miss"]}).finish()
    assert abs(mtsac.load_policy(lab.final).episode("right")(np.ones(2))) < 0.1  # and not the goal, 0.5
    assert 0 < lab.latest("action_size") < 0.2
    for task in lab.latest("tasks").values():
        assert task["info"]["miss"] == pytest.approx(0.25, abs=0.15)
        assert all(isinstance(task[key], float) for key in ("critic_loss", "q", "entropy"))


def test_per_task_metrics_are_each_tasks_own(lab):
    tasks = [toy("rich", "Steady", terminal=False), toy("poor", goal=5.0)]
    lab.inline(SHORT | {"tasks": tasks, "sac.discount": 0.0}).finish()
    rich, poor = lab.latest("tasks").values()
    assert (rich["q"], poor["q"]) == (pytest.approx(1), pytest.approx(-4, abs=0.5))
    assert lab.latest("critic_loss") == pytest.approx((rich["critic_loss"] + poor["critic_loss"]) / 2)


def test_a_plug_ins_state_and_random_numbers_follow_the_seed_through_a_resume(lab):
    settings = SHORT | {"sac.objective": "own_parts:Restless", "train.deterministic": True}
    for run, steps in (("whole", 400), ("pieces", 200), ("pieces", 400)):
        torch.manual_seed(steps + len(run))  # the caller's random state must not matter
        lab.inline(settings | {"train.total_steps": steps}, run=lab.folder / run).finish()
    whole, pieces = (read_checkpoint(lab.folder / run / lab.final.name).snapshot for run in ("whole", "pieces"))
    assert whole.digest == pieces.digest
    lab.run = lab.folder / "pieces"
    assert lab.latest("calls") == lab.latest("updates") == 14


@pytest.mark.parametrize("critics", [1, 3])
def test_any_number_of_critics_with_any_outputs_learns(tmp_path, critics):
    settings = {"sac.objective": "own_parts:Distributional", "sac.critics": critics, "sac.discount": 0.0}
    policy, learner = train(tmp_path, QUICK | settings | {"train.total_steps": 350, "sac.initial_temperature": 0.02})
    assert policy.episode("left")(np.ones(2)) == pytest.approx(-0.5, abs=0.25)
    assert len(learner.engine.state["critics.target"]) == critics


def test_a_rule_gets_each_tasks_own_gradient_and_their_mean_is_the_plain_one():
    plain = state_after_a_round({})
    torch.testing.assert_close(state_after_a_round({"sac.gradient_rule": "own_parts:Spy"}), plain)
    gradients, losses = own_parts.Spy.seen[-1]
    assert (gradients.shape, losses.shape) == ((2, len(plain["actor.weights"])), (2,))
    named = learner_of().assembly.actor.named
    assert [named(gradient)["head.task_bias"].any(1).tolist() for gradient in gradients] == [[1, 0], [0, 1]]


def test_weighing_the_losses_equals_combining_the_gradients_and_computes_no_per_task_gradients(monkeypatch):
    network = {"network.family": "own_parts:Net"}  # which needs no vmap of its own
    combined = state_after_a_round(network | {"sac.gradient_rule": "own_parts:FirstGradient"})
    monkeypatch.delattr(torch.func, "vmap")
    torch.testing.assert_close(state_after_a_round(network | {"sac.gradient_rule": "own_parts:FirstOnly"}), combined)
    assert not torch.allclose(state_after_a_round(network)["critics.weights"], combined["critics.weights"])


def test_a_rule_can_be_limited_to_the_actor():
    limited = state_after_a_round({"sac.gradient_rule": "own_parts:FirstOnly", "sac.gradient_rule_for": "actor"})
    plain = state_after_a_round({})
    assert torch.equal(limited["critics.weights"], plain["critics.weights"])
    assert not torch.equal(limited["actor.weights"], plain["actor.weights"])


@pytest.mark.parametrize("algorithm", ["sac", "a3c"])
def test_a_networks_auxiliary_loss_is_trained_in_actor_and_critics_of_different_classes(lab, algorithm):
    rates = {"sac": QUICK, "a3c": {"algorithm": "a3c", "a3c.learning_rate": 0.05}}[algorithm]
    own = {"network.family": "own_parts:Net", "network.kwargs": {"how": "auxiliary"}, "network.critic_family": "mlp"}
    lab.inline(SHORT | rates | own).finish()
    assert read_checkpoint(lab.final).snapshot.tensors["actor.pulled"] > 0.4
    assert_earns_its_score(lab.final)
    if algorithm == "sac":
        critics = {"network.critic_family": "own_parts:Net", "network.critic_kwargs": {"how": "auxiliary"}}
        assert lab.latest("actor_pulled") > 0.4
        lab.run = lab.folder / "critics"
        lab.inline(SHORT | rates | critics).finish()
        assert lab.latest("critic_pulled") > 0.4
        assert lab.latest("critic_auxiliary_loss") == pytest.approx(
            2 * (1 - lab.latest("critic_pulled")) ** 2, abs=1e-4
        )


def test_what_a_network_keeps_outside_its_state_dict_is_the_same_for_learner_and_workers(tmp_path):
    policy, learner = train(tmp_path, {"network.family": "own_parts:Net", "seed": 1, "train.total_steps": 20})
    learned = nets_of(learner, [0]).call(
        "actor", learner.assembly.features(ones := torch.ones(1, 2), ones, torch.tensor([0]))
    )
    assert torch.equal(policy.model.actor(ones, torch.tensor([0])), learned)


def objective(how):
    return {"sac.objective": "own_parts:Unsound", "sac.objective_kwargs": {"how": how}}


def network(how):
    return {"network.family": "own_parts:Net", "network.kwargs": {"how": how}}


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        (objective("reduces"), "critic_loss must return one value for each row"),
        (objective("detaches"), "critic_loss must depend on the critics"),
        (objective("counts"), "changes 'objective.count'"),
        (objective("appends"), "changes 'objective.seen'"),
        (objective("starts late"), "keeps its state in tensors that __init__ makes"),
        (objective("grows"), "their shapes and types stay"),
        (objective("shuffles"), "draws its random numbers from torch"),
        (objective("logs"), "logs 'updates'"),
        (objective("trains"), "has trainable weights"),
        (objective("raises"), "return 1 / 0"),
        ({"sac.objective": "own_parts:Cautious", "sac.objective_kwargs": {"x": 1}}, "unexpected keyword argument 'x'"),
        ({"sac.objective": "own_parts:Misnamed"}, "`policy_loss`, which nothing calls. Did you mean `actor_loss`?"),
        ({"sac.objective": "own_parts:HalfMisnamed"}, "Did you mean `critic_loss`?"),
        ({"sac.gradient_rule": "own_parts:Idle"}, "overrides nothing"),
        ({"log.sinks": {"own_parts:Mute": None}}, "Did you mean `write`?"),
        ({"sac.objective": "own_parts:Spy"}, "must be a subclass of mtsac.Objective"),
        ({"sac.objective": "nowhere:Loss"}, "No module named 'nowhere'"),
        ({"sac.gradient_rule": "own_parts:Unreduced"}, "combine must return one number for each weight"),
        ({"sac.gradient_rule": "own_parts:Spy", "algorithm": "a3c"}, "has no effect, since this run trains a3c"),
        ({"tasks": [{"suite": "own_parts:Net"}]}, "must be a subclass of mtsac.Suite"),
        ({"tasks": [{"suite": "own_parts:Targets", "name": "upp"}]}, "Did you mean 'up'"),
        (network("wide"), "must return shape (rows, 2)"),
        (network("counts"), "must not change its own state"),
        (network("noisy"), "same outputs for the same inputs"),
        (network("numpy"), "same function in every process"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_plug_in_that_breaks_a_rule_is_refused_at_the_start_with_the_rule(lab, settings, rule):
    assert rule in lab.inline(settings).finish(2).output
    assert not lab.metrics()


@pytest.mark.parametrize(
    "settings",
    [objective("counts"), network("noisy"), {"log.sinks": {"own_parts:Mute": None}}, {"sac.objective": "nowhere:Loss"}],
    ids=["in the dry run", "while building networks", "while opening sinks", "while importing"],
)
def test_the_folder_of_a_refused_run_can_be_used_for_another_config(lab, settings):
    lab.inline(settings).finish(2)
    lab.inline({"train.total_steps": 20}).finish()


def test_a_users_suite_brings_its_tasks_recipe_packages_and_final_scores(lab):
    config = toy_config(SHORT | {"tasks": [{"suite": "own_parts:Targets", "kwargs": {"size": 0.1}}]})
    config = mtsac.load_config(config, {"eval.final_scores": True})
    assert (config.task_names, config.sac.tau) == (("down", "up"), 0.2)
    result = mtsac.run(config, lab.run, inline=True)
    assert (result.official.tasks["up"].episodes, result.unseen.tasks["up"].episodes) == (7, 7)
    assert result.official.mean_return != result.unseen.mean_return
    assert read_checkpoint(lab.best).origin.packages.keys() == {"mtsac", "numpy"}
    assert "needs to import own_parts" in lab.call("collectors.evaluate", "--checkpoint", lab.run).finish(2).output
    lab.call("collectors.evaluate", "--checkpoint", lab.run, "--trust-imports", "--strict", "--episodes", 7).finish()
    assert toy_config({"tasks": [{"suite": "own_parts:Targets"}, toy("other")]}).sac.tau == 0.02


@pytest.fixture
def modules(lab, monkeypatch):
    files = {
        "method/__init__.py": "",
        "method/loss.py": "import scipy, mtsac\nfrom . import sizes\nclass Loss(mtsac.Objective): pass",
        "method/sizes.py": "def later():\n    import helper\nENTRY = 'registered:Task'",
        "method/unused.py": "",
        "helper.py": "",
        "registered.py": "",
    }
    (lab.folder / "method").mkdir()
    for name, text in files.items():
        (lab.folder / name).write_text(text)
    monkeypatch.syspath_prepend(lab.folder)
    return lab.folder


def test_the_hash_covers_the_users_own_imports_and_imports_nothing(modules):
    hashes = [code_hash("method.loss")]
    for name in ("method/loss.py", "method/sizes.py", "helper.py", "registered.py", "method/unused.py"):
        with (modules / name).open("a") as file:
            file.write("\nCHANGED = 1")
        hashes.append(code_hash("method.loss"))
    (modules / "helper.py").write_bytes(b"\r\nCHANGED = 1")  # as another system saves it
    assert len(set(hashes)) == 5
    assert hashes[-2] == hashes[-1] == code_hash("method.loss")
    assert "method" not in sys.modules


def test_commands_say_when_the_code_is_not_what_earned_the_score(lab, modules, caplog):
    path = write_toy_checkpoint(lab.folder / "file", toy_config({"sac.objective": "method.loss:Loss"}))
    assert lab.call("mtsac.inspect_checkpoint", path, "--json").json()["code_changes"] == []
    (modules / "helper.py").write_text("CHANGED = 1")
    words = "the code of 'method.loss' differs"
    assert words in lab.call("mtsac.inspect_checkpoint", path).finish().output
    scoring = ["collectors.evaluate", "--checkpoint", path, "--trust-imports"]
    assert f"The likely cause: {words}" in lab.call(*scoring).finish(1).output
    caplog.clear()
    mtsac.load_policy(path)
    assert words in caplog.text


SCRIPT = """
import json, os, sys, gymnasium, mtsac, toys

class InScript(toys.Target):
    def step(self, action):
        breakpoint()
        return super().step(action)

class Loss(mtsac.Objective):
    def target(self, nets, batch):
        breakpoint()
        return batch.reward

gymnasium.register("InScript-v0", InScript)
stops = set()
sys.breakpointhook = lambda: stops.add((sys._getframe(1).f_code.co_name, os.getpid()))
settings = json.loads(sys.argv[1])
for own in ({"tasks": [{"gym": "InScript-v0"}]}, {"sac.objective": "__main__:Loss"}):
    try:
        mtsac.run(mtsac.load_config(settings, own))
    except mtsac.InputError as error:
        print("refused:", error)
    settings |= own
result = mtsac.run(mtsac.load_config(settings), "run", inline=True)
assert stops == {("step", os.getpid()), ("target", os.getpid())}
assert not {"metaworld", "mujoco"} & sys.modules.keys()
print("scored", result.best.env_steps, os.listdir("runs"))
"""


def test_inline_takes_tasks_and_plug_ins_from_the_script_and_never_imports_meta_world(lab):
    output = lab.start(sys.executable, "-c", SCRIPT, json.dumps(toy_settings(SHORT))).finish().output
    assert "refused: task 'InScript-v0': 'InScript-v0' is registered only in this process" in output
    assert "or task named '__main__:...' lives only in this process" in output
    assert "scored 300 []" in output
