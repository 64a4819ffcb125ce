"""Dict, Tuple, MultiDiscrete and MultiBinary actions go in and come out in the task's own structure."""

import gymnasium
import minari
import numpy as np
import onnxruntime
import pytest
import torch

import mtsac
from collectors.client import CollectorClient
from hardware_tasks import ACTION_SPACES, Switchboard, best_action, miss
from helpers import break_bootstrapping, learner_of, nets_of, toy_config, train, write_toy_checkpoint
from loops import OWN, kept, started
from mtsac.errors import InputError
from mtsac.store.checkpoint import read_checkpoint

ID = "hardware_tasks:Switchboard-v0"
QUICK = {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2, "train.updates_per_step": 0.5}
QUICK |= {"train.total_steps": 900, "train.compile": False, "sac.initial_temperature": 0.02, "network.hidden": [32]}
DECLARED = {"move": {"shape": [2], "low": 0, "high": 4}, "grip": {"choices": 4}}
EXTERNAL = {"name": "arm", "external": {"observation": {"shape": [2]}, "action": DECLARED, "max_steps": 2}}


def task(kind="dict", **kwargs):
    return {"name": "a", "gym": ID, "kwargs": {"kind": kind, **kwargs}}


def largest_miss(policy, kind):
    return max(miss(kind, policy.episode()([side, 0]), best_action(kind, side)) for side in (0, 1))


@pytest.mark.parametrize("kind", ACTION_SPACES)
def test_choices_are_learned_as_choices(tmp_path, kind):
    policy, _ = train(tmp_path, QUICK | {"tasks": [task(kind)]})
    assert largest_miss(policy, kind) < 0.1


@pytest.mark.slow
def test_they_are_not_learned_without_bootstrapping(tmp_path, monkeypatch):
    break_bootstrapping(monkeypatch)
    policy, _ = train(tmp_path, QUICK | {"tasks": [task("multi_binary")]})
    assert largest_miss(policy, "multi_binary") > 0.1


