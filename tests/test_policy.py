import numpy as np
import pytest

import mtsac
from helpers import fresh_snapshot, toy, toy_config, write_toy_checkpoint
from mtsac.acting.actor import PolicyActor
from mtsac.acting.inheritance import check_inheritable, inherit, matched_tasks
from mtsac.acting.model import Model
from mtsac.acting.policy import Policy
from mtsac.records.snapshot import take_snapshot


def test_a_snapshot_does_not_move_with_the_live_weights():
    spec = fresh_snapshot(toy_config()).spec
    model = Model(spec)
    snapshot = take_snapshot(0, spec, model.tensors())
    model.actor.head.task_bias.data += 1
    assert Policy(snapshot).digest == snapshot.digest != take_snapshot(0, spec, model.tensors()).digest


@pytest.mark.parametrize(
    "change",
    [
        {"policy.action_repeat": 2},
        {"policy.normalize": False},
        {"network.layer_norm": False},
        {"tasks": [toy("right"), toy("left")]},
        {"tasks": [toy("left", high=2.0), toy("right")]},
    ],
)
def test_whatever_changes_behaviour_is_under_the_digest(change):
    assert fresh_snapshot(toy_config(change)).digest != fresh_snapshot(toy_config()).digest


def test_a_policy_hashes_what_it_has_loaded():
    policy = Policy(snapshot := fresh_snapshot(toy_config()))
    policy.model.task_mean += 1
    assert policy.digest != snapshot.digest


def test_act_holds_its_action_and_starts_each_episode_afresh():
    policy = Policy(fresh_snapshot(mtsac.load_config({"tasks": ["reach-v3"]})))
    observations = np.random.default_rng(0).normal(size=(9, 39))
    first, second = ([act(seen).tolist() for seen in observations] for act in map(policy.episode, ["reach-v3"] * 2))
    assert first == second == [first[0]] * 4 + [first[4]] * 4 + [first[8]]
    assert first[0] != first[4] != first[8]
    assert policy.episode("reach-v3")(observations[0]).dtype == np.float32


def test_motion_features_by_hand():
    actor = PolicyActor(Policy(fresh_snapshot(mtsac.load_config({"tasks": ["reach-v3"]}))), [0])
    observation = np.arange(39.0)
    actor.act([observation])
    assert actor.features[0].tolist() == [*range(18), *[0] * 18, 36, 37, 38, 4, 4, 4, 32, 32, 32]
    observation += 2  # in place, as some environments do
    for _ in range(4):
        actor.act([observation])
    assert actor.features[0, 18:36].tolist() == [2] * 18


def test_load_policy_names_what_is_wrong(tmp_path):
    policy = mtsac.load_policy(write_toy_checkpoint(tmp_path / "best.safetensors"))
    assert (policy.tasks, policy.version) == (("left", "right"), 7)
    with pytest.raises(mtsac.InputError, match="Did you mean 'left'"):
        policy.episode("lift")
    with pytest.raises(ValueError, match=r"shape \(2,\), not \(3,\)"):
        policy.episode("left")(np.zeros(3))


@pytest.mark.parametrize(
    ("tasks", "words"),
    [
        ([toy("a"), toy("b", "Pick")], "'a' and 'b' do not fit"),
        ([toy("a", "Odd", part="observations")], "'a': Text observations"),
        ([toy("a", "Odd", part="actions")], "'a': actions in Text"),
        ([{"gym": "Nothing-v0"}], "'Nothing-v0': cannot make it"),
    ],
)
def test_tasks_that_do_not_fit_are_refused_by_name(tasks, words):
    with pytest.raises(mtsac.InputError, match=words):
        fresh_snapshot(toy_config({"tasks": tasks}))


def test_a_saved_policy_is_inherited_by_task_name():
    parent = fresh_snapshot(toy_config(), seed=1)
    fresh = fresh_snapshot(toy_config({"tasks": [toy("new"), toy("right"), toy("left")]}), seed=2)
    child = Policy(
        take_snapshot(
            0,
            fresh.spec,
            inherit(parent.tensors, fresh.tensors, matched_tasks(parent.spec, fresh.spec, {"new": "left"})),
        )
    )
    for task, source in (("left", "left"), ("right", "right"), ("new", "left")):
        assert child.episode(task)(np.ones(2)) == Policy(parent).episode(source)(np.ones(2))
    with pytest.raises(mtsac.InputError, match=r"network\.hidden"):
        check_inheritable(parent.spec, fresh_snapshot(toy_config({"network.hidden": [8]})).spec, "file")
