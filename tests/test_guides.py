from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.turns import Turns
from collectors.chunks import Collector
from helpers import toy, toy_config, write_toy_checkpoint
from mtsac.core.settings import TrainSettings
from mtsac.core.snapshot import take_snapshot
from mtsac.policy.policy import Policy
from mtsac.service.collection.guides import draw_guide
from mtsac.service.collection.pacing import TaskTally
from mtsac.store.checkpoint import read_checkpoint, write_checkpoint
from mtsac.suites.pool import EnvPool
from mtsac.wire.messages import Act, Guide


def guides_for_the_first_task(successes, share=0.4, episodes=4000):
    tallies, rng = [TaskTally(success=success, length=160) for success in successes], np.random.default_rng(0)
    return [draw_guide(0, tallies, TrainSettings(guided_share=share), rng) for _ in range(episodes)]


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
    config = toy_config({"tasks": [toy("down", goal=-1.0, lean=0), toy("up", goal=1.0, lean=0)]})
    policy = Policy(Turns(config, tmp_path).training.latest)
    policy.model.tensors()["actor.head.task_bias"][:] = [[-20, -20], [20, -20]]  # -1 and +1, with no noise
    collect = Collector(config, EnvPool(config), lambda: None)
    chunk = collect(Act(ticket=1, tasks=(0, 0), seed=0, guides=(None, Guide(task=1, start=2, stop=5))), policy)

    assert chunk.trajectories.tasks == (0, 0)
    assert chunk.trajectories.actions[:, 0].tolist() == [-1] * 12 + [1] * 3 + [-1] * 5
    assert chunk.trajectories.rewards.tolist() == [1] * 12 + [-1] * 3 + [1] * 5


def test_the_trainer_sends_guides_for_the_failing_task_alone(tmp_path):
    training = Turns(toy_config({"train.guided_share": 1.0, "workers.chunk_episodes": 6}), tmp_path).training
    training.balance.tallies[0].success, training.balance.tallies[1].success = 1.0, 0.0
    work = training.new_work(ahead=False)
    assert [(task, guide.task) for task, guide in zip(work.tasks, work.guides, strict=True) if guide] == [(1, 0)] * 3


@pytest.mark.parametrize(("share", "guided"), [(1.0, True), (0.0, False)])
def test_in_a_run_a_failing_task_gets_its_guides_actions_as_its_own_experience(lab, share, guided):
    """The actor is held still: it always gives +1 for the solved task, and -1 for the failing one."""
    tasks = [toy("solved", goal=1.0, lean=0, flag="success"), toy("failing", goal=5.0, flag="success")]
    parent = read_checkpoint(write_toy_checkpoint(lab.folder / "parent", toy_config({"tasks": tasks})))
    tensors = parent.snapshot.tensors | {"actor.head.task_bias": np.float32([[20, -20], [-20, -20]])}
    snapshot = take_snapshot(0, parent.snapshot.spec, tensors)
    write_checkpoint(lab.folder / "parent", replace(parent, snapshot=snapshot, evaluation=None))
    settings = {"tasks": tasks, "train.guided_share": share, "train.actor_freeze_updates": 1000}
    lab.inline(settings | {"train.total_steps": 600}, "--init-from", "parent").finish()
    with np.load(max((lab.run / "resume").glob("state-*"))) as state:
        assert set(state["replay.1"][:, 2]) == ({-1, 1} if guided else {-1})


@pytest.mark.parametrize(("features", "moved"), [("motion", range(7, 18)), ("raw", ())])
def test_a_guide_sees_the_true_hand_object_and_goal_among_its_own_scenery(tmp_path, features, moved):
    config = toy_config({"tasks": ["reach-v3"], "policy.features": features})
    spec = Turns(config, tmp_path).training.latest.spec
    ones = np.ones(spec.feature_size, np.float32)
    seen = spec.features().as_seen_in(ones, own_mean=2 * ones, other_mean=5 * ones)
    assert seen.tolist() == [4 if index in moved else 1 for index in range(len(ones))]
