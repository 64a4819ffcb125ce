import shutil
import tracemalloc

import dataset_files
import gymnasium
import minari
import numpy as np
import pytest
import torch
from minari.data_collector import EpisodeBuffer

import mtsac
from helpers import TESTS, assert_earns_its_score, drawn, stored_rows, toy, toy_settings, train
from mtsac.store.checkpoint import read_checkpoint
from toys import Reach

DATASETS = TESTS / "data" / "datasets"
CORRIDOR = toy("corridor", "Corridor")


def played(seed=0, idle=0, act=None, **kwargs):
    env = gymnasium.make("toys:Corridor-v0", max_episode_steps=16 + idle, **kwargs)
    seen, actions, rewards, over = [env.reset(seed=seed)[0]], [], [], False
    while not over:
        actions.append(np.zeros(2) if len(actions) < idle else env.unwrapped.expert() if act is None else act)
        observation, reward, ended, cut, info = env.step(actions[-1])
        seen, rewards, over = [*seen, observation], [*rewards, reward], ended or cut
    parts = {f"observations/{name}": np.array([one[name] for one in seen]) for name in ("place", "side")}
    return parts | {"actions": np.array(actions), "rewards": rewards, "terminated": ended, "success": info["success"]}


def saved(folder, *episodes):
    return str(dataset_files.as_npz(folder, episodes))


def read(sources, settings=None):
    return dataset_files.read(sources, toy_settings({"tasks": [CORRIDOR]} | (settings or {})))


def as_lists(chunk):
    return chunk.numbers.tolist(), chunk.actions.tolist(), chunk.rewards.tolist(), chunk.terminated, chunk.solved


def test_a_task_that_chance_does_not_solve_is_learned_on_the_defaults_beside_one_without_any(lab):
    episodes = [*map(played, range(6)), played(act=np.float32([-2, 0]))]
    settings = {"tasks": [CORRIDOR, toy("dense", flag="success")], "train.total_steps": 400, "network.hidden": [32, 32]}
    settings |= {"network.critic_hidden": [64, 64]}
    settings |= {"eval.final_scores": False, "train.compile": False, "log.tensorboard": False}
    sources = [{"path": saved(lab.folder / "demos", *episodes), "task": "corridor"}]
    shown = mtsac.run(mtsac.load_config(settings, {"demonstrations": sources}), lab.run, inline=True)
    alone = mtsac.run(mtsac.load_config(settings), lab.folder / "alone", inline=True)
    assert (shown.best.tasks["corridor"].success, alone.best.tasks["corridor"].success) == (1, 0)
    assert_earns_its_score(lab.best)
    (given,) = read_checkpoint(lab.best).origin.given
    assert (given.episodes, given.steps) == (7, sum(len(one["actions"]) for one in episodes))
    assert f"7 demonstrations of {given.steps} steps" in lab.call("mtsac.inspect_checkpoint", lab.run).finish().output
    assert str(lab.folder).encode() not in lab.best.read_bytes()


def test_they_are_never_evicted_and_a_resume_needs_no_files(lab):
    episode = played()
    settings = {"tasks": [CORRIDOR], "demonstrations": ["demos"], "sac.replay_size": 30, "train.offline_updates": 2}
    saved(lab.folder / "demos", episode)
    lab.inline(settings | {"train.total_steps": 200}).finish()
    given = read_checkpoint(lab.final).origin.given
    shutil.rmtree(lab.folder / "demos")
    lab.inline(settings | {"train.total_steps": 400}).finish()
    with np.load(max(lab.run.glob("resume/state-*"))) as state:
        shown = state["replay.0.demonstration"]
        np.testing.assert_allclose(2 * state["replay.0.steps"][shown, :2], episode["actions"], rtol=1e-6)
    assert (len(shown), read_checkpoint(lab.final).origin.given) == (30, given)
    assert "'demonstrations'" in lab.inline(settings | {"demonstrations": ["others"]}).finish(2).output


