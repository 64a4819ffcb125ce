"""Replay's rows, rings, statistics and samplers."""

import math

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies

from helpers import drawn, learner_of, stored_rows, toy, train, unscaled
from mtsac.records.experience import Trajectories, Trajectory
from mtsac.replay.batches import sample, tasks_by_share
from mtsac.replay.buffer import Replay


def trajectory(features, rewards=None, task=0, ended=False, **more):
    """Return a trajectory of the toy tasks. One number for an observation is used for both of its features."""
    rewards = np.zeros(len(features) - 1, "f") if rewards is None else np.float32(rewards)
    features = np.float32(features).reshape(len(features), -1) + np.zeros(2, "f")
    return Trajectory(task, features, np.zeros((len(rewards), 1), "f"), rewards, ended, **more)


def fresh(learner):
    """Return an empty replay like the learner's."""
    return Replay(learner.assembly.spec, learner.assembly.settings, learner.assembly.sampler)


def test_n_step_rows_by_hand():
    replay = learner_of({"sac.n_step": 2, "sac.discount": 0.5}).replay
    replay.add(Trajectories.join([trajectory(range(4), [1, 2, 4], ended=True), trajectory(range(10, 14), [1, 2, 4])]))
    rows = stored_rows(replay, 0)[:, 1:-1].tolist()
    assert rows[:3] == [[0, 0, 2, 0.25, 2], [1, 0, 4, 0, 3], [2, 0, 4, 0, 3]]
    assert rows[3:] == [[10, 0, 2, 0.25, 12], [11, 0, 4, 0.25, 13], [12, 0, 4, 0.5, 13]]


@pytest.fixture(scope="module")
def small():
    return learner_of({"sac.replay_size": 11, "sac.n_step": 3})


@hypothesis.given(
    strategies.integers(0, 4),
    strategies.lists(
        strategies.integers(1, 14) | strategies.sampled_from(["resume", "relabel", "forget"]), max_size=25
    ),
)
def test_a_ring_holds_its_kept_rows_and_the_latest_others_whatever_happens(small, kept, events):
    replay, expected, first = fresh(small), [], 0
    for event in ["keep"] * bool(kept) + events:
        if event == "resume":
            state, replay = replay.state(), fresh(small)
            replay.restore(state)
        elif event == "forget":
            replay.forget(0, only_relabelled=True)
            expected = [row for row in expected if row[0] >= 0]
        else:
            length = {"keep": kept, "relabel": 1}.get(event, event)
            relabelled = Trajectories.join([trajectory([-first - 1, -first - 2])]) if event == "relabel" else None
            replay.add(Trajectories.join([trajectory(range(first, first + length + 1))]), relabelled)
            expected += [(-first - 1, -first - 2)] * bool(relabelled)
            expected += [(first + step, first + min(step + 3, length)) for step in range(length)]
            expected, first = expected[:kept] + expected[kept:][kept - 11 :], first + 100
            if event == "keep":
                replay.rings[0].keep()
        assert sorted(map(tuple, stored_rows(replay, 0)[:, [0, -1]])) == sorted(expected)


def test_an_observation_is_stored_once_and_in_its_own_type(tmp_path):
    tasks = [toy("picture", shape=[20, 20], dtype="uint8", length=50)]
    learner = train(tmp_path, {"tasks": tasks, "train.total_steps": 500, "sac.replay_size": 200, "sac.n_step": 2})[1]
    stored = sum(array.nbytes for name, array in learner.replay.state().items() if name.startswith("replay."))
    assert 200 * 400 < stored < 1.1 * 200 * 400
    assert set(
        (255 * drawn(learner.replay, learner.assembly.sampler, 0, torch.rand(9)).features).flatten().tolist()
    ) == {0, 1}


@pytest.mark.parametrize("sampler", ["success", "prioritized"])
def test_a_task_saved_without_its_rows_starts_empty_and_is_refilled_without_being_counted_twice(sampler):
    learner = learner_of({"sac.sampler": sampler, "sac.normalize_rewards": True})
    chunks = [
        Trajectories.join([trajectory(range(9), range(8), task), trajectory([7, 8], [5], task, solved=True)])
        for task in (0, 1)
    ]
    original, resumed = learner.replay, fresh(learner)
    for chunk in chunks:
        original.add(chunk)
    original.refresh([1, 1])
    saved = original.state(without_rows_of=[1])
    assert not [name for name in saved if name.startswith("replay.1.")]
    resumed.restore(saved)
    resumed.refresh([1, 1])
    assert resumed.sizes.tolist() == [9, 0]
    assert resumed.tensors["cumulative_shares"].tolist() == [1, 1]
    assert resumed.tensors["reward_scale"].tolist() == pytest.approx([0.2, 0.2])
    resumed.add(chunks[1], count_in_statistics=False)
    resumed.refresh([1, 1])
    np.testing.assert_equal(resumed.state(), original.state())


