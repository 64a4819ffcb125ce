"""Everything that a file states is read, in each format, with or without a task."""

import io
import json
import shutil
import zipfile

import gymnasium
import h5py
import minari
import numpy as np
import pyarrow
import pytest
from dataset_files import (
    as_hdf5,
    as_lerobot,
    as_npz,
    assert_same_steps,
    at_step,
    demonstration,
    demonstrations,
    end_to_end,
    point,
    read,
    robot,
    trajectories,
)
from gymnasium.spaces import Box, Dict, Tuple
from minari.data_collector import EpisodeBuffer
from pyarrow import parquet

import mtsac
from benchmarks.reading import write_lerobot
from helpers import TESTS, toy_config
from mtsac.datasets import pictures
from mtsac.datasets.readers import open_episodes
from mtsac.extensions import plugins

EPISODES = demonstrations(4)
LENGTHS = [len(episode["actions"]) for episode in EPISODES]
CAMERA = "observation.images.front"
WITH_CAMERA = robot({"front": {"shape": [32, 32, 3], "dtype": "uint8"}})


def filmed(count=3, steps=10):
    """Make episodes. A row's action is its number over 40, and its frame's brightness is 8 times that number."""
    for rows in np.arange(count * steps).reshape(count, steps):
        frames = np.broadcast_to(np.uint8(8 * rows)[:, None, None, None], (steps, 32, 32, 3)).copy()
        yield {"action": np.stack([rows / 40, rows % 2], 1), CAMERA: frames}


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.mark.parametrize(
    "marks",
    [
        {"episode_starts": at_step(0)},
        {"dones": at_step(-1)},
        {"terminated": at_step(-1)},
        {"episode_index": lambda episode: np.full(len(episode["actions"]), int(1e6 * episode["actions"][0, 0]))},
        {"episode_lengths": lambda episode: [len(episode["actions"])]},
        {"next_observations": lambda episode: episode["observations"][1:]},
        {"is_first": at_step(0), "observations": lambda episode: episode["observations"]},
    ],
    ids=lambda marks: next(iter(marks)),
)
def test_a_flat_file_is_split_wherever_it_marks_its_episodes(tmp_path, marks):
    np.savez(tmp_path / "all.npz", **end_to_end(EPISODES, **marks))
    assert [episode.steps for episode in open_episodes(tmp_path)] == LENGTHS
    assert_same_steps(trajectories(tmp_path), EPISODES)


def test_stable_baselines_episodes_are_terminal_if_they_end_before_the_time_limit(tmp_path):
    env, rng, episodes = gymnasium.make("CartPole-v1", max_episode_steps=20), np.random.default_rng(0), []
    for seed in range(8):
        observations, actions, done = [env.reset(seed=seed)[0]], [], False
        while not done:
            actions.append([rng.integers(2)])
            observation, _, terminated, truncated, _ = env.step(actions[-1][0])
            observations.append(observation)
            done = terminated or truncated
        episodes.append({"observations": observations, "actions": actions, "rewards": np.ones(len(actions))})
    columns = end_to_end(episodes, episode_starts=at_step(0), episode_returns=lambda episode: [len(episode["actions"])])
    np.savez(tmp_path / "expert.npz", obs=columns.pop("observations"), **columns)
    task = {"name": "pole", "gym": "CartPole-v1", "kwargs": {"max_episode_steps": 20}}
    falls = [len(episode["actions"]) < 20 for episode in episodes]
    assert [own.terminated[0] for own in trajectories(tmp_path / "expert.npz", task)] == falls
    assert set(falls) == {True, False}


def test_d4rl_tells_terminals_from_timeouts_and_has_last_observations(tmp_path):
    episodes = [demonstration(0), demonstration(1, away=True), demonstration(2)]
    columns = end_to_end(
        episodes,
        terminals=lambda episode: episode["rewards"] > 0,
        timeouts=lambda episode: at_step(-1)(episode) & ~episode["rewards"].any(),
        next_observations=lambda episode: episode["observations"][1:],
    )
    file = as_hdf5(tmp_path / "d4rl.hdf5", {"/": columns, "metadata": {"algorithm": "SAC", "policy/bias": np.ones(7)}})
    found = list(mtsac.read_episodes(file))
    assert [episode.terminated for episode in found] == [True, False, True]
    for episode, expected in zip(found, episodes, strict=True):
        np.testing.assert_array_equal(episode.observations, expected["observations"])


