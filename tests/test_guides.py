from collections import Counter

import numpy as np
import pytest

from benchmarks.turns import Turns
from collectors.chunks import Collector
from helpers import toy, toy_config
from mtsac.core.features import as_seen_in
from mtsac.core.settings import Train
from mtsac.policy.policy import Policy
from mtsac.service.collection.guides import draw_guide
from mtsac.service.collection.pacing import TaskTally
from mtsac.suites.pool import Suite
from mtsac.wire.messages import Act, Guide


def guides_for_the_first_task(successes, share=0.4, episodes=4000):
    tallies, rng = [TaskTally(success=success, length=160) for success in successes], np.random.default_rng(0)
    return [draw_guide(0, tallies, Train(guided_share=share), rng) for _ in range(episodes)]


@pytest.mark.parametrize(
    ("successes", "shares"),
    [
        ([0.0, 0.9, 0.3, 0.0], {1: 0.3, 2: 0.1}),
        ([0.5, 1.0], {1: 0.2}),
        ([0.0, 0.25], {1: 0.1}),
        ([1.0, 1.0], {}),
        ([0.0, 0.0], {}),
        ([None, None], {}),
        ([0.5], {}),
    ],
)
def test_guiding_grows_with_the_tasks_failure_and_the_guides_success(successes, shares):
    drawn = guides_for_the_first_task(successes)
    counts = Counter(guide.task for guide in drawn if guide)
    assert {task: count / len(drawn) for task, count in counts.items()} == pytest.approx(shares, abs=0.02)


def test_half_of_the_guides_open_their_episode_and_none_acts_for_all_of_it():
    drawn = guides_for_the_first_task([0.0, 1.0], share=1.0)
    assert np.mean([guide.start == 0 for guide in drawn]) == pytest.approx(0.5, abs=0.03)
    assert all(guide.start <= 120 and 19 <= guide.stop - guide.start <= 121 for guide in drawn)


def test_a_guide_acts_within_its_steps_and_the_episode_stays_the_tasks_own(tmp_path):
    config = toy_config({"tasks": [toy("down", goal=-1.0), toy("up", goal=1.0)]})
    policy = Policy(Turns(config, tmp_path).training.latest)
    policy.model.tensors()["actor.head.task_bias"][:] = [[-20, -20], [20, -20]]  # -1 and +1, with no noise
    collect = Collector(config, Suite(config.tasks, config.metaworld), lambda: None)
    chunk = collect(Act(ticket=1, tasks=(0, 0), seed=0, guides=(None, Guide(task=1, start=2, stop=5))), policy)

    assert chunk.trajectories.tasks == (0, 0)
    assert chunk.trajectories.actions[:, 0].tolist() == [-1] * 12 + [1] * 3 + [-1] * 5
    assert chunk.trajectories.rewards.tolist() == [1] * 12 + [-1] * 3 + [1] * 5


def test_the_trainer_sends_guides_for_the_failing_task_alone(tmp_path):
    training = Turns(toy_config({"train.guided_share": 1.0, "workers.chunk_episodes": 6}), tmp_path).training
    training.balance.tallies[0].success, training.balance.tallies[1].success = 1.0, 0.0
    work = training.new_work(ahead=False)
    assert [(task, guide.task) for task, guide in zip(work.tasks, work.guides, strict=True) if guide] == [(1, 0)] * 3


def test_guides_reach_real_collectors(lab):
    tasks = [toy("solved", "Flash"), toy("failing", goal=5.0, flag="success")]
    output = lab.train({"tasks": tasks, "train.guided_share": 1.0}).finish().output
    last = lab.metrics()[-1]["tasks"]
    assert last["solved"]["success"] > 0.5 > last["failing"]["success"]
    assert "warning" not in output


@pytest.mark.parametrize(("features", "moved"), [("motion", range(7, 18)), ("raw", ())])
def test_a_guide_sees_the_true_hand_object_and_goal_among_its_own_scenery(tmp_path, features, moved):
    config = toy_config({"tasks": ["reach-v3"], "policy.features": features})
    spec = Turns(config, tmp_path).training.latest.spec
    ones = np.ones(spec.feature_size, np.float32)
    seen = as_seen_in(spec, ones, own_mean=2 * ones, other_mean=5 * ones)
    assert seen.tolist() == [4 if index in moved else 1 for index in range(len(ones))]
