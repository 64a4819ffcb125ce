"""`policy.history`: the actor and replay build the same inputs, from what was executed, and within one episode."""

import itertools
import json

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

import mtsac
from collectors.collector import Collector
from helpers import fresh_snapshot, learner_of, toy, toy_config, train, work, write_toy_checkpoint
from loops import ARM
from mtsac.acting.policy import Policy
from mtsac.config.settling import settle
from mtsac.envs.pool import EnvPool
from mtsac.records.experience import LeadIn, Trajectories, Trajectory
from mtsac.replay.batches import inputs_at
from mtsac.replay.links import inputs_of
from mtsac.store.checkpoint import read_checkpoint

DRIFT = {"name": "a", "gym": "hardware_tasks:Drift-v0"}
DRIFT_BATCH = {"name": "a", "vector": "gymnasium:make_vec", "kwargs": {"id": "hardware_tasks:Drift-v0", "num_envs": 3}}
RECALL = {"tasks": [{"gym": "hardware_tasks:Recall-v0"}], "train.total_steps": 700, "train.updates_per_step": 0.6}
RECALL |= {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2, "train.compile": False}


def stored_inputs(replay, which="at"):
    places = torch.arange(int(replay.sizes[0]))
    slots = places if which == "at" else replay.tensors["ahead"][0, places].long()
    return inputs_at(replay.tensors, 0 * places, slots, replay._spec, standardise=False).numpy()


def expected_inputs(episode, step, history):
    """Work out the inputs of an episode whose observations are [episode, step²] and whose actions are step / 100."""
    steps = np.maximum(step - np.arange(history), 0)
    changes = [[0, newer**2 - older**2] for newer, older in itertools.pairwise(steps)]
    actions = [(step - lag) / 100 if step >= lag else 0 for lag in range(1, history)]
    return [episode, step**2, *np.ravel(changes), *actions]


@pytest.mark.parametrize(("n_step", "history", "longest_slice"), [(1, 2, 9), (3, 4, 9), (2, 5, 2)])
def test_every_row_keeps_its_history_through_slices_evictions_pins_and_resumes(n_step, history, longest_slice):
    settings = {"tasks": [toy("a")], "sac.replay_size": 40, "sac.n_step": n_step, "policy.history": history}
    replay, rng = learner_of(settings).replay, np.random.default_rng(0)
    episodes, steps_done = [0, 1], [0, 0]  # two episodes run side by side
    for chunk in range(300):
        pieces = []
        for slot in range(2):
            if rng.random() < 0.3 or steps_done[slot] > 80:
                episodes[slot], steps_done[slot] = max(episodes) + 1, 0
            first, count = steps_done[slot], int(rng.integers(1, longest_slice + 1))
            steps = np.arange(first + count + 1)
            features, actions = np.c_[0 * steps + episodes[slot], steps**2].astype("f"), np.c_[steps / 100].astype("f")
            lead = slice(max(first - history + 1, 0), first)
            extras = {"demonstrated": rng.random(count) < 0.02, "lead_in": LeadIn(features[lead], actions[lead])}
            pieces.append(Trajectory(0, features[first:], actions[first:-1], np.zeros(count, "f"), False, **extras))
            steps_done[slot] += count
        replay.add(Trajectories.join(pieces))
        if chunk == 150:
            replay.forget(0, only_relabelled=True)
        if chunk % 37 == 0:
            saved, replay = replay.state(), learner_of(settings).replay
            replay.restore(saved)
        for inputs in np.concatenate([stored_inputs(replay), stored_inputs(replay, "ahead")]):
            assert inputs.tolist() == pytest.approx(expected_inputs(inputs[0], inputs[1] ** 0.5, history))
    assert replay.rings[0].state()["pinned"].sum() >= 3


@pytest.mark.parametrize("task", [DRIFT, DRIFT_BATCH], ids=["single", "batch"])
@pytest.mark.parametrize("repeat", [1, 2])
def test_replay_has_the_inputs_that_the_actor_had_with_the_executed_actions(monkeypatch, task, repeat):
    monkeypatch.setattr("mtsac.settings.schema.SLICE_STEPS", 4)
    settings = {"tasks": [task], "policy.history": 3, "policy.action_repeat": repeat}
    config = settle(toy_config(settings)).config
    policy, replay, asked = Policy(fresh_snapshot(config)), learner_of(settings).replay, []
    usual = policy.outputs
    policy.outputs = lambda inputs, tasks: asked.extend(inputs) or usual(inputs, tasks)
    collector = Collector(config, EnvPool(config), lambda: None)
    for seed in range(12):
        chunk = collector(work((0,), seed), policy).trajectories
        replay.add(chunk)
    stored, asked = stored_inputs(replay), np.array(asked)
    assert len(stored) > 20 and sum(chunk.lead_lengths)
    for row in stored:
        assert np.abs(asked - row).max(1).min() < 1e-6
    assert np.abs(asked - inputs_of(chunk, policy.spec)[0]).max(1).min() < 1e-6
    if repeat == 1:  # the correction, scaled
        assert (stored[:, 6] == 0.5).any() and (stored[:, 7] == 0.5).any()


