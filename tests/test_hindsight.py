"""Hindsight stores only rows that the real task would give, and a run says why where it cannot have hindsight."""

import msgspec
import numpy as np
import pytest
from gymnasium.spaces import flatten
from msgspec.structs import replace

import goal_tasks
import mtsac
from collectors.collector import Collector
from goal_tasks import goal_task, near, stock
from helpers import toy, toy_config, work
from mtsac.acting.model import Model
from mtsac.acting.policy import Policy
from mtsac.agents.learner import policy_spec
from mtsac.config.settling import settle
from mtsac.envs.pool import EnvPool
from mtsac.records.snapshot import take_snapshot
from mtsac.settings import schema


def collect(task, chunks=6, settings=None, relabels=True):
    """Collect random episodes. Return the final goal rule, the real rows and the relabelled rows.

    A row is the features before, the action, the reward, whether the step is terminal, and the features after.
    """
    settled = settle(toy_config({"tasks": [task], "sac.hindsight": 4} | (settings or {})))
    config, rule, rows = settled.config, settled.goal_rules[0], ([], [])
    spec = policy_spec(config, settled.spaces)
    policy = Policy(take_snapshot(0, spec, Model(spec, 0).tensors()))
    collector = Collector(config, pool := EnvPool(config), lambda: None)
    for seed in range(chunks):
        known = ((0, rule),) if relabels and not rule.refusal else ()
        chunk = collector(replace(work((0, 0), seed), random=True, goal_rules=known), policy)
        rule = dict(chunk.goal_rules).get(0, rule)
        assert not chunk.faults
        for kept, found in zip(rows, (chunk.trajectories, chunk.relabelled), strict=True):
            kept += steps_of(found) if found else ()
    pool.close()
    return rule, *rows


def steps_of(chunk):
    row = 0
    for episode, (length, terminated) in enumerate(zip(chunk.lengths, chunk.terminated, strict=True)):
        for step in range(length):
            before, after = chunk.numbers[row + episode : row + episode + 2]
            yield before, chunk.actions[row], chunk.rewards[row], terminated and step == length - 1, after
            row += 1


KINDS = "Point Ends DenseAndEnds Unflagged Walled FlatCrash Bonus Abstract Batched Scalars Hidden Switches Ladder"


@pytest.mark.parametrize("kind", KINDS.split())
def test_a_relabelled_step_has_the_reward_and_the_ending_that_step_gives(kind):
    rule, real, relabelled = collect(goal_task(kind))
    task, arrivals = getattr(goal_tasks, kind)(), 0
    assert (rule.refusal, len(relabelled) > len(real)) == (None, True)
    for before, action, reward, terminal, after in relabelled:
        (_, goal, _), (at, next_goal, _) = np.split(before, 3), np.split(after, 3)
        assert (reward, terminal) == pytest.approx(task.truth(at, goal, action), abs=1e-5)
        assert (goal == next_goal).all()
        arrivals += (at == goal).all()
    assert arrivals > 20


def test_relabelled_crashes_keep_their_penalty():
    crashes = [reward for _, _, reward, terminal, _ in collect(goal_task("Walled"), 15)[2] if terminal]
    assert crashes and set(crashes) <= {-50, -51}


@pytest.mark.parametrize(
    ("kind", "wrapper", "truth"),
    [
        ("Point", "Scaled", lambda reward, ended: (3 * reward + 1, ended)),
        ("Point", "EndOnSuccess", lambda reward, ended: (5, True) if reward == 0 else (-1, False)),
        ("Walled", stock("ClipReward", min_reward=-10), lambda reward, ended: (max(reward, -10), ended)),
        ("Ends", stock("FlattenObservation"), lambda *truth: truth),
    ],
)
def test_wrappers_act_on_relabelled_steps_as_on_real_ones(kind, wrapper, truth):
    rule, real, relabelled = collect(goal_task(kind, wrapper), 10)
    assert (rule.refusal, len(relabelled) > len(real)) == (None, True)
    for before, action, reward, terminal, after in relabelled:
        assert (reward, terminal) == truth(*getattr(goal_tasks, kind)().truth(after[:2], before[2:4], action))