def test_a_next_observation_from_after_an_automatic_reset_is_not_taken_for_the_last(tmp_path):
    columns = end_to_end(demonstrations(2, away=True), dones=at_step(-1))
    np.savez(tmp_path / "all.npz", next_observations=np.roll(columns["observations"], -1, 0), **columns)
    first = next(mtsac.read_episodes(tmp_path))
    assert (len(first), first.info["has_last_observation"]) == (20, False)


def test_libero_holds_the_observation_after_each_action_and_names_its_task(tmp_path):
    for name in ("open", "close"):
        groups = {
            f"data/demo_{number}": {
                "obs/ee_states": e["observations"][1:],
                "actions": e["actions"],
                "rewards": e["rewards"],
            }
            for number, e in enumerate(EPISODES)
        }
        facts = {"problem_info": {"language_instruction": f"{name} the drawer"}, "bddl_file_name": "scene.bddl"}
        as_hdf5(
            tmp_path / f"{name}_demo.hdf5", groups, {"data": facts | {"env_args": {"env_kwargs": {"control_freq": 10}}}}
        )
    stored = open_episodes(tmp_path)[4]
    assert (stored.index, stored.task, stored.steps, stored.fps) == (4, "open the drawer", LENGTHS[0] - 1, 10)
    with pytest.raises(mtsac.InputError, match=r"several tasks: 'close the drawer', 'open the drawer'.*select"):
        trajectories(tmp_path)
    for observed in (None, "after"):
        assert_same_steps(trajectories(tmp_path, select="open the drawer", observed=observed), EPISODES, first=1)


def test_drq_begins_with_a_dummy_action(tmp_path):
    padded = [
        {
            "observation": e["observations"],
            "action": np.pad(e["actions"], [(1, 0), (0, 0)]),
            "reward": np.append(0, e["rewards"]),
        }
        for e in EPISODES
    ]
    assert_same_steps(trajectories(as_npz(tmp_path, [e | {"discount": 0 * e["reward"] + 1} for e in padded])), EPISODES)


def test_robomimics_masks_are_selected_and_episodes_are_excluded_by_their_index(tmp_path):
    episodes = demonstrations(12)
    groups = {f"data/demo_{number}": episode for number, episode in enumerate(episodes)}
    file = as_hdf5(tmp_path / "lift.hdf5", groups | {"mask": {"better": np.bytes_(["demo_2", "demo_10", "demo_11"])}})
    assert_same_steps(trajectories(file, select="better", exclude=[10]), [episodes[2], episodes[11]])
    with pytest.raises(mtsac.InputError, match=r"no task or subset 'beter'.*Did you mean 'better'"):
        trajectories(file, select="beter")
    with pytest.raises(mtsac.InputError, match="12 episodes, counted from 0, and 'exclude' names 12"):
        trajectories(file, exclude=[12])


def test_isaac_lab_keeps_success_in_an_attribute_and_its_rate_in_its_arguments(tmp_path):
    episodes = [demonstration(0), demonstration(1, away=True)]
    groups = {
        f"data/demo_{n}": {"obs": e["observations"][:-1], "actions": e["actions"]} for n, e in enumerate(episodes)
    }
    attributes = {"data": {"env_args": {"env_name": "Isaac-Reach-v0", "sim_args": {"dt": 0.02, "decimation": 5}}}}
    attributes |= {"data/demo_0": {"success": True}, "data/demo_1": {"success": False}}
    file = as_hdf5(tmp_path / "reach.hdf5", groups | {"data/demo_2": {}}, attributes)
    assert [(e.task, e.info["fps"], e.success) for e in mtsac.read_episodes(file)] == [
        ("Isaac-Reach-v0", 10, success) for success in (True, False)
    ]
    assert [(own.rewards.sum(), own.demonstrated.any()) for own in trajectories(file)] == [(1, True), (0, False)]


