"""DeepMind Control tasks, lean and stock."""

import sys

import numpy as np
import pytest

import mtsac
from helpers import toy_config
from mtsac.envs.pool import EnvPool
from mtsac.records.scores import Start

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 13), reason="dm_control cannot be installed there")


def flat(observation):
    return np.concatenate(list(observation.values()), axis=None)


def test_a_run_on_different_bodies_is_scored_by_normalised_return_and_can_be_filmed(lab):
    tasks = [{"dmc": "cup-catch"}, {"name": "walk", "dmc": "quadruped-walk"}, {"dmc": "point_mass-easy"}]
    short = {"train.total_steps": 120, "train.episode_steps": 20, "eval.max_steps": 6, "eval.episodes": 1}
    assert "will not repeat" not in lab.inline(short | {"tasks": tasks}).finish().output
    score = lab.evaluations()[-1]
    assert score["normalised"] == pytest.approx(score["return"] / 1000) != 0
    lab.python(
        "collectors.evaluate", "--checkpoint", lab.run, "--strict", "--video", "clips", "--task", "walk"
    ).finish()
    assert (lab.folder / "clips" / "walk.mp4").stat().st_size > 1000


LARGE_DOMAINS = {"dog", "humanoid_CMU"}  # their models take seconds to load


@pytest.mark.parametrize("large", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["small", "large"])
def test_every_task_steps_as_dm_controls_own_does_to_the_bit(large):
    from mtsac.envs.dmc.suite import _import_suite

    suite, rng = _import_suite(), np.random.default_rng(0)
    for domain, task in [pair for pair in suite.ALL_TASKS if (pair[0] in LARGE_DOMAINS) == large]:
        env = EnvPool(toy_config({"tasks": [{"dmc": f"{domain}-{task.replace('_', '-')}"}]})).take(0)
        stock = suite.load(domain, task, {"random": 0})
        stock.physics._make_rendering_contexts = lambda: None
        stock.task.random.seed(5)
        np.testing.assert_array_equal(env.reset(Start(0, 5)), flat(stock.reset().observation))
        for action in rng.uniform(-0.8, 0.8, (15, *stock.action_spec().shape)):
            ours, theirs = env.step(action), stock.step(action)
            np.testing.assert_array_equal([ours.reward, *ours.observation], [theirs.reward, *flat(theirs.observation)])


def test_an_episode_ends_by_truncation():
    env = EnvPool(toy_config({"tasks": [{"dmc": "cartpole-balance"}]})).take(0)
    env.reset(Start(0, 5))
    step = env.step(np.zeros(1), repeat=2000)
    assert (step.steps, step.terminated, step.truncated) == (1000, False, True)


@pytest.mark.libraries
def test_dmc10_can_be_made_and_a_wrong_name_gets_a_suggestion(lab):
    pool = EnvPool(mtsac.load_config({"tasks": "dmc10"}))
    assert [len(pool.take(task).reset(Start(0, 0))) for task in range(10)] == [5, 17, 24, 24, 9, 12, 6, 8, 15, 24]
    assert "Did you mean 'walker-walk'" in lab.inline({"tasks": [{"dmc": "walker-wlak"}]}).finish(2).output
