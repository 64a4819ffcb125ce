"""Replay stores each frame of a stack once, and samples exactly what plain storage would."""

import functools
from typing import NamedTuple
from unittest import mock

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies

import mtsac
from helpers import drawn, learner_of, toy, train
from mtsac.agents.learner import policy_spec
from mtsac.config.settling import settle
from mtsac.errors import InputError
from mtsac.records.experience import Trajectories, Trajectory
from mtsac.records.spec import PolicySpec
from mtsac.replay.buffer import Replay
from mtsac.replay.rows import row_bytes
from mtsac.settings.schema import SacSettings

SIDE, CAPACITY = 16, 24
# Two stacks with a plain image between them. `id` numbers the observations.
MIXED = {"id": [1], "a": [4, SIDE, SIDE], "b": [SIDE, SIDE, 3], "c": [2, SIDE + 1, SIDE, 3]}


class Run(NamedTuple):
    spec: PolicySpec
    settings: SacSettings


def run_with(shapes, capacity, action_repeat=1):
    keys = {name: {"shape": shape} | ({"dtype": "uint8"} if len(shape) > 1 else {}) for name, shape in shapes.items()}
    external = {"observation": keys, "action": {"shape": [1], "low": -1, "high": 1}, "max_steps": 100}
    settings = {"tasks": [{"name": name, "external": external} for name in ("first", "second")]}
    settings |= {
        "sac.replay_size": capacity,
        "sac.n_step": 3,
        "policy.action_repeat": action_repeat,
        "policy.history": 1,
    }
    config, spaces, *_ = settle(mtsac.load_config(settings))
    return Run(policy_spec(config, spaces), config.sac)


@functools.cache
def uniform_sampler():
    return learner_of({"sac.sampler": "uniform"}).assembly.sampler


def replay_of(run, shares_frames=True, memory=10**9):
    """Return an empty replay. One that shares no frames stores and saves every observation whole."""
    with mock.patch("mtsac.replay.ring.usable_memory", return_value=memory), stacks_are_found(shares_frames):
        return Replay(run.spec, run.settings, uniform_sampler())


def stacks_are_found(found):
    return mock.patch("mtsac.replay.stacks._SMALLEST_PLANE", 1 if found else 10**9)


@functools.cache
def noise(seed, size):
    return np.random.default_rng(seed).integers(256, size=size, dtype=np.uint8)


def observation(spec, number, stride):
    """Return features whose images move on by `stride` frames from one number to the next."""
    features = np.full(spec.feature_size, number, np.float32)
    for field in spec.layout.fields:
        if image := field.image_format:
            height, width, planes = image.shape
            first = number * stride * (3 if planes % 3 == 0 else 1)
            stack = np.stack([noise(first + plane, height * width) for plane in range(planes)], 1)
            features[field.columns] = stack.ravel() / 255
    return features


def chunk_of(spec, first, steps, stride, task=1, expert=None, slice_steps=100):
    features = np.array([observation(spec, first + step, stride) for step in range(steps + 1)])
    expert = np.zeros(steps, bool) if expert is None else np.array(expert)
    slices = []
    for start in range(0, steps, slice_steps):
        end = min(start + slice_steps, steps)
        actions, rewards = np.zeros((end - start, 1), "f"), np.arange(start, end, dtype="f")
        slices.append(Trajectory(task, features[start : end + 1], actions, rewards, False, 1, False, expert[start:end]))
    return Trajectories.join(slices, spec.byte_size)


def every_row(replay, task=1, shares_frames=True):
    size = replay.sizes[task]
    with stacks_are_found(shares_frames):
        return drawn(replay, uniform_sampler(), task, (torch.arange(size) + 0.5) / size)


def saved_bytes(replay):
    return sum(array.nbytes for name, array in replay.state().items() if name.startswith("replay."))


@pytest.fixture(scope="module")
def mixed():
    return run_with(MIXED, CAPACITY)