def test_maniskill_has_nested_observations_and_counts_its_episodes_in_a_second_file(tmp_path):
    groups = {
        f"traj_{number}": {"obs/agent/qpos": e["observations"], "actions": e["actions"], "success": e["rewards"] > 0}
        for number, e in enumerate(EPISODES)
    }
    file = as_hdf5(tmp_path / "trajectory.h5", groups)
    described = {"env_info": {"env_id": "PickCube-v1"}, "episodes": [{"episode_id": number} for number in range(4)]}
    file.with_suffix(".json").write_text(json.dumps(described))
    first = next(mtsac.read_episodes(file))
    assert (first.task, first.success, first.info["has_rewards"]) == ("PickCube-v1", True, False)
    np.testing.assert_array_equal(first.observations["agent"]["qpos"], EPISODES[0]["observations"])
    assert_same_steps(trajectories(file), EPISODES)
    with h5py.File(file, "a") as opened:
        del opened["traj_1"]
    with pytest.raises(mtsac.InputError, match=r"only 3 of the 4 episodes that trajectory.json counts"):
        mtsac.read_episodes(file)


@pytest.mark.libraries
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minaris_jpeg_frames_tuples_and_flags_are_read(tmp_path, monkeypatch, data_format):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = Dict({"front": Box(0, 255, (32, 32, 3), np.uint8), "arms": Tuple([Box(-9, 9, (1,)), Box(-9, 9, (2,))])})
    frames, arms = next(filmed(steps=4))[CAMERA], (np.ones((4, 1), "f"), np.full((4, 2), 2, "f"))
    ends = [False, False, True]
    infos = {"is_success": [False, *ends]}
    buffer = EpisodeBuffer(
        0, None, None, {"front": frames, "arms": arms}, np.ones((3, 1), "f"), [0, 0, 1], ends, ends, infos
    )
    spaces = {"observation_space": space, "action_space": Box(-1, 1, (1,))}
    minari.create_dataset_from_buffers("toy/shown-v0", [buffer], data_format=data_format, **spaces)
    (episode,) = mtsac.read_episodes(tmp_path)
    assert np.abs(episode.observations["front"] - frames.astype(int)).max() <= 2
    assert (episode.observations["arms"]["1"].tolist(), episode.success, len(episode)) == ([[2, 2]] * 4, True, 3)


@pytest.mark.libraries
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_what_lerobot_itself_wrote_is_listed_and_loaded_without_decoding_a_frame(monkeypatch, version):
    monkeypatch.delattr(pictures.Video, "frames_at")
    stored = open_episodes(TESTS / f"data/datasets/lerobot-{version}")
    assert [(e.index, e.task, e.steps, e.fps) for e in stored] == [
        (number, "toy", 4 + number, 10) for number in range(3)
    ]
    episode = stored[2].load(images=False)
    assert list(episode.observations) == ["state", "environment_state"]
    assert episode.observations["state"].tolist() == [[2, step] for step in (0, 1, 2, 3, 4, 5, 5)]
    assert episode.info == {"fps": 10, "has_rewards": True, "has_last_observation": False, "says_who_acted": False}


@pytest.mark.parametrize("version", [2, 3])
def test_a_lerobot_datasets_tasks_are_matched_by_name_or_selected(tmp_path, version):
    episodes = [episode | {"task": ("lift", "push")[number % 2]} for number, episode in enumerate(EPISODES)]
    folder = as_lerobot(tmp_path / "reach", episodes, version)
    with pytest.raises(mtsac.InputError, match=r"several tasks: 'lift', 'push'.*select: 'lift'"):
        trajectories(folder)
    assert_same_steps(trajectories(folder, select="push"), EPISODES[1::2])
    assert_same_steps(trajectories(folder, select=["lift", "push"]), EPISODES)
    assert_same_steps(trajectories(folder, point("lift")), EPISODES[::2])
    both = read([str(folder)], {"tasks": [point("push"), point("lift")]})
    assert sorted((own.tasks[0], own.lengths[0]) for own, _ in both.chunks) == sorted(
        zip([1, 0, 1, 0], LENGTHS, strict=True)
    )