def test_a_batch_says_which_rows_were_shown_and_a_failure_is_plain_experience(tmp_path):
    folder = saved(tmp_path / "demos", played(), played(act=np.float32([-2, 0])))
    settings = {"tasks": [CORRIDOR], "demonstrations": [folder], "train.total_steps": 1, "train.offline_updates": 0}
    learner = train(tmp_path, settings)[1]
    batch = drawn(learner.replay, learner.assembly.sampler, 0, torch.arange(200) / 200)
    own = batch.place == len(stored_rows(learner.replay, 0)) - 1
    assert torch.equal(batch.demonstration[~own], batch.action[~own, 0] > 0)
    assert 0.2 < batch.demonstration.float().mean() < 0.5


def without_last(episode):
    return episode | {key: value[:-1] for key, value in episode.items() if key.startswith("obs")}


def flat(episode):
    parts = episode.pop("observations/place"), episode.pop("observations/side")
    return episode | {"observations": np.concatenate(parts, 1)}


@pytest.mark.parametrize(
    "change",
    [
        flat,
        lambda one: {key: np.asarray(value, np.float64) for key, value in one.items()},
        lambda one: one | {"rewards": None},
        lambda one: one | {"rewards": None, "terminated": None, "success": None},
        lambda one: one | {"terminated": None, "success": None},
        lambda one: one | {key: np.array(one["rewards"], bool)[:, None] for key in ("terminated", "success")},
        lambda one: one | {"actions": np.where(np.abs(one["actions"]) == 2, 1.1 * one["actions"], one["actions"])},
        lambda one: played(idle=40),
        without_last,
    ],
)
def test_a_file_as_people_save_it_gives_what_a_clean_one_does(tmp_path, change):
    clean, other = (read([saved(tmp_path / name, one)]) for name, one in (("a", played()), ("b", change(played()))))
    expected, found = as_lists(clean.chunks[0][0]), as_lists(other.chunks[0][0])
    if change is without_last:  # which a terminal step does not need
        found[0][-1] = expected[0][-1]
    assert found == expected
    assert expected[2:] == ([0] * (len(expected[2]) - 1) + [1], (True,), (True,))
    assert (clean.given == other.given) == (change is not without_last)


def test_without_its_last_observation_a_step_that_ends_nothing_is_dropped(tmp_path):
    episode = without_last(played(act=np.float32([-2, 0])))
    ((chunk, _),) = read([saved(tmp_path, episode)]).chunks
    assert (chunk.lengths, chunk.terminated, np.diff(chunk.numbers[:, 0]).round(3).max()) == ((15,), (False,), -0.5)


def test_actions_at_every_step_become_held_ones(tmp_path):
    episode = played(dense=True)
    settings = {"tasks": [toy("corridor", "Corridor", dense=True)], "policy.action_repeat": 3}
    ((chunk, _),) = read([saved(tmp_path, episode)], settings).chunks
    assert len(episode["actions"]) == 7
    np.testing.assert_allclose(chunk.numbers[:, :2], episode["observations/place"][[0, 3, 6, 7]])
    np.testing.assert_allclose(2 * chunk.actions[2], episode["actions"][6:].mean(0), rtol=1e-6)
    np.testing.assert_allclose(chunk.rewards, np.add.reduceat(episode["rewards"], [0, 3, 6]) / 3, rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "dense", "words"),
    [
        (
            {"actions": np.ones((7, 3))},
            False,
            "1.npz, for task 'corridor': actions has 3 numbers a step, and the task's actions 2",
        ),
        ({"observations/side": np.ones((8, 2))}, False, "has 2 numbers a step, and the task's key 'side' 1"),
        ({"observations/side": np.ones((4, 1))}, False, "has 4 observations for 7 actions"),
        ({"actions": np.ones((5, 2)), "rewards": None}, False, "8 observations for 5 actions"),
        (
            {"rewards": [0, 0, np.nan, 0, 0, 0, 1]},
            False,
            "1.npz, for task 'corridor': 'rewards' is NaN or infinite at step 2",
        ),
        ({"actions": np.full((7, 2), 57.3)}, False, "action at step 0 is [57.3, 57.3], and the task's run from"),
        ({"actions": None, "acts": np.ones((7, 2))}, False, "no key for 'actions'. It has observations/place [8, 2],"),
        ({"observations/side": None}, False, "keys: {side: KEY}"),
        ({"rewards": None}, True, "it has no rewards, and the task pays dense ones"),
        ({"rewards": np.array([{}], object)}, False, "1.npz: 'rewards' holds no plain numbers"),
    ],
)
def test_what_cannot_be_right_is_refused_before_training_with_file_and_cause(lab, change, dense, words):
    folder = saved(lab.folder / "demos", played(dense=dense), played(dense=dense) | change)
    assert (
        words
        in lab.inline({"tasks": [toy("corridor", "Corridor", dense=dense)], "demonstrations": folder}).finish(2).output
    )
    assert not (lab.run / "run.json").exists()