def test_history_adds_one_index_to_a_row_of_replay(tmp_path):
    sizes = []
    for history in (1, 8):
        settings = {
            "tasks": [DRIFT | {"kwargs": {"helped": False}}],
            "policy.history": history,
            "train.total_steps": 600,
            "train.compile": False,
        }
        _, learner = train(tmp_path, settings | {"train.warmup_steps": 590})
        sizes.append(sum(array.nbytes for array in learner.replay.rings[0].state().values()))
    assert sizes[0] < sizes[1] < 1.01 * sizes[0]


@pytest.mark.parametrize(("history", "remembers"), [(3, True), (2, False)])
def test_a_policy_learns_to_act_on_what_it_saw_earlier(tmp_path, history, remembers):
    policy, _ = train(tmp_path, RECALL | {"policy.history": history})
    misses = []
    for cue in (-0.6, 0.6):
        act = policy.episode()
        act([cue, 0])
        # With a history of 2 it could write the cue into its own action, so those are replaced.
        act([0, 1 / 3], executed=[0])
        misses.append(abs(act([0, 2 / 3], executed=[0])[0] - cue))
    assert (max(misses) < 0.3) == remembers


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    config = toy_config({"tasks": [DRIFT], "policy.history": 3})
    return write_toy_checkpoint(tmp_path_factory.mktemp("history") / "policy.safetensors", config)


def play(act, steps=6, executed=lambda step, action: None):
    env, actions, last = gymnasium.make(DRIFT["gym"]), [], None
    observation, _ = env.reset(seed=0)
    for step in range(steps):
        actions.append(act(observation, last))
        last = executed(step, actions[-1])
        observation = env.step(actions[-1])[0]
    return np.array(actions)


def takeover(step, action):
    return np.float32([3.5]) if step == 1 else action


def test_a_takeover_changes_only_the_actions_whose_history_has_it(checkpoint):
    policy = mtsac.load_policy(checkpoint)
    alone, helped = (play(policy.episode(), executed=lambda step, _, x=x: [x if step == 1 else 1]) for x in (1, 3.5))
    assert (alone != helped)[:, 0].tolist() == [False, False, True, True, False, False]


def test_a_batch_acts_as_single_episodes_do_and_forgets_at_a_start(checkpoint):
    policy = mtsac.load_policy(checkpoint)
    act, expected = policy.batch(["a"] * 2), play(policy.episode(), executed=takeover)
    for _ in range(2):
        found = play(
            lambda seen, last: act([seen] * 2, [last is None] * 2, None if last is None else np.array([last] * 2))[1],
            executed=takeover,
        )
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_export_takes_its_history_as_further_inputs(lab, checkpoint):
    lab.call("mtsac.export", checkpoint, lab.folder / "policy.onnx").finish()
    session = onnxruntime.InferenceSession(lab.folder / "policy.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["how_to_fill"]).keys() == {"history", "executed"}
    (size,) = (tensor.shape[1] for tensor in session.get_inputs() if tensor.name == "history")
    state = {"history": np.zeros((1, size), "f"), "task": np.array([0])}

    def act(seen, last):
        state["executed"] = np.float32([[9] if last is None else last])
        action, state["history"] = session.run(None, state | {f"observation/{key}": seen[key][None] for key in seen})
        return action[0]

    expected = play(mtsac.load_policy(checkpoint).episode(), executed=takeover)
    np.testing.assert_allclose(play(act, executed=takeover), expected, atol=1e-5)


def test_the_default_is_4_for_hardware_and_the_checkpoints_under_init_from(lab, checkpoint):
    for task, history in ((ARM, 4), (DRIFT | {"instances": 1}, 4), (DRIFT, 1)):
        assert mtsac.load_config({"tasks": [task]}).policy.history == history
    settings = {"tasks": [DRIFT], "train.total_steps": 30, "train.compile": False}
    lab.inline(settings, "--init-from", checkpoint).finish()
    assert read_checkpoint(lab.final).config.policy.history == 3
    refused = lab.inline(settings | {"policy.history": 2}, "--init-from", checkpoint, run=lab.folder / "other")
    assert "policy.history is 3 there and 2 here" in refused.finish(2).output


def test_rows_from_hindsight_have_a_history_with_their_own_goal(tmp_path):
    settings = {"tasks": [toy("a", "Reach")], "policy.history": 3, "train.total_steps": 200, "train.compile": False}
    _, learner = train(tmp_path, settings)
    inputs = stored_inputs(learner.replay)[learner.replay.rings[0].state()["relabelled"]]
    columns = {field.name: field.columns for field in learner.replay._spec.inputs.actor}
    for lag in (1, 2):
        assert np.abs(inputs[:, columns[f"desired_goal change {lag} ago"]]).max() < 1e-6
        assert np.abs(inputs[:, columns[f"achieved_goal change {lag} ago"]]).max() > 1e-3


def test_a3c_learns_with_a_history(lab):
    settings = {"tasks": RECALL["tasks"], "algorithm": "a3c", "policy.history": 3, "a3c.learning_rate": 1e-2}
    lab.inline(settings | {"train.total_steps": 1500, "eval.episodes": 10}).finish()
    assert read_checkpoint(lab.best).evaluation.mean_return > 0.7  # a policy that ignores the cue earns 0.4