def test_stacked_frames_all_get_the_new_goal_and_keep_their_history():
    rule, real, relabelled = collect(goal_task("Point", stock("FrameStackObservation", stack_size=3)))
    histories = {(*before[:6], *after[:6]) for before, *_, after in real}
    assert (rule.window, len(relabelled) > len(real)) == (2, True)
    for before, _, reward, _, after in relabelled:
        assert (*before[:6], *after[:6]) in histories
        assert len(np.unique(np.r_[before[6:12], after[6:12]].reshape(6, 2), axis=0)) == 1
        assert reward == near(after[4:6], after[6:8]) - 1


def test_a_held_action_is_relabelled_step_by_step():
    _, real, relabelled = collect(goal_task("Ends"), settings={"policy.action_repeat": 2})
    assert len(relabelled) > len(real)
    for before, action, reward, terminal, after in relabelled:
        halfway, goal = near(before[:2] + np.float32(0.2) * action, before[2:4]), before[2:4]
        assert (reward, terminal) == (0 if halfway else near(after[:2], goal) / 2 - 1, near(after[:2], goal))


def test_a_running_task_is_left_alone_and_an_arrival_draws_a_new_goal(monkeypatch):
    monkeypatch.setattr(schema, "SLICE_STEPS", 10)
    task = goal_task("Redraws", max_episode_steps=90)
    (_, real, relabelled), (_, undisturbed, _) = (collect(task, 30, None, relabels) for relabels in (True, False))
    assert [row[0][2:4].tolist() for row in real[:180]] == [row[0][2:4].tolist() for row in undisturbed[:180]]
    assert {(reward, bool((before[2:4] == after[2:4]).all())) for before, _, reward, _, after in relabelled} == {
        (0, False),
        (-1, True),
    }


@pytest.mark.parametrize(
    "task",
    [*map(goal_task, ("Leaks", "Shaped", "ReadsItself", "Raises")), goal_task("Point", "Noisy")],
    ids=lambda task: task["name"],
)
def test_a_task_whose_steps_cannot_be_predicted_gets_one_warning_at_the_start(lab, task):
    output = lab.inline({"tasks": [task], "train.total_steps": 100}).finish().output
    assert output.count("trains without hindsight") == 1
    assert lab.latest("replay") == 100
    assert "sac.hindsight' is 4" not in output  # the trials have refused it, and not the steps of the run


def batch_of(kind):
    kwargs = {"id": f"goal_tasks:Goal{kind}-v0", "num_envs": 2, "disable_env_checker": True}
    return {"name": kind, "vector": "gymnasium:make_vec", "kwargs": kwargs}


def lines_about_hindsight(output):
    return [line for line in output.splitlines() if "without hindsight" in line]


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        (goal_task("NoComputeReward"), "it has no compute_reward"),
        (goal_task("NoComputeReward", stock("FlattenObservation")), "it has no compute_reward"),
        (batch_of("Point"), "it is a batched simulator"),
    ],
    ids=["no compute_reward", "flattened", "batch"],
)
def test_a_simulated_task_with_goals_that_cannot_have_hindsight_says_why(lab, task, reason):
    (line,) = lines_about_hindsight(lab.inline({"tasks": [task], "train.total_steps": 40}).finish().output)
    assert f"task '{task['name']}' trains without hindsight: {reason}" in line


def test_a_loop_and_hardware_with_goals_say_why_they_have_no_hindsight(lab):
    observation = {key: {"shape": [2]} for key in goal_tasks.KEYS}
    declared = {"observation": observation, "action": {"shape": [2], "low": -1, "high": 1}, "max_steps": 20}
    tasks = [{"name": "loop", "external": declared}, goal_task("Point") | {"instances": 1}]
    trainer = lab.train({"tasks": tasks, "workers.collectors": 0, "workers.evaluators": 0, "train.compile": False})
    trainer.wait_for("task 'Point' trains without hindsight")
    loop, hardware = lines_about_hindsight(trainer.output)
    assert "task 'loop' trains without hindsight: it runs in your own loop" in loop
    assert "it has 'instances: 1'" in hardware


