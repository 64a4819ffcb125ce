"""A dataset that does not fit its task is refused with the setting that settles it, and a clean one never is."""

import tracemalloc

import gymnasium
import numpy as np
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

import mtsac
from mtsac.datasets.alignment import Alignment
from mtsac.datasets.journal import Journal
from mtsac.envs.metaworld import lean
from mtsac.records.experience import Recording
from mtsac.store.run_folder import RunFolder

EPISODES = demonstrations()
GOING_ON = demonstrations(further=4)  # the recorder has gone on after the success


def changed(episodes, **changes):
    return [episode | {key: change(episode) for key, change in changes.items()} for episode in episodes]


def refusal(path, task=None, **source):
    with pytest.raises(mtsac.InputError) as caught:
        trajectories(path, task, **source)
    return str(caught.value)


def play(env, policy, seed, steps, delay=0, noise=0.0):
    """Play an episode in which each action is executed `delay` steps after it is recorded."""
    rng, space = np.random.default_rng(seed), env.action_space
    observations, actions, rewards = [gymnasium.spaces.flatten(env.observation_space, env.reset(seed=seed)[0])], [], []
    while len(actions) < steps:
        action = policy(observations[-1].copy()) + noise * space.high * rng.normal(size=space.shape)
        actions.append(action.clip(space.low, space.high).astype(space.dtype))
        observation, reward, terminated, *_ = env.step(actions[-1 - delay] if len(actions) > delay else 0 * actions[0])
        observations.append(gymnasium.spaces.flatten(env.observation_space, observation))
        rewards.append(reward)
        steps *= not terminated
    return {"observations": np.array(observations), "actions": np.array(actions), "rewards": np.array(rewards)}


def swing_up(observation):
    cosine, sine, speed = observation
    pump = -(speed**2 / 2 + 15 * (cosine - 1)) * speed + 0.5 * (abs(speed) < 0.05)
    return np.array([-10 * np.arctan2(sine, cosine) - 2 * speed if cosine > 0.85 else pump])


