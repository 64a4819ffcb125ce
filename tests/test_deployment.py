"""Using a saved policy: in a batch, exported, recorded, and on other tasks."""

import copy
import json
import pickle

import gymnasium
import minari
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch
from msgspec.structs import replace

import mtsac
from helpers import (
    SMALL_FILES,
    contents,
    fresh_snapshot,
    learner_of,
    nets_of,
    toy,
    toy_config,
    write_toy_checkpoint,
)
from mtsac.acting.policy import Policy
from mtsac.extensions.catalog import BUILT_IN
from mtsac.records.scores import SEED_STRIDE
from mtsac.records.snapshot import take_snapshot
from mtsac.settings import keys
from mtsac.store.checkpoint import read_checkpoint, write_checkpoint

ARM = {"tasks": ["reach-v3", "push-v3"]}
TWO_RANGES = {"tasks": [toy("left"), toy("right", low=1.0, high=11.0)]}
DISCRETE = {"algorithm": "a3c", "tasks": [toy(name, "Pick", shape=[2, 2], dtype="uint8") for name in ("left", "right")]}


def lively(settings):
    """A snapshot whose actions and statistics are far from their first values."""
    snapshot, rng = fresh_snapshot(toy_config(settings)), np.random.default_rng(0)
    tensors = {
        name: (array + 0.2 * rng.normal(size=array.shape)).astype("f") for name, array in snapshot.tensors.items()
    }
    return take_snapshot(0, snapshot.spec, tensors)


def saved(lab, settings):
    path = write_toy_checkpoint(lab.folder / "file", toy_config(settings))
    write_checkpoint(path, replace(read_checkpoint(path), snapshot=lively(settings), evaluation=None))
    return path


