"""Training from demonstrations alone, with `train.total_steps: 0`."""

from contextlib import chdir

import numpy as np
import pytest

import mtsac
from helpers import toy, toy_config
from mtsac.datasets.quality import worth_imitating
from mtsac.records.experience import Trajectories, Trajectory
from mtsac.store.checkpoint import read_checkpoint
from toys import Target

OBSERVATION, ACTION = {"shape": [2]}, {"shape": [1], "low": -1, "high": 1}
LOOP = {"name": "a", "external": {"observation": OBSERVATION, "action": ACTION, "max_steps": 10}}
OFFLINE = {"train.total_steps": 0, "train.offline_updates": 300, "train.compile": False, "train.warmup_steps": 0}
OFFLINE |= {"log.every_seconds": 0.05, "sac.actor_learning_rate": 1e-2, "demonstrations": ["logs"]}


def write_episodes(folder, seeds, action):
    """Write episodes in which a script always takes this action. The best action is 0.5."""
    folder.mkdir(exist_ok=True)
    for seed in seeds:
        env, actions = Target(goal=0.5, lean=0), np.full((10, 1), action, "f")
        observations, rewards = [env.reset(seed=seed)[0]], []
        for step in range(10):
            observation, reward, *_ = env.step(actions[step])
            observations.append(observation)
            rewards.append(reward)
        np.savez(folder / f"{seed}.npz", observations=observations, actions=actions, rewards=rewards)


@pytest.fixture(autouse=True)
def good_episodes(lab):
    write_episodes(lab.folder / "logs", range(20), 0.5)


def test_an_offline_run_needs_no_loop_shows_its_validation_error_and_leaves_an_unscored_policy(lab):
    output = lab.inline(OFFLINE | {"tasks": [LOOP], "workers.collectors": 0, "workers.evaluators": 0}).finish().output
    assert "holding out 1 episode" in output
    assert "marked unscored" in output
    rows = lab.metrics()
    assert (rows[-1]["updates"], rows[-1]["env_steps"], rows[-1]["replay"]) == (300, 0, 190)
    assert rows[-1]["validation_error"] < 0.02
    assert lab.call("mtsac.inspect_checkpoint", lab.run, "--json").json()["scored"] is False
    assert mtsac.load_policy(lab.final).episode("a")(np.array([0.1, 0.5])) == pytest.approx(0.5, abs=0.15)


def test_a_simulator_scores_an_offline_run_which_can_make_more_updates_and_then_go_on_online(lab):
    settings = OFFLINE | {"tasks": [toy("a", goal=0.5, lean=0)]}
    lab.inline(settings).finish()
    assert [row["env_steps"] for row in lab.evaluations()] == [0] * 10
    assert read_checkpoint(lab.final).evaluation.mean_return > 8
    assert "A larger 'train.offline_updates'" in lab.inline(settings).finish().output

    settings["train.offline_updates"] = 340
    lab.inline(settings).finish()
    assert (lab.latest("updates"), lab.latest("replay")) == (340, 190)
    assert lab.latest("validation_error") < 0.02

    lab.inline(settings | {"train.total_steps": 200}).finish()
    assert (lab.latest("env_steps"), lab.latest("updates"), lab.latest("replay")) == (200, 350, 400)
    assert "validation_error" not in lab.metrics()[-1]
    assert read_checkpoint(lab.final).evaluation.mean_return > 8
    lab.call("mtsac.report", lab.run).finish()


def test_an_offline_run_needs_demonstrations():
    with pytest.raises(mtsac.InputError, match=r"trains offline\. That needs 'demonstrations'"):
        toy_config({"train.total_steps": 0})


def episodes_with(returns, starts=None):
    """Make episodes of 100 steps, whose rewards rise from zero."""
    ramp, starts = np.linspace(0, 2, 100, dtype="f") / 100, np.zeros(len(returns)) if starts is None else starts
    return [
        Trajectories.join([Trajectory(0, np.full((101, 1), start, "f"), np.zeros((100, 1), "f"), total * ramp, False)])
        for total, start in zip(returns, starts, strict=True)
    ]


@pytest.mark.parametrize(
    ("returns", "starts", "imitated"),
    [
        ([100, 95, 40, 10] * 10, None, [True, True, False, False] * 10),
        ([100, 95, 90, 85] * 10, None, [True] * 40),  # of one quality
        ([100, 10] * 5, None, [True] * 10),  # too few to tell
        ([100, 50, 40, 10] * 10, [0, 0, 1, 1] * 10, [True, False, True, False] * 10),  # the second start is hard
        ([1000] + [100] * 9 + [10] * 90, None, [True] * 10 + [False] * 90),  # one lucky episode
    ],
)
def test_only_episodes_near_the_best_from_similar_starts_are_worth_imitating(returns, starts, imitated):
    assert worth_imitating(episodes_with(returns, starts)).tolist() == imitated


@pytest.mark.parametrize(("imitate", "action"), [("best", 0.5), ("all", -0.4)])
def test_a_log_of_mixed_quality_is_imitated_where_it_is_good(lab, imitate, action):
    write_episodes(lab.folder / "logs", range(20, 60), -0.85)
    settings = {"tasks": [LOOP], "algorithm": "imitation", "demonstrations": [{"path": "logs", "imitate": imitate}]}
    settings |= {"network.hidden": [16], "train.total_steps": 0, "train.offline_updates": 300}
    with chdir(lab.folder):
        policy = mtsac.load_policy(mtsac.run(mtsac.load_config(settings), lab.run, inline=True).final_file)
    assert policy.episode("a")(np.array([0.1, 0.5])) == pytest.approx(action, abs=0.25)