@pytest.mark.parametrize("column", ["intervention", "complementary_info.is_intervention"])
def test_only_the_steps_at_which_a_person_took_over_are_imitated(tmp_path, column):
    helped = np.arange(LENGTHS[0]) > 5
    folder = as_lerobot(tmp_path, [EPISODES[0] | {column: helped}])
    assert next(mtsac.read_episodes(folder)).info["says_who_acted"]
    assert trajectories(folder)[0].demonstrated.tolist() == helped.tolist()
    assert trajectories(folder, keys={"expert": []})[0].demonstrated.all()


def test_hidden_files_and_columns_that_nobody_needs_are_passed_over(tmp_path):
    notes = [e | {"observation.note": [[{"role": "user"}]] * len(e["actions"])} for e in EPISODES]
    folder = as_lerobot(tmp_path / "lerobot", notes, 3)
    arrays = as_npz(tmp_path / "arrays", [episode | {"infos": np.array([{}])} for episode in EPISODES])
    for file in [*tmp_path.rglob("*.parquet"), *tmp_path.rglob("*.npz")]:
        file.with_name(f"._{file.name}").write_bytes(bytes(100))
    shutil.copytree(folder / "data/chunk-000", folder / "data/.ipynb_checkpoints")
    for path in (folder, arrays):
        assert_same_steps(trajectories(path), EPISODES)
    assert [episode.index for episode in open_episodes(tmp_path)] == list(range(8))


def test_rows_in_any_order_are_put_into_the_order_of_their_episodes_and_frames(tmp_path):
    file = as_lerobot(tmp_path, EPISODES, 3) / "data/chunk-000/file-000.parquet"
    parquet.write_table(parquet.read_table(file).take(np.random.default_rng(0).permutation(sum(LENGTHS))), file)
    assert_same_steps(trajectories(tmp_path), EPISODES)


def test_a_dataset_that_lacks_what_it_counts_is_refused(tmp_path):
    file = as_lerobot(tmp_path, EPISODES) / "data/chunk-000/episode_000001.parquet"
    parquet.write_table(parquet.read_table(file).slice(0, 5), file)
    with pytest.raises(mtsac.InputError, match=f"only 5 of the {LENGTHS[1]} rows of episode 1"):
        trajectories(tmp_path)
    file.unlink()
    with pytest.raises(
        mtsac.InputError, match=r"only 3 of the 4 episodes that meta/info.json counts.*accept: \[missing\]"
    ):
        trajectories(tmp_path)
    assert_same_steps(trajectories(tmp_path, accept=["missing"]), [EPISODES[0], *EPISODES[2:]])
    assert [len(episode) for episode in mtsac.read_episodes(tmp_path, partial=True)] == [LENGTHS[0], *LENGTHS[2:]]


@pytest.mark.libraries
@pytest.mark.parametrize("version", [2, 3])
def test_frames_are_found_by_their_timestamps(tmp_path, version):
    write_lerobot(tmp_path, filmed(), version, total_frames=None)
    for file in tmp_path.glob("data/*/*.parquet"):  # as when rows without motion are filtered out
        table = parquet.read_table(file)
        parquet.write_table(table.filter(~np.isin(table["frame_index"], [0, 4, 5])), file)
    episodes = list(mtsac.read_episodes(tmp_path, partial=True))
    assert list(map(len, episodes)) == [7, 7, 7]
    for episode in episodes:
        np.testing.assert_allclose(episode.observations["front"][:-1, 0, 0, 0], 320 * episode.actions[:, 0], atol=3)


@pytest.mark.parametrize(("version", "words"), [(2, "lacks frames"), (3, "has 8 frames for 10 steps")])
def test_a_video_that_is_short_of_frames_is_refused_if_the_task_needs_it(tmp_path, version, words):
    episodes = [episode | {"observation.state": episode["action"].repeat(2, 1)} for episode in filmed()]
    episodes[0][CAMERA] = episodes[0][CAMERA][2:]
    write_lerobot(tmp_path, episodes, version)
    with pytest.raises(mtsac.InputError, match=f"episode 0: .*{words}"):
        trajectories(tmp_path, WITH_CAMERA)
    assert len(trajectories(tmp_path, WITH_CAMERA, exclude=[0])) == 2
    shutil.rmtree(tmp_path / "videos")
    assert len(trajectories(tmp_path, robot())) == 3
    with pytest.raises(mtsac.InputError, match="is missing"):
        trajectories(tmp_path, WITH_CAMERA, exclude=[0])


