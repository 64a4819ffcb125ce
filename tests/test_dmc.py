import sys

import numpy as np
import pytest

import mtsac
from helpers import toy_config
from mtsac.suites.pool import EnvPool

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 13), reason="dm_control cannot be installed there")


def test_a_run_on_unlike_bodies_is_scored_by_normalised_return_and_repeats_it(lab):
    tasks = [{"dmc": "cup-catch"}, {"name": "walk", "dmc": "quadruped-walk"}, {"dmc": "point_mass-easy"}]
    short = {"train.total_steps": 200, "train.episode_steps": 20, "eval.max_steps": 30, "eval.episodes": 1}
    assert "will not repeat" not in lab.inline(short | {"tasks": tasks}).finish().output
    score = lab.evaluations()[-1]
    assert score["normalised"] == pytest.approx(score["return"] / 1000) != 0
    lab.python(
        "collectors.evaluate", "--checkpoint", lab.run, "--strict", "--video", "clips", "--task", "walk"
    ).finish()
    assert (lab.folder / "clips" / "walk.mp4").stat().st_size > 1000


def test_an_episode_is_dm_controls_own_and_ends_by_truncation():
    env = EnvPool(toy_config({"tasks": [{"dmc": "finger-turn-hard"}]})).take(0)
    from dm_control import suite

    stock, action = suite.load("finger", "turn_hard", {"random": 5}), np.array([0.3, -0.6])
    np.testing.assert_array_equal(env.reset(0, 5), np.hstack(list(stock.reset().observation.values())))
    for _ in range(1000):
        ours, theirs = env.step(action), stock.step(action)
    np.testing.assert_array_equal(ours.observation, np.hstack(list(theirs.observation.values())))
    assert (ours.reward, ours.terminated, ours.truncated) == (theirs.reward, False, True)


def test_dmc10_can_be_made_and_a_wrong_name_gets_a_suggestion(lab):
    pool = EnvPool(mtsac.load_config({"tasks": "dmc10"}))
    assert [len(pool.take(task).reset(0, 0)) for task in range(10)] == [5, 17, 24, 24, 9, 12, 6, 8, 15, 24]
    assert "Did you mean 'walker-walk'" in lab.inline({"tasks": [{"dmc": "walker_walk"}]}).finish(2).output