def test_sources_that_cannot_be_used_are_refused(lab):
    small = saved(lab.folder / "small", played() | {"actions": played()["actions"] / 100})
    (lab.folder / "serl.pkl").write_bytes(b"x")
    (lab.folder / "broken.hdf5").write_bytes(b"x")
    for settings, words in (
        ({"demonstrations": small}, "seem to be in other units"),
        ({"demonstrations": "nowhere"}, "no such file or folder"),
        ({"demonstrations": "serl.pkl"}, "Pickles are never read"),
        ({"demonstrations": "broken.hdf5"}, "broken.hdf5: cannot read it"),
        ({"demonstrations": {"scripted": 1}}, "has no experts"),
        ({"demonstrations": {"path": small, "scripted": 1}}, "either `path`"),
        ({"demonstrations": {"path": small, "task": "other"}}, "names 'other'"),
        ({"demonstrations": {"path": small, "keys": {"plac": "x"}}}, "'plac', which is no key"),
        ({"demonstrations": small, "tasks": [CORRIDOR, toy("other")]}, "task: corridor}"),
        ({"demonstrations": saved(lab.folder / "ok", played()), "sac.replay_size": 10}, "must be at least 14"),
        ({"demonstrations": small, "algorithm": "a3c"}, "is for SAC"),
    ):
        assert words in lab.inline({"tasks": [CORRIDOR]} | settings).finish(2).output


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("name", "keys"), [("lerobot-v2", {}), ("lerobot-v3", {}), ("lift.hdf5", {"observation": ["joints", "object"]})]
)
def test_files_that_each_formats_own_library_wrote(lab, name, keys):
    found = read([{"path": str(DATASETS / name), "keys": keys}], {"tasks": [toy("a", "Unpaid", shape=[3])]}).chunks
    assert len(found) == 3
    for episode, (chunk, _) in enumerate(found):
        steps = 4 + episode
        assert chunk.numbers[:steps].tolist() == [[episode, step, 10 * episode] for step in range(steps)]
        assert chunk.numbers[steps, 1] == (steps if keys else steps - 1)  # robomimic has the last one
        assert chunk.actions[:, 0] == pytest.approx(np.arange(steps) / 10)
        assert (chunk.rewards.tolist(), chunk.solved) == ([0] * (steps - 1) + [1], (True,))
    (shown,) = lab.call("mtsac.inspect_checkpoint", DATASETS / name, "--json").json()["datasets"]
    assert (shown["episodes"], shown["steps"], shown["action_range"]) == (3, 15, [0, pytest.approx(0.5)])
    assert "[1]: rewards" in lab.call("mtsac.inspect_checkpoint", DATASETS / "lerobot-v3").finish().output


