"""A VectorEnv as a task."""

from collections import defaultdict
from contextlib import closing

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium.vector.utils import batch_space, iterate

import mtsac
from collectors.collector import Collector
from collectors.evaluator import play_all
from helpers import fresh_snapshot, needs_cuda, stored_rows, toy, toy_config, work, write_toy_checkpoint
from mtsac.acting.policy import Policy
from mtsac.agents.learner import make_learner
from mtsac.config.settling import settle
from mtsac.datasets.readers import require_datasets
from mtsac.envs.pool import EnvPool
from mtsac.records.scores import Plan
from mtsac.settings import schema
from mtsac.spaces.structure import rebuild
from mtsac.store.checkpoint import read_checkpoint

MODES = "NextStep", "SameStep", "Disabled"


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(schema, "SLICE_STEPS", 12)


def batch(maker="counters", **kwargs):
    return {"name": "batch", "vector": f"batches:{maker}", "kwargs": kwargs}


def prepared(task, settings=None):
    config = settle(toy_config({"tasks": [task], "sac.discount": 0.5} | (settings or {})))[0]
    return config, Policy(fresh_snapshot(config))


def collected(task, settings=None, chunks=3, most_steps=10**6):
    """The chunks, and their rows in replay: observation, action, reward, discount and next observation."""
    config, policy = prepared(task, settings)
    learner = make_learner(config, policy.spec)
    with closing(EnvPool(config)) as pool:
        collect = Collector(config, pool, lambda: None)
        found = [collect(work((0, 0), seed, most_steps=most_steps), policy) for seed in range(chunks)]
    for chunk in found:
        assert not chunk.faults, chunk.faults[0].traceback
        learner.take(chunk, 0)
    return found, stored_rows(learner.replay, 0), learner


def real_rows(steps, mode, members=3, repeat=1):
    """What so many steps of each member should give, without the action."""
    for member in range(members):
        episode = age = 0
        for _ in range(steps):
            if age == 2 + member:
                episode, age = episode + 1, 0
                if mode == "NextStep":
                    continue
            age += 1
            if age % repeat == 0 or age == 2 + member:
                first, falls = (age - 1) // repeat * repeat, age == 2 + member and episode % 2 == 0
                paid = sum(100 + step for step in range(first + 1, age + 1)) / repeat
                if falls and first:  # a success that ends an episode earns twice the decision before it, for ever
                    paid = 2 * sum(100 + first - step for step in range(repeat)) / repeat / (1 - 0.5)
                yield member, episode, first, paid, 0.5 * (not falls), member, episode, age


def without_action(rows):
    return sorted(map(tuple, np.delete(rows, 3, 1).tolist()))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "kwargs",
    [{}, {"by_parts": True}, {"device": "cpu"}, pytest.param({"device": "cuda"}, marks=needs_cuda)],
    ids=["plain", "dict", "torch", "cuda"],
)
def test_replay_holds_each_real_step_once_and_nothing_else(mode, kwargs):
    chunks, rows, learner = collected(batch(mode=mode, **kwargs), {"log.info": ["age"]})
    expected = sorted(real_rows(24, mode))
    assert without_action(rows) == expected
    assert sum(chunk.steps for chunk in chunks) == len(expected)
    assert learner.replay.rings[0].solved[: len(rows)].tolist() == [
        episode % 2 == 0 and (member, episode, 2 + member) in {row[-3:] for row in expected}
        for member, episode in rows[:, :2].tolist()
    ]
    ends = [row for row in expected if row[-1] == 2 + row[0]]
    outcomes = [(one.steps, one.total_reward, one.success) for chunk in chunks for one in chunk.outcomes]
    assert sorted(outcomes) == sorted((n, 100 * n + n * (n + 1) / 2, episode % 2 == 0) for *_, episode, n in ends)
    assert chunks[0].step_counts[0].info == {"age": 1.0}


@pytest.mark.parametrize(("mode", "last"), [("SameStep", "hidden"), ("SameStep", "unsaid"), ("NextStep", "unsaid")])
def test_without_a_last_observation_only_the_row_of_a_time_out_is_dropped(mode, last):
    _, rows, _ = collected(batch(mode=mode, last=last))
    expected = [
        row if row[4] else (*row[:-1], row[2])  # a terminal step's next observation counts for nothing
        for row in real_rows(24, mode)
        if not (row[4] and row[-1] == 2 + row[0])
    ]
    assert without_action(rows) == sorted(expected)


@pytest.mark.parametrize("mode", MODES)
def test_each_member_holds_its_action_from_its_own_episodes_start(mode):
    _, rows, _ = collected(batch(mode=mode), {"policy.action_repeat": 2})
    assert without_action(rows) == sorted(real_rows(24, mode, repeat=2))