@pytest.mark.libraries
@pytest.mark.parametrize(
    ("unit", "use_log", "expected"), [("mm", False, [1000, 2000, 4000]), ("m", True, [1, 1.7144, 4])]
)
def test_a_depth_video_gives_distances(tmp_path, unit, use_log, expected):
    codes = np.broadcast_to(np.uint16([0, 1365, 4095])[:, None, None, None], (3, 32, 32, 1)).copy()
    write_lerobot(tmp_path, [{"action": np.ones((3, 2)), CAMERA: codes}], 2)
    facts = {"is_depth_map": True, "depth_unit": unit, "video.use_log": use_log}
    facts |= {"video.depth_min": 1, "video.depth_max": 4, "video.shift": 1}
    edit_json(tmp_path / "meta/info.json", lambda info: info["features"][CAMERA].update(info=facts))
    frames = next(mtsac.read_episodes(tmp_path)).observations["front"]
    assert (frames.shape[1:], frames[:3, 0, 0, 0].tolist()) == ((32, 32, 1), pytest.approx(expected, abs=1e-3))
    task = robot({"front": {"shape": [32, 32, 1], "dtype": frames.dtype.name}}) | {
        "image_ranges": {"front": [0, expected[2]]}
    }
    (own,) = trajectories(tmp_path, task)
    assert own.pixels[:3, 0].tolist() == pytest.approx(255 * np.array(expected) / expected[2], abs=0.6)


def test_a_dataset_cannot_name_a_video_outside_its_folder(tmp_path):
    write_lerobot(tmp_path, filmed(1), 2, video_path="../{video_key}.mp4")
    with pytest.raises(mtsac.InputError, match="outside its folder"):
        next(mtsac.read_episodes(tmp_path))


def test_a_file_that_declares_more_than_it_holds_is_refused_before_it_is_read(tmp_path):
    for options in ({}, {"chunks": True}, {"compression": "gzip"}):
        with h5py.File(tmp_path / "huge.hdf5", "w") as file:
            file.create_dataset("data/demo_0/actions", (10**8, 2), "f", **options)
        with pytest.raises(mtsac.InputError, match=r"declares the shape \[100000000, 2\]"):
            open_episodes(tmp_path / "huge.hdf5")
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"shape": (10**10,), "descr": "<f4", "fortran_order": False}
    )
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("actions.npy", header.getvalue())
    with pytest.raises(mtsac.InputError, match="more than the file holds"):
        open_episodes(tmp_path / "huge.npz")
    file = as_lerobot(tmp_path / "lerobot", EPISODES[:1]) / "data/chunk-000/episode_000000.parquet"
    parquet.write_table(pyarrow.table({"episode_index": np.zeros(10**6, "i")}), file)
    with pytest.raises(mtsac.InputError, match="declares 1,000,000 rows"):
        open_episodes(tmp_path / "lerobot")


@pytest.mark.parametrize(("name", "observation"), [("FrozenLake-v1", [4]), ("Blackjack-v1", [14, 3, 1])])
def test_discrete_observations_may_be_whole_numbers_or_one_hot(tmp_path, name, observation):
    one_hot = gymnasium.spaces.flatten(gymnasium.make(name).observation_space, np.squeeze(observation).tolist())
    episodes = [{"obs": [row, row], "actions": [1], "rewards": [0]} for row in (observation, one_hot)]
    for own in trajectories(as_npz(tmp_path, episodes), {"name": "grid", "gym": name}, accept=["rewards"]):
        assert own.numbers.tolist() == [one_hot.tolist()] * 2