EPISODES = strategies.fixed_dictionaries(
    {
        "expert": strategies.lists(strategies.sampled_from([False, False, True]), min_size=1, max_size=CAPACITY + 4),
        "stride": strategies.sampled_from([0, 1, 2, 4]),  # a still scene, a true stack, a strided stack, no overlap
        "slice_steps": strategies.sampled_from([1, 2, 100]),
        "hindsight": strategies.booleans(),
    }
)
EVENTS = strategies.lists(
    strategies.one_of(EPISODES, EPISODES, strategies.sampled_from(["resume", "upgrade", "forget", "drop hindsight"])),
    min_size=4,
    max_size=12,
)


def add_episode(replays, spec, first, expert, stride, slice_steps, hindsight):
    chunk = chunk_of(spec, first, len(expert), stride, expert=expert, slice_steps=slice_steps)
    relabelled = chunk_of(spec, first, len(expert), stride, slice_steps=1) if hindsight else None
    for replay in replays:
        replay.add(chunk, relabelled)


def add_demonstrations(replays, spec, steps):
    if steps:
        add_episode(replays, spec, 0, [True] * steps, stride=1, slice_steps=100, hindsight=False)
    for replay in replays:
        replay.rings[1].keep()


@hypothesis.settings(max_examples=40, deadline=None)
@hypothesis.given(strategies.integers(0, 5), EVENTS)
def test_batches_are_those_of_plain_storage_whatever_happens(mixed, kept, events):
    pooled, plain = replay_of(mixed), replay_of(mixed, shares_frames=False)
    assert pooled.tensors["pixels"].shape[2] < plain.tensors["pixels"].shape[2] == mixed.spec.byte_size
    add_demonstrations([pooled, plain], mixed.spec, kept)
    for index, event in enumerate(events, 1):
        if event in ("resume", "upgrade"):  # earlier releases saved what plain storage saves
            saved = (pooled if event == "resume" else plain).state()
            pooled = replay_of(mixed)
            pooled.restore(saved)
        elif event in ("forget", "drop hindsight"):
            for replay in (pooled, plain):
                replay.forget(1, only_relabelled=event == "drop hindsight")
        else:
            add_episode([pooled, plain], mixed.spec, 40 * index, **event)
        found, expected = every_row(pooled), every_row(plain, shares_frames=False)
        assert all(map(torch.equal, found, expected))