def test_the_gradient_of_a_choice_is_that_of_the_expected_value():
    learner = learner_of({"tasks": [task()]})
    nets, features = nets_of(learner, [0]), torch.ones(1, 2)
    logits = torch.tensor([[0.3, -1.0, 0.5, 0.1, 0.2, 0.0, 0.0]], requires_grad=True)
    sampled, _ = learner.assembly.head.sample(logits, torch.tensor([[0.1, 2.0, -1.0, 0.5, 0.5]]))
    each_option = torch.cat([torch.eye(3), sampled.detach()[:, 3:].expand(3, -1)], 1)
    values = nets.q(features.expand(3, -1), each_option, torch.zeros(3, dtype=torch.long)).mean(0)
    (expected,) = torch.autograd.grad((logits[0, :3].softmax(0) * values).sum(), logits)
    (found,) = torch.autograd.grad(nets.q(features, sampled).mean(), logits)
    assert expected.abs().max() > 1e-5
    torch.testing.assert_close(found[:, :3], expected[:, :3], atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize("kind", ["dict", "tuple", "multi_binary"])
@pytest.mark.parametrize("source", ["single", "batch"])
def test_a_correction_reaches_replay_as_its_options_and_numbers(tmp_path, kind, source):
    entry = task(kind, helped=True)
    if source == "batch":
        entry = {"name": "a", "vector": "gymnasium:make_vec", "kwargs": entry["kwargs"] | {"id": ID, "num_envs": 3}}
    policy, learner = train(tmp_path, {"tasks": [entry], "train.total_steps": 120, "train.compile": False})
    ring = learner.replay.rings[0].state()
    assert ring["demonstration"].sum() > 30
    for seen, step in zip(ring["numbers"][ring["demonstration"]], ring["steps"][ring["demonstration"]], strict=True):
        assert miss(kind, policy.to_env(0, step[:-2]), best_action(kind, int(seen[0]))) < 1e-6


@pytest.mark.parametrize("kind", ACTION_SPACES)
def test_a_batch_and_an_export_act_as_an_episode_does(lab, kind):
    config = toy_config({"tasks": [task(kind)], "policy.history": 2})
    policy = mtsac.load_policy(write_toy_checkpoint(lab.folder / "p.safetensors", config))
    observations = np.float32([[0, 0], [1, 5], [-3, 2]])
    space = gymnasium.vector.utils.batch_space(ACTION_SPACES[kind](), 3)
    batch = policy.batch(["a"] * 3)(observations)
    assert space.contains(batch)
    tree = policy.spec.spaces.action_tree
    expected = np.array([tree.flatten(policy.episode()(row)) for row in observations])
    np.testing.assert_allclose(tree.flatten(batch, 3), expected, atol=1e-5)
    if kind in ("dict", "multi_discrete"):
        lab.call("mtsac.export", lab.folder / "p.safetensors", lab.folder / "p.onnx").finish()
        session = onnxruntime.InferenceSession(lab.folder / "p.onnx")
        types = {"tensor(int64)": int, "tensor(float)": "f"}
        feed = {port.name: np.zeros((3, *port.shape[1:]), types[port.type]) for port in session.get_inputs()}
        names = ["action/grip", "action/move"] if kind == "dict" else ["action"]
        np.testing.assert_allclose(
            np.hstack(session.run(names, feed | {"observation": observations})), expected, atol=1e-5
        )


def test_a_loop_gives_and_gets_parts_and_its_episodes_teach_another_run(lab):
    trainer = started(lab, OWN | {"tasks": [EXTERNAL], "train.total_steps": 2, "eval.episodes": 0})
    with CollectorClient(lab.run) as client:
        for episode in client.episodes(demonstrations=20):
            side = episode.assignment.used_at * 1e6 % 2 > 1
            action = episode.act([side, 0])
            assert action["grip"] in range(4) and type(action["grip"]) is int and action["move"].shape == (2,)
            with pytest.raises(ValueError, match="part 'grip' must be a whole number from 0 to 3"):
                episode.correct({"move": [1, 1], "grip": 0.5})
            with pytest.raises(ValueError, match="a dict with the parts grip, move"):
                episode.correct({"grip": 1})
            episode.correct(best_action("dict", side))
            episode.end([side, 2], terminated=True, success=True)
    trainer.finish()
    for episode in (next(mtsac.read_episodes(lab.run)), kept(lab.run)[0]):
        assert (
            miss(
                "dict",
                {key: rows[0] for key, rows in episode.actions.items()},
                best_action("dict", episode.observations[0, 0]),
            )
            == 0
        )
    cloning = {"algorithm": "imitation", "demonstrations": [str(lab.run)], "train.total_steps": 0, "eval.episodes": 0}
    cloning |= {
        "tasks": [EXTERNAL],
        "train.offline_updates": 200,
        "sac.actor_learning_rate": 2e-2,
        "train.compile": False,
    }
    assert (
        largest_miss(mtsac.load_policy(mtsac.run(mtsac.load_config(cloning), lab.folder / "b").run_dir), "dict") < 0.1
    )


@pytest.mark.parametrize("kind", ["tuple", "multi_binary"])
def test_hardware_gets_its_own_kind_of_action(lab, kind):
    lab.train(OWN | {"tasks": [task(kind) | {"instances": 1}], "train.total_steps": 6}).finish()
    assert read_checkpoint(lab.best).evaluation.void == 0


def test_a_recorded_dataset_has_the_tasks_actions_and_can_be_read_back(lab):
    write_toy_checkpoint(lab.folder / "p.safetensors", toy_config({"tasks": [task("tuple")]}))
    options = "--episodes", 3, "--noise", 0.1, "--out", "data", "--trust-imports"
    lab.call("collectors.record", "--checkpoint", "p.safetensors", *options).finish()
    grip, move = minari.MinariDataset(lab.folder / "data/a_/mtsac-v0/data")[0].actions
    assert Switchboard("tuple").action_space.contains((grip[0], move[0]))
    settings = {
        "tasks": [task("tuple")],
        "demonstrations": ["data"],
        "train.total_steps": 2,
        "train.offline_updates": 2,
    }
    assert "3 demonstrations" in lab.inline(settings).finish().output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tasks": [task(), task("tuple") | {"name": "b"}]}, "do not fit together"),
        ({"tasks": [task()], "algorithm": "td3"}, "which td3 cannot take"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        learner_of(settings)