@pytest.mark.parametrize(
    "settings", [ARM, TWO_RANGES | {"network.family": "mlp", "network.layer_norm": False}, DISCRETE]
)
def test_acting_in_numpy_agrees_with_torch(settings):
    snapshot = lively(settings | {"network.hidden": [16, 8]})
    features = 3 * np.random.default_rng(0).normal(size=(6, snapshot.spec.feature_size)).astype("f")
    policy, tasks = Policy(snapshot), [0, 1] * 3
    together, alone = policy.outputs(features, tasks), policy.outputs(features[1:2], [1])
    assert "model" not in vars(policy)
    np.testing.assert_allclose(together, policy.model.in_numpy(features, tasks), atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(alone, together[1:2], atol=1e-4, rtol=1e-4)


def test_a_policy_can_be_copied_and_pickled():
    policy = Policy(lively(TWO_RANGES))
    for other in (copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        assert (other.digest, other.episode("right")([1, 2])) == (policy.digest, policy.episode("right")([1, 2]))


def test_a_batch_acts_as_its_episodes_would_alone_and_starts_each_afresh():
    policy, tasks = Policy(lively(ARM)), ["push-v3", "reach-v3"] * 7
    act, alone = policy.batch(tasks), [policy.episode(task) for task in tasks]
    for step, observations in enumerate(np.random.default_rng(0).normal(size=(12, 14, 39))):
        starts = (np.arange(14) == 1) & (step == 6)
        alone = [policy.episode(task) if start else one for task, start, one in zip(tasks, starts, alone, strict=True)]
        np.testing.assert_allclose(
            act(observations, starts), [one(row) for one, row in zip(alone, observations, strict=True)], atol=1e-4
        )


def test_stochastic_actions_drive_a_vector_environment_and_follow_their_seed():
    policy, envs = Policy(lively(TWO_RANGES)), gymnasium.make_vec("toys:Target-v0", 3, "sync", low=1.0, high=11.0)
    observations = np.ones((3, 2))
    first, again, other = (policy.batch(["right"] * 3, stochastic=True, seed=seed)(observations) for seed in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()
    assert len(set(first.flat)) == 3
    envs.reset(seed=0)
    assert envs.step(first)[1].shape == (3,)


@pytest.mark.parametrize(
    "settings",
    [*(TWO_RANGES | {"network.family": family} for family in BUILT_IN["network"]), ARM, DISCRETE],
    ids=[*BUILT_IN["network"], "motion", "discrete"],
)
def test_an_onnx_file_acts_as_the_policy_does(lab, settings):
    policy = mtsac.load_policy(path := saved(lab, settings))
    lab.call("mtsac.export", path, "policy.onnx").finish()
    session = onnxruntime.InferenceSession((lab.folder / "policy.onnx").read_bytes())
    facts = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
    assert (facts["tasks"], facts["digest"]) == (list(policy.tasks), policy.digest)

    rows, shape = 70, facts["observation_shapes"][0]
    previous, current = (
        np.random.default_rng(0).uniform(0, 255 if settings is DISCRETE else 1, (2, rows, *shape)).astype("f")
    )
    task = np.arange(rows) % 2
    act = policy.batch([policy.tasks[index] for index in task])
    for _ in range(facts["action_repeat"]):
        act(previous)
    given = {"observation": current.reshape(rows, -1), "task": task, "previous": previous.reshape(rows, -1)}
    names = [one.name for one in session.get_inputs()]
    assert ("previous" in names) == (settings is ARM)
    expected = act(current).reshape(rows, -1)
    for count in (1, rows):
        (action,) = session.run(["action"], {name: given[name][:count] for name in names})
        np.testing.assert_allclose(action, expected[:count], atol=1e-3)


def test_a_suffix_gets_the_format_that_it_promises_or_a_refusal(lab):
    tensors = read_checkpoint(path := saved(lab, {})).snapshot.tensors
    readers = {"a.safetensors": safetensors.numpy.load_file, "a.NPZ": np.load, "a.pt": torch.load}
    for name, read in readers.items():
        lab.call("mtsac.export", path, name).finish()
        np.testing.assert_array_equal(read(lab.folder / name)["task_mean"], tensors["task_mean"])
    for name in ("a.json", "a.tflite", "a.pt.gz"):
        assert "cannot write" in lab.call("mtsac.export", path, name).finish(2).output
        assert not (lab.folder / name).exists()


@pytest.mark.libraries
def test_minari_loads_what_was_recorded(lab, monkeypatch):
    policy = mtsac.load_policy(path := saved(lab, {"tasks": [toy("a", flag="success"), toy("b / c", length=4)]}))
    monkeypatch.setenv("MINARI_DATASETS_PATH", "")
    for out, noise in (("clean", 0), ("noisy", 0.1)):
        command = ["collectors.record", "--checkpoint", path, "--episodes", 5, "--out", out, "--trust-imports"]
        lab.call(*command, "--noise", noise).finish()
        assert "exists" in lab.call(*command).finish(2).output
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(lab.folder / out))
        datasets = [minari.load_dataset(name) for name in sorted(minari.list_local_datasets())]
        assert [(one.storage.metadata["task"], one.total_steps) for one in datasets] == [("a", 50), ("b / c", 20)]
        assert datasets[0].storage.metadata["policy_digest"] == policy.digest
        episodes, env = list(datasets[0].iterate_episodes()), datasets[0].recover_environment()
        seed = datasets[0].storage.metadata["start_seed"] * SEED_STRIDE % 2**31
        assert env.reset(seed=seed)[0].tolist() == episodes[0].observations[0].tolist()
        assert episodes[0].truncations.tolist() == [False] * 9 + [True]
        gaps = [
            action - policy.episode("a")(seen)
            for one in episodes
            for seen, action in zip(one.observations, one.actions, strict=False)
        ]
        assert np.std(gaps) == pytest.approx(noise, rel=0.4)


@pytest.mark.libraries
def test_clips_and_datasets_are_written_whole_or_not_at_all(lab):
    path = saved(lab, {"tasks": [{"name": "swing", "gym": "Pendulum-v1"}], "eval.episodes": 1, "eval.max_steps": 40})
    filming = (
        "collectors.evaluate",
        "--checkpoint",
        path,
        "--video",
        "out-12:30",
    )  # which ffmpeg would take for a protocol
    lab.call(*filming).finish()
    before = contents(lab.folder / "out-12:30")
    for command in (filming, ("collectors.record", "--checkpoint", path, "--episodes", 9, "--out", "out-12:30")):
        errors = lab.python(*command, prefix=SMALL_FILES).finish(1).output.partition("error: ")[2]
        assert (errors.count("\n"), "cannot write" in errors, contents(lab.folder / "out-12:30")) == (1, True, before)


@pytest.mark.parametrize("members", [2, 3])
def test_a_vector_environments_tuples_are_taken_part_by_part(members):
    policy = Policy(lively({"tasks": [toy("a", "Pairs")]}))
    batch = gymnasium.make_vec("toys:Pairs-v0", members, "sync").reset(seed=0)[0]
    alone = [policy.episode("a")(one) for one in zip(*batch, strict=True)]
    for observations in (batch, list(zip(*batch, strict=True)), tuple(zip(*batch, strict=True))):
        np.testing.assert_allclose(policy.batch(["a"] * members)(observations), alone, atol=1e-5)


def scores(lab, path, *tasks):
    options = [word for task in tasks for word in ("--task", task)]
    return lab.call("collectors.evaluate", "--checkpoint", path, "--trust-imports", "--json", *options)


def test_evaluate_takes_a_subset_changed_tasks_and_tasks_that_the_policy_never_saw(lab):
    lab.inline({"train.total_steps": 200}).finish()
    whole, subset = scores(lab, lab.run).json(), scores(lab, lab.run, "right").json()
    assert (subset["tasks"], subset["repeats_record"]) == ({"right": whole["tasks"]["right"]}, True)

    limit = "wrappers: [{class: 'gymnasium.wrappers:TimeLimit', kwargs: {max_episode_steps: 1}}]"
    new = "{name: new, gym: 'toys:Target-v0', as: left, kwargs: {goal: -0.5}}"
    changed = scores(
        lab, lab.run, "{name: right, kwargs: {goal: 9}}", f"{{name: brief, as: left, {limit}}}", new
    ).json()
    returns = {name: task["return"] for name, task in changed["tasks"].items()}
    assert (returns["right"] < -50, 0 < returns["brief"] < 1, changed["repeats_record"]) == (True, True, None)
    assert returns["new"] == whole["tasks"]["left"]["return"]

    assert "say which one acts in it" in scores(lab, lab.run, "up").finish(2).output
    assert "spaces of task 'left'" in scores(lab, lab.run, "{name: left, kwargs: {shape: [3]}}").finish(2).output


def test_a_wrapped_meta_world_task_keeps_its_recipe_and_goals_and_another_can_be_acted_as_it(lab):
    clip = {"class": "gymnasium.wrappers:ClipReward", "kwargs": {"min_reward": -1000, "max_reward": 1000}}
    settings = {"tasks": [{"name": "reach-v3", "wrappers": [clip]}], "eval.max_steps": 8}
    assert toy_config(settings).policy.features == "motion"
    path = saved(lab, settings)
    wrapped, bare = (
        scores(lab, path, task).json()["return"] for task in ("reach-v3", "{name: reach-v3, wrappers: []}")
    )
    assert wrapped == bare
    assert list(scores(lab, path, "{name: reach-wall-v3, as: reach-v3}").json()["tasks"]) == ["reach-wall-v3"]


def test_a_new_run_can_take_critics_and_name_the_task_that_a_new_one_starts_as(lab):
    lab.inline({"train.total_steps": 300}).finish()
    settings = {"tasks": [toy("fresh"), toy("new"), toy("left")], "train.init_tasks": {"new": "right"}}
    settings |= {"train.init_critics": True, "train.total_steps": 20}  # and so no update
    assert "needs a run folder" in lab.inline(settings, "--init-from", lab.best, run="child").finish(2).output
    assert "stands still" not in lab.inline(settings, "--init-from", lab.run, run="child").finish().output

    def values(run, tasks):
        learner = learner_of(keys.flatten(read_checkpoint(run / lab.final.name).config))
        learner.restore(np.load(max(run.glob("resume/state-*"))))
        nets = nets_of(learner, tasks)
        return nets.q(torch.ones(2, 2), torch.ones(2, 1)).tolist(), nets.temperature[tasks].tolist()

    assert values(lab.folder / "child", [2, 1]) == values(lab.run, [0, 1]) != values(lab.folder / "child", [2, 0])