@hypothesis.settings(max_examples=40, deadline=None)
@hypothesis.given(strategies.integers(0, 5), EVENTS)
def test_short_of_memory_replay_holds_fewer_rows_and_each_has_its_own_pixels(mixed, kept, events):
    spec, replay = mixed.spec, replay_of(mixed, memory=0)
    add_demonstrations([replay], spec, kept)
    strides = [1]
    for index, event in enumerate(events, 1):
        strides.append(event["stride"] if isinstance(event, dict) else None)
        if event in ("resume", "upgrade"):
            saved, replay = replay.state(), replay_of(mixed, memory=0)
            replay.restore(saved)
        elif event in ("forget", "drop hindsight"):
            replay.forget(1, only_relabelled=event == "drop hindsight")
        else:
            add_episode([replay], spec, 40 * index, **event)
        batch = every_row(replay)
        now, later = batch.features[:, 0].long().tolist(), batch.next_features[:, 0].long().tolist()
        for number, features in zip(now + later, torch.cat([batch.features, batch.next_features]), strict=True):
            assert np.array_equal(features, observation(spec, number, strides[number // 40]))
        assert all(1 <= end - start <= 3 for start, end in zip(now, later, strict=True))
        assert now[:kept] == list(range(kept))
        if isinstance(event, dict):
            assert 40 * index + len(event["expert"]) - 1 in now


def test_short_of_memory_the_oldest_rows_go_but_expert_steps_stay_and_the_user_is_told_once(mixed, caplog):
    spec, replay = mixed.spec, replay_of(mixed, memory=0)
    replay.add(chunk_of(spec, 0, 1, stride=4, expert=[True]))
    for first in range(10, 200, 10):
        replay.add(chunk_of(spec, first, 2, stride=4))
    numbers = every_row(replay).features[:, 0].tolist()
    assert 5 <= len(numbers) < CAPACITY / 2
    assert numbers == [0, *[first + step for first in range(10, 200, 10) for step in (0, 1)][1 - len(numbers) :]]
    assert caplog.text.count("replay holds only about") == 1


def test_demonstrations_or_a_saved_replay_that_do_not_fit_the_memory_are_refused(mixed):
    small, large = replay_of(mixed, memory=0), replay_of(mixed)
    for replay in (small, large):
        replay.add(chunk_of(mixed.spec, 0, 12, stride=4, expert=[True] * 12))
    with pytest.raises(InputError, match=r"demonstrations do not fit.*policy\.image_size"):
        small.rings[1].keep()
    with pytest.raises(InputError, match="Resume on a device with more memory"):
        replay_of(mixed, memory=0).restore(large.state())


@pytest.mark.parametrize(
    ("shape", "frames"), [([4, 84, 84], 4), ([3, 64, 64, 3], 3), ([9, 84, 84], 3), ([84, 84, 4], 4), ([64, 64, 3], 1)]
)
def test_a_stack_takes_the_memory_of_one_frame_although_its_episode_comes_in_slices(shape, frames):
    run = run_with({"camera": shape}, 100)
    spec, replay, frame_bytes = run.spec, replay_of(run), np.prod(shape) / frames
    for first in range(0, 250, 10):
        replay.add(chunk_of(spec, first, 10, stride=1))
    assert frame_bytes < row_bytes(spec) < 1.07 * frame_bytes
    assert frame_bytes < saved_bytes(replay) / 100 < 1.15 * frame_bytes


def test_a_held_action_that_outlasts_the_stack_is_planned_with_whole_observations():
    planned = [row_bytes(run_with({"camera": [4, 84, 84]}, 10, repeat).spec) for repeat in (2, 4)]
    assert planned == pytest.approx([2 * 84 * 84, 4 * 84 * 84], rel=0.05)


def test_a_run_under_gymnasiums_frame_stack_samples_the_stacks_that_the_task_gave(tmp_path):
    wrapper = {"class": "gymnasium.wrappers:FrameStackObservation", "kwargs": {"stack_size": 3}}
    tasks = [toy("spot", "Spot", alone=True) | {"wrappers": [wrapper]}]
    settings = {
        "tasks": tasks,
        "train.total_steps": 120,
        "sac.replay_size": 50,
        "sac.n_step": 1,
        "train.compile": False,
    }
    learner = train(
        tmp_path, settings | {"train.warmup_steps": 100, "train.updates_per_step": 0.4, "sac.sampler": "uniform"}
    )[1]
    batch = every_row(learner.replay, task=0)
    now, later = (features.view(50, 32, 32, 3, 3) for features in (batch.features, batch.next_features))
    assert learner.updates > 0
    assert torch.equal(now[..., 1:, :], later[..., :-1, :])
    assert not torch.equal(now, later)
    assert saved_bytes(learner.replay) < 1.3 * 50 * 32 * 32 * 3


def test_a_policy_that_labels_stored_rows_is_given_their_whole_stacks(mixed):
    replay = Replay(mixed.spec, mixed.settings, uniform_sampler(), labelled=True)
    replay.add(chunk_of(mixed.spec, 0, 5, stride=1))
    policy = mock.Mock(**{"head.greedy.return_value": np.full((5, 1), 0.5)})
    replay.retain(1, policy)
    features, _ = policy.outputs.call_args.args
    np.testing.assert_array_equal(features, [observation(mixed.spec, number, stride=1) for number in range(5)])
    assert every_row(replay).label.flatten().tolist() == [0.5] * 5
