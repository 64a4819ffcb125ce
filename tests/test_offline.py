"""Training from demonstrations alone, with `train.total_steps: 0`."""

import numpy as np
import pytest

import mtsac
from helpers import toy, toy_config
from mtsac.store.checkpoint import read_checkpoint
from toys import Target

OBSERVATION, ACTION = {"shape": [2]}, {"shape": [1], "low": -1, "high": 1}
LOOP = {"name": "a", "external": {"observation": OBSERVATION, "action": ACTION, "max_steps": 10}}
OFFLINE = {"train.total_steps": 0, "train.offline_updates": 300, "train.compile": False, "train.warmup_steps": 0}
OFFLINE |= {"log.every_seconds": 0.05, "sac.actor_learning_rate": 1e-2, "demonstrations": ["logs"]}


@pytest.fixture(autouse=True)
def logs(lab):
    """Write 20 episodes in which a script takes the action 0.5."""
    (lab.folder / "logs").mkdir()
    for seed in range(20):
        env, action = Target(goal=0.5, lean=0), np.float32([0.5])
        observations, rewards = [env.reset(seed=seed)[0]], []
        for _ in range(10):
            observation, reward, *_ = env.step(action)
            observations.append(observation)
            rewards.append(reward)
        np.savez(lab.folder / "logs" / f"{seed}.npz", observations=observations, actions=[action] * 10, rewards=rewards)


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