def test_nothing_is_said_of_hindsight_that_is_switched_off(lab):
    settings = {"tasks": [goal_task("NoComputeReward")], "sac.hindsight": 0, "train.total_steps": 40}
    assert not lines_about_hindsight(lab.inline(settings).finish().output)


def record_demonstrations(folder, task, reward_offset=0.0):
    """Write three episodes of random actions, as the policy would meet the task."""
    env = mtsac.make_task({"tasks": [task]}, task["name"])
    env.action_space.seed(0)
    folder.mkdir()
    for seed in range(3):
        observations, actions, rewards, terminated = [env.reset(seed=seed)[0]], [], [], False
        while len(actions) < 10 and not terminated:
            actions.append(env.action_space.sample())
            observation, reward, terminated, *_ = env.step(actions[-1])
            observations.append(observation)
            rewards.append(reward + reward_offset)
        flat = [flatten(env.observation_space, observation) for observation in observations]
        np.savez(folder / f"{seed}.npz", observations=np.float32(flat), actions=actions, rewards=rewards)
    return str(folder)


def train_on_demonstrations(lab, task, reward_offset=0.0):
    path = record_demonstrations(lab.folder / "demonstrations", task, reward_offset)
    source = {"path": path, "accept": ["rewards"] if reward_offset else []}
    settings = {"tasks": [task], "demonstrations": [source], "train.total_steps": 20, "train.offline_updates": 0}
    return lab.inline(settings).finish().output


@pytest.mark.parametrize(
    ("task", "reward_offset", "reason"),
    [
        (goal_task("Point", stock("FrameStackObservation", stack_size=2)), 0.0, "wrappers change its observations"),
        (goal_task("ReadsInfo"), 0.0, "compute_reward reads 'scale' from `info`"),
        (goal_task("Point"), 0.5, "rewards, endings or observations are not those that the task gives"),
    ],
    ids=["stacked frames", "reads info", "other rewards"],
)
def test_demonstrations_that_cannot_be_relabelled_get_one_warning(lab, task, reward_offset, reason):
    (line,) = lines_about_hindsight(train_on_demonstrations(lab, task, reward_offset))
    assert f"demonstrations of task '{task['name']}'" in line
    assert reason in line


def test_demonstrations_that_can_be_relabelled_get_no_warning(lab):
    assert not lines_about_hindsight(train_on_demonstrations(lab, goal_task("Point")))


def test_a_contradiction_in_mid_run_ends_hindsight_for_good_and_drops_its_rows(lab):
    settings = {"tasks": [goal_task("EndsLate")], "train.warmup_steps": 2900, "sac.replay_size": 20_000}
    for steps in (3000, 3200):
        assert lab.inline(settings | {"train.total_steps": steps}).finish().output.count("without hindsight") == 1
        assert lab.latest("replay") == steps


@pytest.mark.parametrize(
    ("gym", "wrappers"),
    [
        ("gymnasium_robotics:FetchReach-v4", [stock("FrameStackObservation", stack_size=2)]),
        ("gymnasium_robotics:PointMaze_UMaze-v3", []),
        ("panda_gym:PandaReach-v3", []),
        ("highway_env:parking-v0", []),
    ],
)
def test_a_relabelled_success_is_terminal_exactly_where_the_librarys_task_ends_at_its_goal(gym, wrappers):
    pytest.importorskip(gym.partition(":")[0])
    rule, real, relabelled = collect({"gym": gym, "wrappers": wrappers}, 1, {"train.episode_steps": 40})
    ends = "Panda" in gym or "parking" in gym
    assert (rule.refusal, rule.effect.ends, len(relabelled) > len(real) / 5) == (None, ends, True)
    best = max(reward for _, _, reward, *_ in relabelled)
    assert {terminal for _, _, reward, terminal, _ in relabelled if reward == best} == {ends}