@pytest.mark.libraries
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_minari_itself_wrote(lab, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(lab.folder))
    env, episode = gymnasium.make("toys:Corridor-v0"), played(seed=3)
    ended = np.array(episode["rewards"], bool)
    seen = {name: episode[f"observations/{name}"] for name in ("place", "side")}
    buffer = EpisodeBuffer(0, None, None, seen, episode["actions"], episode["rewards"], ended, ended & False)
    minari.create_dataset_from_buffers("any/name-v0", [buffer], env)
    found, expected = (
        read([path]).chunks[0][0] for path in (str(lab.folder / "any"), saved(lab.folder / "b", episode))
    )
    assert as_lists(found) == as_lists(expected)


def test_what_record_wrote_is_matched_by_name_and_hindsight_applies_to_it(lab):
    settings = {"tasks": [toy("a b", "Reach"), toy("other", "Reach")], "train.total_steps": 20}
    lab.inline(settings).finish()
    options = "--episodes", 4, "--out", "demos", "--noise", 0.5, "--trust-imports"
    lab.call("collectors.record", "--checkpoint", lab.run, *options).finish()
    shown = read([str(lab.folder / "demos")], settings | {"tasks": [toy("new"), settings["tasks"][0]]})
    assert {chunk.tasks for chunk, _ in shown.chunks} == {(1,)}
    for _, imagined in shown.chunks:
        after = imagined.numbers[1::2]  # the achieved goal, the desired one, and the observation
        assert imagined.rewards.tolist() == (-1.0 * (np.abs(after[:, :2] - after[:, 2:4]).max(1) > 0.15)).tolist()
        assert (len(after) > 10, set(imagined.rewards)) == (True, {0, -1})
    chunk = shown.chunks[0][0]
    unpaid = saved(lab.folder / "unpaid", {"observations": chunk.numbers, "actions": chunk.actions})
    assert read([unpaid], {"tasks": settings["tasks"][:1]}).chunks[0][0].rewards.tolist() == chunk.rewards.tolist()


def test_on_a_goal_task_demonstrations_and_their_hindsight_alone_are_favoured_and_imitated(lab):
    env, episodes = Reach(), []
    for seed in range(3):
        seen, actions = [env.reset(seed=seed)[0]], []
        for _ in range(10):
            actions.append(np.clip(5 * (seen[-1]["desired_goal"] - seen[-1]["achieved_goal"]), -1, 1))
            seen.append(env.step(actions[-1])[0])
        episodes.append({f"observations/{key}": [one[key] for one in seen] for key in seen[0]} | {"actions": actions})
    settings = {"tasks": [toy("reach", "Reach")], "demonstrations": [saved(lab.folder / "shown", *episodes)]}
    learner = train(lab.folder, settings | {"train.total_steps": 400, "train.offline_updates": 0})[1]
    ring = learner.replay.rings[0]
    rows = ring.state()
    assert learner.assembly.settings.imitation == 10
    assert (rows["demonstration"] & rows["relabelled"]).sum() > 10
    assert (ring.size > ring.kept + 400, rows["solved"][ring.kept :].any()) == (True, False)


def test_meta_worlds_experts_succeed_and_the_flag_is_the_only_reward():
    shown = read([{"scripted": 2}], {"tasks": ["door-open-v3", "push-v3"], "metaworld.reward_version": "sparse"})
    assert [chunk.tasks[0] for chunk, _ in shown.chunks] == [0, 0, 1, 1]
    for chunk, _ in shown.chunks:
        assert (set(chunk.rewards), chunk.rewards[0], chunk.terminated, chunk.numbers.shape) == (
            {0, 1},
            0,
            (False,),
            (41, 45),
        )
    assert shown.given[0].describe() == "4 scripted demonstrations of 640 steps in all"


def test_memory_grows_in_step_with_a_dataset(tmp_path):
    peaks = []
    for count in (1, 60, 240):
        folder = saved(
            tmp_path / str(count), *[{"observations": np.ones((51, 100)), "actions": np.ones((50, 1))}] * count
        )
        tracemalloc.start()
        read([folder], {"tasks": [toy("a", "Unpaid", shape=[100])]})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 1.3 * 180 * 51 * 100 * 4