def test_each_task_is_standardised_by_its_own_statistics_with_a_floor():
    replay = learner_of().replay
    replay.add(Trajectories.join([trajectory([[1000, 5], [1004, 5]] * 2, task=1)] * 2))
    replay.refresh([1, 1])
    assert replay.tensors["mean"].tolist() == [[0, 0], [1002, 5]]
    assert replay.tensors["scale"].flatten().tolist() == pytest.approx([1, 1, 1 / 2, 1 / 0.03])


@pytest.mark.parametrize("sampler", ["success", "uniform", "prioritized"])
def test_batches_follow_the_weights_and_hold_only_stored_rows(sampler):
    learner = learner_of({"sac.normalize_rewards": True, "sac.sampler": sampler})
    replay = learner.replay
    replay.tensors["steps"].fill_(math.nan)
    replay.add(Trajectories.join([trajectory([0] * 4, [reward] * 3, task) for task, reward in enumerate((4.0, 0.01))]))
    replay.refresh([3, 1])
    for draw in (0.0, 0.5, 1 - 2**-24):
        tasks = tasks_by_share(replay.tensors, torch.full((2,), draw), 32)
        batch = sample(replay.tensors, learner.assembly.sampler, *tasks, torch.full((64,), draw), unscaled(replay))
        assert batch.task.bincount().tolist() == pytest.approx([48, 16], abs=2)
        assert batch.reward.tolist() == pytest.approx([(1.0, 0.1)[task] for task in batch.task])
        assert batch.weight.tolist() == pytest.approx([1] * 64)


@pytest.mark.parametrize(("failures", "share"), [(199, 20 / 219), (9, 0.3), (1, 0.5)])
def test_a_rare_success_is_sampled_more_with_all_its_slices_and_is_stored_once(failures, share):
    def sampled(replay):
        return drawn(replay, learner.assembly.sampler, 0, torch.arange(9000) / 9000).reward.mean()

    learner = learner_of({"sac.replay_size": 4 * (failures + 1)})
    replay, resumed = learner.replay, fresh(learner)
    replay.add(
        Trajectories.join([trajectory([0] * 3, [1, 1], episode=7), *[trajectory([0] * 3, episode=8)] * 2 * failures])
    )
    replay.add(Trajectories.join([trajectory([0] * 3, [1, 1], episode=7, solved=True)]))
    assert sampled(replay) == pytest.approx(share, abs=0.002)
    resumed.restore(replay.state())
    assert sampled(resumed) == pytest.approx(share, abs=0.002)
    replay.add(Trajectories.join([trajectory([0] * 3, episode=9)] * 2 * (failures + 1)))  # over the success
    assert sampled(replay) == 0


def test_priorities_set_how_often_a_row_is_drawn_and_weights_undo_that():
    learner = learner_of({"sac.sampler": "prioritized", "sac.sampler_kwargs": {"alpha": 1, "beta": 1}})
    replay, rows = learner.replay, torch.arange(300)
    replay.add(Trajectories.join([trajectory(range(301))]))
    replay.refresh([1, 1])
    replay.report(0 * rows, rows, torch.where(rows == 200, 100.0**2, 1.0) / 2)  # errors of 100 and of 1
    replay.add(Trajectories.join([trajectory([300, 301])]))  # a new row gets the highest priority
    batch = drawn(replay, learner.assembly.sampler, 0, (torch.arange(4990) + 0.5) / 4990)
    counts = batch.features[:, 0].long().bincount()
    assert counts.tolist() == pytest.approx([10] * 200 + [1000] + [10] * 99 + [1000], abs=1)
    assert batch.place.bincount(batch.weight).tolist() == pytest.approx([4990 / 301] * 301, rel=0.11)


def test_in_a_run_priorities_follow_the_critics_errors(tmp_path):
    tasks = [toy("a", "Counting", length=10)]  # the later the step, the larger its reward
    settings = {"tasks": tasks, "sac.sampler": "prioritized", "train.total_steps": 200, "train.updates_per_step": 0.4}
    replay = train(tmp_path, settings | {"sac.critic_learning_rate": 1e-9, "train.warmup_steps": 150})[1].replay
    priorities = replay.tensors["sampler.priorities"].flatten()[:100].view(10, 10).median(0).values
    assert priorities.tolist() == pytest.approx(((2**0.5 * np.arange(1, 11)) ** 0.6).tolist(), rel=0.15)