def test_final_observations_and_infos_may_be_lists():
    chunks, rows, _ = collected(batch("listing"))
    assert without_action(rows) == sorted(real_rows(24, "SameStep"))
    assert {outcome.success for chunk in chunks for outcome in chunk.outcomes} == {True, False}


def test_n_step_sums_stay_within_an_episode_and_returns_are_seen_across_slices(monkeypatch):
    monkeypatch.setattr(schema, "SLICE_STEPS", 1)
    settings = {"sac.n_step": 2, "sac.normalize_returns": True, "sac.discount": 0.99}
    _, rows, learner = collected(batch(members=20, succeeds=False), settings)
    ahead = rows[:, -1] - rows[:, 2]
    assert (rows[:, :2] == rows[:, -3:-1]).all()
    assert rows[:, 4] == pytest.approx(101 + rows[:, 2] + (ahead == 2) * 0.99 * (102 + rows[:, 2]))
    largest = sum(0.99 ** (21 - step) * (100 + step) for step in range(1, 22))
    assert learner.replay.rewards.state()["largest_return"][0] == pytest.approx(largest)


def test_a_chunk_takes_no_more_than_is_left_and_long_episodes_are_cut():
    chunks, rows, _ = collected(batch(), chunks=1, most_steps=7)
    assert (chunks[0].steps, len(rows)) == (7, 7)
    chunks, rows, _ = collected(batch(), {"train.episode_steps": 3})
    assert rows[:, -1].max() == 3
    assert {one.steps for chunk in chunks for one in chunk.outcomes if one.cut} == {3}


@pytest.mark.parametrize("mode", MODES)
def test_a_correction_is_what_replay_holds_and_is_never_the_policys_success(mode):
    chunks, rows, learner = collected(batch(mode=mode, helped=True))
    shown = learner.replay.tensors["demonstration"][0, : len(rows)].numpy()
    assert (shown == ((rows[:, 0] < 2) & (rows[:, -1] == 2))).all()
    assert set(rows[shown, 3]) == {0.25}
    assert {one.steps for chunk in chunks for one in chunk.outcomes if one.success} == {4}


@pytest.mark.parametrize("mode", MODES)
def test_whole_episodes_begin_staggered_after_short_unreported_ones_and_reach_their_ends(mode, monkeypatch):
    monkeypatch.setattr(schema, "SLICE_STEPS", 1000)
    chunks, rows, _ = collected(batch(members=4, first=98, mode=mode), {"train.episode_steps": 160}, chunks=1)
    lengths = defaultdict(dict)
    for member, episode, *_, age in rows.tolist():
        lengths[member][episode] = max(lengths[member].get(episode, 0), age)
    for member, short_episodes in zip(range(98, 102), (4, 8, 12, 0), strict=True):
        assert list(lengths[member].values())[: short_episodes + 2] == [10] * short_episodes + [member + 2] * 2
    assert {(one.steps, one.cut) for one in chunks[0].outcomes} == {(100 + extra, False) for extra in range(4)}
    assert (rows[:, :2] == rows[:, -3:-1]).all()


def test_a_same_step_batch_whose_members_reuse_their_observations_array_is_refused():
    kwargs = {"id": "toys:Thrifty-v0", "num_envs": 2, "vector_kwargs": {"autoreset_mode": "SameStep"}}
    with pytest.raises(mtsac.InputError, match="'final_obs' shows the next episode's start"):
        prepared({"name": "a", "vector": "gymnasium:make_vec", "kwargs": kwargs})


def test_a_member_that_breaks_loses_only_the_rest_of_its_episode():
    chunks, rows, _ = collected(batch(breaks=True))
    assert without_action(rows) == sorted(row for row in real_rows(24, "NextStep") if row[0] != 1 or row[-1] == 1)
    assert {one.steps for chunk in chunks for one in chunk.outcomes if one.void} == {1}


@pytest.mark.parametrize("mode", MODES)
def test_short_episodes_are_not_favoured_in_a_score(mode):
    config, policy = prepared(batch(mode=mode))
    with closing(EnvPool(config)) as pool:
        outcomes, _ = play_all(pool, policy, Plan(7, 0, 100, False), 0, range(7), lambda: None)
        cut, _ = play_all(pool, policy, Plan(3, 0, 3, False), 0, range(3), lambda: None)
    assert [(one.steps, one.total_reward, one.success) for one in outcomes] == (
        [(2, 203, True), (3, 306, True), (4, 410, True)] * 3
    )[:7]
    assert [(one.steps, one.cut, one.success) for one in cut] == [(2, False, True), (3, False, True), (3, True, False)]