def test_a_probability_is_no_success_flag(tmp_path):
    folder = as_npz(tmp_path, [EPISODES[0] | {"success": 0.2 + 0.7 * EPISODES[0]["rewards"]}])
    with pytest.raises(mtsac.InputError, match=r"'success' holds 0.2.*keys: \{success: \[\]\}"):
        trajectories(folder)
    assert_same_steps(trajectories(folder, keys={"success": []}), EPISODES[:1])


def to_radians(episode):
    return episode.replace(observations=np.radians(episode.observations))


def with_goal_and_rewards(episode):
    if len(episode) == LENGTHS[1]:
        return None
    place = episode.observations["place"]
    observations = {"place": place, "goal": np.ones_like(place)}
    return episode.replace(observations=observations, rewards=-np.abs(place[1:] - 1).sum(1), success=place[0, 0] < -0.8)


def failing(episode):
    raise LookupError("no such joint")


def without_rewards(episode):
    return episode.replace(rewards=[])


def test_a_map_converts_units_before_the_checks(tmp_path):
    folder = as_lerobot(
        tmp_path, [episode | {"observations": np.degrees(episode["observations"])} for episode in EPISODES]
    )
    assert_same_steps(trajectories(folder, map="test_readers:to_radians"), EPISODES)


def test_a_map_adds_a_key_computes_rewards_relabels_and_drops_episodes(tmp_path):
    folder = as_npz(tmp_path, [{"obs/place": e["observations"][:, :2], "actions": e["actions"]} for e in EPISODES])
    task = robot({"place": {"shape": [2]}, "goal": {"shape": [2]}})
    found = trajectories(folder, task, map="test_readers:with_goal_and_rewards")
    kept = [episode["observations"] for episode in EPISODES if len(episode["actions"]) != LENGTHS[1]]
    for own, observations in zip(found, kept, strict=True):
        np.testing.assert_allclose(own.numbers, np.hstack([observations[:, :2], np.ones((len(observations), 2))]))
        np.testing.assert_allclose(own.rewards, -np.abs(observations[1:, :2] - 1).sum(1), rtol=1e-6)
        assert own.demonstrated.all() == own.solved[0] == (observations[0, 0] < -0.8)
    assert {own.solved for own in found} == {(True,), (False,)}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("test_readers:failing", "(?s)the map 'test_readers:failing' failed on .*0.npz: LookupError: no such joint"),
        ("test_readers:without_rewards", "actions, 0 rewards"),
        ("builtins:len", "must return an Episode or None"),
        ("nowhere:convert", "cannot use the map"),
        ("convert", "'map' must be 'module:function'"),
    ],
)
def test_a_faulty_map_is_named(tmp_path, name, words):
    with pytest.raises(mtsac.InputError, match=words):
        trajectories(as_npz(tmp_path, EPISODES), map=name)


def test_a_maps_module_counts_as_the_users_own_code():
    assert "mine" in plugins.own_modules(toy_config({"demonstrations": [{"path": "demos", "map": "mine:convert"}]}))


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
@pytest.mark.parametrize("role", ["terminated", "truncated", "episode_starts", "episode_index"])
def test_a_column_that_keys_names_divides_a_flat_file(tmp_path, role, suffix):
    number, step = np.divmod(np.arange(15), 5)
    marks = {"episode_starts": step == 0, "episode_index": number}.get(role, step == 4)
    columns = {"pos": np.c_[number, step].astype(float), "act": np.c_[step, number] / 10, "rew": step, "mark": marks}
    path = tmp_path / f"mine{suffix}"
    if suffix == ".npz":
        np.savez(path, **columns)
    else:
        with h5py.File(path, "w") as file:
            file.update(columns)
    keys = {"observation": "pos", "actions": "act", "rewards": "rew", role: "mark"}
    task = {
        "name": "a",
        "external": {"observation": {"shape": [2]}, "action": {"shape": [2], "low": -1, "high": 1}, "max_steps": 20},
    }
    chunks = read([{"path": str(path), "keys": keys}], {"tasks": [task]}).chunks
    assert [set(chunk.numbers[:, 0].tolist()) for chunk, _ in chunks] == [{0}, {1}, {2}]