def test_idle_steps_are_rare_and_goals_come_from_later_in_the_episode():
    _, real, relabelled = collect(goal_task("Point"))
    following = {tuple(before[:2]): tuple(after[:2]) for before, *_, after in real}

    def lies_ahead(place, goal):
        return place == goal or (place in following and lies_ahead(following[place], goal))

    assert all(lies_ahead(tuple(after[:2]), tuple(after[2:4])) for *_, after in relabelled)
    idle = sum(near(before[:2], before[2:4]) and near(after[:2], after[2:4]) for before, *_, after in relabelled)
    assert idle / (4 * len(real) - len(relabelled) + idle) == pytest.approx(0.1, abs=0.05)


@pytest.mark.libraries
def test_fetch_runs_as_shipped_with_hindsight_and_its_own_convention(lab):
    tasks = msgspec.to_builtins(mtsac.load_config("fetch.yaml").tasks)
    output = lab.inline({"tasks": tasks, "train.total_steps": 200, "eval.episodes": 1}).finish().output
    assert ("'sac.hindsight' is 4" in output, "warning" in output) == (True, False)
    assert 200 < lab.latest("replay") < 4 * 200  # a block rarely moves
    config = mtsac.load_config(lab.run / "config.yaml")
    assert (config.sac.discount, {task.success_at for task in config.tasks}) == (0.95, {"last"})


def test_hindsight_needs_a_task_with_goals(lab):
    assert "None of these has it" in lab.inline({"tasks": [toy("a")], "sac.hindsight": 4}).finish(2).output


@pytest.mark.parametrize("first_action", [0, 3])
def test_a_relabelled_discrete_step_keeps_its_action_and_ends_at_its_new_goal(first_action):
    rule, real, relabelled = collect(goal_task("BitFlip", first_action=first_action), 12)
    assert (rule.refusal, rule.effect.ends, len(relabelled) > len(real)) == (None, True, True)
    for before, action, reward, terminal, after in relabelled:
        (bits, goal, _), (next_bits, _, _) = np.split(before, 3), np.split(after, 3)
        assert (bits != next_bits).tolist() == (action == 1).tolist()
        assert (bits != goal).any()  # an episode would have ended there
        assert (reward, terminal) == ((0, True) if (next_bits == goal).all() else (-1, False))


def test_demonstrations_with_discrete_actions_are_relabelled(lab):
    assert not lines_about_hindsight(train_on_demonstrations(lab, goal_task("BitFlip", bits=8)))
    assert lab.latest("replay") > 30 + 5 * 20  # more than the demonstrated steps, and 20 steps with 4 goals each


@pytest.mark.slow
@pytest.mark.parametrize(("hindsight", "lowest", "highest"), [(4, 0.9, 1.0), (0, 0.0, 0.2)])
def test_flipping_eight_bits_is_learned_with_hindsight_and_not_without(tmp_path, hindsight, lowest, highest):
    settings = {"tasks": [goal_task("BitFlip", bits=8, max_episode_steps=10)], "sac.hindsight": hindsight}
    settings |= {"network.hidden": [64, 64], "network.critic_hidden": [128, 128], "sac.batch_size": 64}
    settings |= {"train.total_steps": 10_000, "train.stop_at": 0.9, "train.compile": False, "log.tensorboard": False}
    settings |= {"eval.episodes": 30, "eval.every_steps": 1000, "eval.final_scores": False}
    assert lowest <= mtsac.run(mtsac.load_config(settings), tmp_path, inline=True).best.success <= highest


def test_asking_for_hindsight_that_no_task_can_have_is_refused_with_the_reason(lab):
    output = lab.inline({"tasks": [goal_task("NoComputeReward")], "sac.hindsight": 4}).finish(2).output
    assert "'sac.hindsight' has no effect" in output
    assert "it has no compute_reward" in output