REAL_TASKS = {
    "pendulum": ({"gym": "Pendulum-v1"}, swing_up, 60),
    "hopper": ({"gym": "Hopper-v5"}, lambda observation: np.tanh(-2 * observation[2:5] - 0.1 * observation[8:]), 60),
    "reach-v3": ({}, lambda observation: lean.expert("reach-v3")(observation), 80),
    "fetch": ({"gym": "gymnasium_robotics:FetchReach-v4"}, lambda seen: np.append(5 * (seen[3:6] - seen[:3]), 0), 50),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", REAL_TASKS)
def test_clean_logs_of_real_tasks_pass_and_the_same_rows_shifted_by_one_do_not(tmp_path, name):
    if name == "fetch":
        pytest.importorskip("gymnasium_robotics")
    entry, policy, steps = REAL_TASKS[name]
    task = {"name": name} | entry
    env, paths = mtsac.make_task({"tasks": [task]}, name), []
    for delay, noise, count, length in [
        (0, 0, 5, steps),
        (1, 0.1, 5, steps),
        (3, 0, 5, steps),
        (0, 3, 5, steps),
        (0, 0, 1, 3),
    ]:
        episodes = [play(env, policy, seed, length, delay, noise) for seed in range(count)]
        paths.append(
            str(as_lerobot(tmp_path / str(len(paths)), episodes, fps=round(1 / getattr(env.unwrapped, "dt", 0.0125))))
        )
    assert [given.episodes for given in read(paths, {"tasks": [task]}).given] == [5, 5, 5, 5, 1]
    noisy = [play(env, policy, seed, steps, noise=0.3) for seed in range(8)]
    shifted = as_npz(tmp_path / "shifted", changed(noisy, observations=lambda episode: episode["observations"][1:]))
    assert "observed: after" in refusal(shifted, task)
    env.close()


@pytest.mark.parametrize("delay", [0, 1, 2, 3])
@pytest.mark.parametrize("controller", ["position targets", "damped feedback", "smoothed feedback"])
def test_a_controller_that_reacts_to_a_noisy_sensor_is_not_taken_for_a_shift(controller, delay):
    rng, alignment = np.random.default_rng(0), Alignment()
    for _ in range(10):
        place = rng.uniform(-1, -0.5, 2)
        seen, actions = [place], [place * (controller == "position targets")] * (delay + 1)
        for _ in range(40):
            motion = seen[-1] - seen[-2:][0]
            choices = {"position targets": 0.8 * seen[-1], "damped feedback": -seen[-1] - 3 * motion}
            actions.append(choices.get(controller, 0.7 * actions[-1] - 0.3 * seen[-1]))
            executed = actions[-1 - delay]
            place = place + (0.5 * (executed - place) if controller == "position targets" else 0.1 * executed)
            seen.append(place + rng.normal(0, 0.01, 2))
        alignment.add(np.array(seen), np.array(actions[delay + 1 :]))
    assert not alignment.is_off_by_one()


@pytest.mark.parametrize("task", [point(), robot()], ids=["simulated", "external"])
def test_observations_from_after_their_actions_are_refused_until_the_entry_says_so(tmp_path, task):
    folder = as_lerobot(tmp_path, EPISODES, rows=slice(1, None))
    assert "each action explains the move before it" in refusal(folder, task)
    assert_same_steps(trajectories(folder, task, observed="after"), EPISODES, first=1)
    assert len(trajectories(folder, task, observed="before")[0].actions) == len(EPISODES[0]["actions"])


@pytest.mark.parametrize(
    ("factor", "task", "words"),
    [
        (57.3, robot({"shape": [4], "low": -5, "high": 5}), "far outside the task's bounds: observation[0]"),
        (57.3, point(bound=np.inf), "seem to be in other units"),
        (0.01, point(), "seem to be in other units"),
    ],
)
def test_observations_in_other_units_are_refused(tmp_path, factor, task, words):
    said = refusal(as_npz(tmp_path, changed(EPISODES, observations=lambda e: factor * e["observations"])), task)
    assert words in said
    assert "`map`" in said


@pytest.mark.parametrize("task", [point(), robot()], ids=["simulated", "external"])
def test_actions_that_are_too_small_for_their_moves_are_refused(tmp_path, task):
    folder = as_npz(tmp_path, changed(EPISODES, actions=lambda episode: episode["actions"] / 50))
    assert "most of its actions use under 3% of the task's range" in refusal(folder, task)


@pytest.mark.filterwarnings("ignore:.*not within the observation space")
def test_bounds_that_the_task_itself_does_not_keep_refuse_nothing(tmp_path):
    assert_same_steps(trajectories(as_npz(tmp_path, EPISODES), point(bound=0.1)), EPISODES)


def every_third_step(episode):
    rows = slice(None, None, 3)
    thinned = episode.replace(observations=episode.observations[rows], actions=episode.actions[rows])
    return thinned.replace(rewards=episode.rewards[2::3], info={"fps": episode.info["fps"] / 3})


@pytest.mark.parametrize("task", [point(), robot(fps=10)], ids=["simulated", "external"])
def test_another_control_rate_is_refused_until_a_map_resamples_it(tmp_path, task):
    fast = [{key: column.repeat(3, 0) for key, column in episode.items()} for episode in EPISODES]
    folder = as_lerobot(tmp_path, fast, rows=slice(-3), fps=30)
    assert "recorded at 30 fps, and the task runs at 10 steps a second" in refusal(folder, task)
    assert_same_steps(trajectories(folder, task, map="test_dataset_checks:every_third_step"), EPISODES)


def test_episodes_past_the_time_limit_are_refused_and_so_are_unmarked_ones_end_to_end(tmp_path):
    assert "longer than the task's time limit of 15" in refusal(as_npz(tmp_path / "a", EPISODES), robot(max_steps=15))
    assert "episode_starts" in refusal(as_npz(tmp_path / "b", [end_to_end(EPISODES)]))


def test_shaped_rewards_on_a_sparse_task_are_refused_until_they_are_left_out(tmp_path):
    def shaped(episode):
        return 1 - np.tanh(np.linalg.norm(episode["observations"][1:, :2] - episode["observations"][1:, 2:], axis=1))

    for name, rewards in (("everywhere", shaped), ("near", lambda episode: (shaped(episode) - 0.5).clip(0))):
        folder = as_npz(tmp_path / name, changed(EPISODES, rewards=rewards, success=at_step(-1)))
        assert "the task has paid only 0 and 1" in refusal(folder)
        assert_same_steps(trajectories(folder, keys={"rewards": []}), EPISODES)


def test_sparse_rewards_on_a_dense_task_are_refused_unless_the_run_only_imitates(tmp_path):
    task = {"name": "swing", "gym": "Pendulum-v1"}
    episode = play(gymnasium.make("Pendulum-v1"), swing_up, 0, 30)
    folder = as_npz(tmp_path, [episode | {"rewards": at_step(-1)(episode)}])
    assert "its rewards are all of [0.0, 1.0], and the task pays dense ones" in refusal(folder, task)
    assert len(read([str(folder)], {"tasks": [task], "algorithm": "imitation"}).chunks) == 1


@pytest.mark.parametrize(("in_file", "in_task"), [(0, -1), (-1, 0)])
def test_sparse_rewards_get_the_tasks_own_idle_reward(tmp_path, in_file, in_task):
    folder = as_npz(tmp_path, changed(EPISODES, rewards=lambda episode: episode["rewards"] + in_file))
    expected = changed(EPISODES, rewards=lambda episode: episode["rewards"] + in_task)
    assert_same_steps(trajectories(folder, point(idle=in_task)), expected)


@pytest.mark.parametrize("task", [point(idle=-1), robot()], ids=["simulated", "external"])
def test_rewards_of_minus_one_and_zero_tell_successes_from_failures(tmp_path, task):
    episodes = changed([demonstration(9, away=True), *EPISODES[:2]], rewards=lambda episode: episode["rewards"] - 1)
    failure, *successes = trajectories(as_npz(tmp_path, episodes), task)
    assert_same_steps(successes, episodes[1:])
    assert [(own.solved[0], own.demonstrated.all()) for own in successes] == [(True, True)] * 2
    assert (failure.solved, failure.demonstrated.any()) == ((False,), False)


@pytest.mark.parametrize(
    "marks",
    [{}, {"terminated": lambda episode: episode["rewards"] > 0}, {"success": lambda episode: True}],
    ids=["unmarked", "marked", "labelled"],
)
def test_steps_after_a_success_are_cut_only_if_the_task_ends_there(tmp_path, marks):
    folder = as_npz(tmp_path, changed(GOING_ON, **marks))
    assert_same_steps(trajectories(folder), EPISODES)
    kept = [(own.lengths, own.terminated) for own in trajectories(folder, point(ends=False))]
    assert kept == [((len(episode["actions"]),), (False,)) for episode in GOING_ON]


def test_a_recording_that_stops_at_its_success_is_bootstrapped_if_the_task_goes_on(tmp_path):
    assert {own.terminated for own in trajectories(as_npz(tmp_path, EPISODES), point(ends=False))} == {(False,)}


def test_on_an_external_task_steps_after_a_success_need_the_files_word_or_a_setting(tmp_path):
    assert "`ends_at_success: true`" in refusal(as_npz(tmp_path / "silent", GOING_ON), robot())
    assert_same_steps(trajectories(tmp_path / "silent", robot(), ends_at_success=True), EPISODES)
    assert {own.terminated for own in trajectories(tmp_path / "silent", robot(), ends_at_success=False)} == {(False,)}
    marked = changed(GOING_ON, dones=lambda episode: episode["rewards"])
    file = as_hdf5(tmp_path / "lift.hdf5", {f"data/demo_{number}": episode for number, episode in enumerate(marked)})
    assert_same_steps(trajectories(file, robot()), EPISODES)
    of_one_length = [demonstration(seed, further=40 - len(e["actions"])) for seed, e in enumerate(EPISODES)]
    assert {own.lengths for own in trajectories(as_npz(tmp_path / "timed", of_one_length), robot())} == {(40,)}


def test_a_time_limit_that_the_file_calls_terminated_is_bootstrapped(tmp_path):
    episode = play(gymnasium.make("Pendulum-v1"), swing_up, 0, 200)
    folder = as_npz(tmp_path, [episode | {"terminated": True}])
    assert trajectories(folder, {"name": "swing", "gym": "Pendulum-v1"})[0].terminated == (False,)


@pytest.mark.parametrize(
    ("mismatch", "changes"),
    [
        ("units", {"observations": lambda episode: 100 * episode["observations"]}),
        ("units", {"actions": lambda episode: 5 * episode["actions"]}),
        ("rate", {"fps": lambda episode: 30}),
        ("rewards", {"rewards": lambda episode: episode["actions"][:, 0]}),
        ("length", {key: lambda episode, key=key: episode[key][np.arange(60) % 9] for key in EPISODES[0]}),
    ],
)
def test_a_mismatch_that_the_entry_accepts_is_not_refused(tmp_path, mismatch, changes):
    folder = as_npz(tmp_path, changed(EPISODES[:2], **changes))
    assert f"`accept: [{mismatch}]`" in refusal(folder)
    assert len(trajectories(folder, accept=[mismatch])) == 2


def test_a_runs_own_episodes_come_in_order_of_arrival_and_pass_however_they_look(tmp_path):
    tasks = [robot({"shape": [4], "low": -1, "high": 1}) | {"name": name} for name in ("left", "right")]
    journal = Journal(RunFolder(tmp_path), mtsac.load_config({"tasks": tasks}))
    names = ["right", "left"] * 8
    for number, (name, episode) in enumerate(zip(names, 2 * EPISODES, strict=True)):
        steps = len(episode["actions"]) - 1
        # Out of bounds, off by one, and with tiny actions
        arrays = {"observations": {"": 100 * episode["observations"][1:]}, "actions": episode["actions"][:-1] / 100}
        arrays |= {"rewards": np.zeros(steps), "corrected": np.ones(steps, bool)}
        facts = {"purpose": "demonstration", "version": None, "terminated": False, "success": None}
        journal.add(Recording(id=f"{number:032x}", task=name, **arrays, **facts))
    journal.publish()
    assert [episode.task for episode in mtsac.read_episodes(tmp_path)] == names
    assert read([{"path": str(tmp_path), "exclude": [0]}], {"tasks": tasks}).given[0].episodes == 15


def test_stacks_of_frames_wait_for_replay_on_disk(tmp_path):
    frames = np.random.default_rng(0).integers(0, 255, (60, 32, 32, 3), np.uint8)
    stacks = np.stack([frames[start : start + 4] for start in range(51)])
    folder = as_npz(tmp_path, [{"observations": stacks, "actions": np.ones((50, 2))}] * 10)
    task = robot({"shape": [4, 32, 32, 3], "dtype": "uint8"})
    trajectories(folder, task, exclude=list(range(9)))  # so that imports do not count
    tracemalloc.start()
    found = trajectories(folder, task)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2 * stacks.nbytes
    for own in found:
        np.testing.assert_array_equal(own.pixels.reshape(51, 32, 32, 4, 3), np.moveaxis(stacks, 1, 3))