def test_a_batchs_features_are_those_of_its_members_one_by_one():
    config, policy = prepared(batch("mixed"), {"sac.target_entropy": -1.0})
    with closing(EnvPool(config)) as pool:
        observations = pool.simulator(0).reset(0)
        assert not Collector(config, pool, lambda: None)(work((0,)), policy).faults
    space, reader = rebuild(policy.spec.spaces.structure), policy.spec.reader(0)
    each = list(iterate(batch_space(space, len(features := reader.read_starts(observations))), observations))
    assert features == pytest.approx(reader.read_starts(each))
    assert features == pytest.approx(reader.read_starts([gymnasium.spaces.flatten(space, one) for one in each]))


def test_a_run_learns_from_a_batch_beside_a_single_task_and_its_score_repeats(lab):
    settings = {"tasks": [batch("targets"), toy("single", goal=-0.5, flag="success")], "train.total_steps": 3001}
    lab.inline(settings | {"train.updates_per_step": 0.2, "eval.episodes": 6}).finish()
    assert lab.latest("env_steps") == 3001
    assert lab.latest("updates") == pytest.approx(0.2 * 2901, abs=2)
    assert all(1300 < task["steps"] < 1700 for task in lab.latest("tasks").values())
    checkpoint = read_checkpoint(lab.best)
    assert checkpoint.config.sac.discount == 0.99  # the single task has no time limit to go by
    assert min(task.mean_return for task in checkpoint.evaluation.tasks.values()) > 7.5
    assert "--trust-imports" in lab.call("collectors.evaluate", "--checkpoint", lab.best).finish(2).output
    lab.call("collectors.evaluate", "--checkpoint", lab.best, "--trust-imports", "--strict").finish()


def test_a_simulator_that_is_seeded_only_when_made_repeats_its_scores_and_has_unseen_starts():
    config, policy = prepared(batch("SeededOnce"))
    with closing(EnvPool(config)) as pool:
        first, other, again = (
            play_all(pool, policy, Plan(6, seed, 100, False), 0, range(6), lambda: None)[0] for seed in (1, 2, 1)
        )
    assert first == again
    assert len({one.start for one in first + other}) == 12


def test_a_simulator_that_takes_no_seed_is_said_not_to_repeat(caplog):
    prepared(batch("Unseeded"))
    assert "its scores will not repeat" in caplog.text


def test_a_deterministic_run_on_a_batch_repeats(lab):
    settings = {"tasks": [batch("targets")], "train.deterministic": True, "train.total_steps": 400}
    runs = [lab.folder / name for name in "ab"]
    for run in runs:
        lab.inline(settings, run=run).finish()
    assert len({read_checkpoint(run / "final.safetensors").snapshot.digest for run in runs}) == 1


def test_a_recorded_dataset_has_no_step_whose_observation_was_not_given(lab):
    file = write_toy_checkpoint(lab.folder / "policy", prepared(batch("targets", hides_last=True))[0])
    lab.call(
        "collectors.record", "--checkpoint", file, "--out", lab.folder / "data", "--episodes", 1, "--trust-imports"
    ).finish()
    (dataset,) = require_datasets(lab.folder / "data")
    assert len(minari.MinariDataset(dataset.path)[0].actions) == 9


def test_gymnasiums_own_batches_give_their_limit_and_lose_their_normalizers():
    task = {"name": "swing", "vector": "gymnasium:make_vec", "kwargs": {"id": "Pendulum-v1", "num_envs": 2}}
    scaled = task | {"wrappers": [{"class": "gymnasium.wrappers.vector:NormalizeObservation"}]}
    config = settle(mtsac.load_config({"tasks": [scaled]})).config
    assert (config.sac.discount, config.tasks[0].unwrap) == (0.975, ("NormalizeObservation",))
    with closing(mtsac.make_task(config, "swing")) as env, closing(gymnasium.make("Pendulum-v1")) as stock:
        assert (env.reset(seed=3)[0] == stock.reset(seed=3)[0]).all()


@pytest.mark.parametrize(
    ("task", "settings", "said"),
    [
        (batch("targets", scaled=True), {}, "NormalizeObservation, whose statistics no checkpoint would hold"),
        ({"name": "a", "vector": "toys:Target"}, {}, "gives no VectorEnv"),
        ({"name": "a", "vector": "envpool"}, {}, "must be 'module:callable'"),
        ({"name": "a", "vector": "batches:targets", "gym": "Pendulum-v1"}, {}, "has no 'gym'"),
        ({"name": "a", "suite": "batches:Batches"}, {}, "is a batch of environments"),
        (batch(), {"algorithm": "a3c"}, "cannot take a batched simulator"),
    ],
)
def test_what_cannot_work_is_refused_at_once(task, settings, said):
    with pytest.raises(mtsac.InputError, match=said):
        settle(toy_config({"tasks": [task]} | settings))
