from collections import Counter

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import mtsac
from collectors.collector import Collector
from helpers import fresh_snapshot, toy, toy_config, train, work, write_toy_checkpoint
from mtsac.acting import exploration
from mtsac.acting.exploration import Explorer, Guide, draw_guide
from mtsac.acting.policy import Policy
from mtsac.config.settling import settle
from mtsac.envs.pool import EnvPool
from mtsac.records.experience import StepCount, TaskProgress
from mtsac.records.scores import Outcome
from mtsac.records.snapshot import take_snapshot
from mtsac.service.display import Status
from mtsac.service.monitor import Monitor
from mtsac.service.pacing import Balance
from mtsac.store.checkpoint import read_checkpoint, write_checkpoint
from toys import Trap


def guides_for_the_first_task(successes, share=0.4, episodes=4000):
    progress, rng = [TaskProgress(success, 160, False) for success in successes], np.random.default_rng(0)
    return [draw_guide(0, progress, share, rng) for _ in range(episodes)]


@pytest.mark.parametrize(
    ("successes", "shares"),
    [
        ([0.0, 0.9, 0.3, 0.0], {1: 0.3, 2: 0.1}),
        ([0.5, 1.0], {1: 0.2}),
        ([0.0, 0.25], {1: 0.1}),
        ([1.0, 1.0], {}),
        ([0.0, 0.0], {}),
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


def test_a_guide_acts_within_its_steps_and_the_episode_stays_the_tasks_own(tmp_path, monkeypatch):
    guides = iter([None, Guide(task=1, start=2, stop=5)])
    monkeypatch.setattr(exploration, "draw_guide", lambda *_: next(guides))
    config = toy_config({"tasks": [toy("down", goal=-1.0, lean=0), toy("up", goal=1.0, lean=0)]})
    policy = Policy(fresh_snapshot(config))
    policy.model.tensors()["actor.head.task_bias"][:] = [[-20, -20], [20, -20]]  # -1 and +1, with no noise
    collect = Collector(config, EnvPool(config), lambda: None)
    chunk = collect(work((0, 0)), policy)

    assert chunk.trajectories.tasks == (0, 0)
    assert chunk.trajectories.actions[:, 0].tolist() == [-1] * 12 + [1] * 3 + [-1] * 5
    assert chunk.trajectories.rewards.tolist() == [1] * 12 + [-1] * 3 + [1] * 5


def deviations(settings, stuck=False, spread=1.0, episodes=300):
    """[episodes, 100 steps]"""
    config = toy_config(settings)
    policy, progress = Policy(fresh_snapshot(config)), [TaskProgress(0.0, 100, stuck)] * 2
    explorer, slots = Explorer(episodes, policy.head, np.random.default_rng(0), config.train), np.arange(episodes)
    explorer.progress = progress
    explorer.restart(slots, np.zeros(episodes, int))
    by_step = [
        spread * explorer.draw_noise(slots, episodes) + explorer.draw_pushes(slots, np.full(episodes, step))
        for step in range(100)
    ]
    return np.hstack(by_step)


@pytest.mark.parametrize("hold", [1, 4])
def test_held_noise_keeps_its_size_and_changes_as_rarely_as_asked(hold):
    noise = deviations({"train.noise_hold": hold})
    assert (noise.std(), np.mean(np.diff(noise) != 0)) == pytest.approx((1, 1 / hold), abs=0.03)


def test_a_few_draws_are_held_up_to_the_longest_hold():
    noise = deviations({"train.noise_hold": 2, "train.longest_noise_hold": 32})
    holds = np.diff(np.flatnonzero(np.diff(noise.ravel())))
    assert [np.mean(holds >= length) for length in (2, 8, 16)] == pytest.approx([1 / 2, 1 / 8, 1 / 16], rel=0.3)
    assert holds.max() < 45


@pytest.mark.parametrize(("kind", "varied"), [("Wide", True), ("Pick", False)])
def test_the_warm_up_is_varied_unless_all_actions_are_discrete(kind, varied):
    assert settle(mtsac.load_config({"tasks": [toy("a", kind)]})).config.train.varied_warmup == varied


@pytest.mark.parametrize("varied", [True, False])
def test_each_episode_of_a_varied_warm_up_has_a_size_and_a_hold_of_its_own(varied):
    config, slots = toy_config({"train.varied_warmup": varied}), np.arange(200)
    policy = Policy(fresh_snapshot(config))
    explorer = Explorer(len(slots), policy.head, np.random.default_rng(0), config.train)
    explorer.is_random = True
    explorer.restart(slots, 0 * slots)
    features = np.zeros((len(slots), policy.spec.feature_size), np.float32)
    actions = np.hstack([explorer.decide(policy, features, 0, slots, 0 * slots + step) for step in range(500)])
    sizes, changes = np.abs(actions).mean(1), np.mean(np.diff(actions) != 0, axis=1)
    assert [sizes.min() < 0.1, sizes.max() > 0.65, changes.min() < 0.03] == [varied] * 3
    assert changes.max() > 0.9
    assert np.mean((sizes > 0.4) & (changes < 0.07)) == pytest.approx(0.55 * varied, abs=0.1)  # the bold episodes

    explorer.is_random = False  # the warm-up ends in the middle of these episodes
    assert (explorer.draw_noise(slots, len(slots)) != explorer.draw_noise(slots, len(slots))).all()


@pytest.mark.parametrize(
    ("return_of", "success", "stuck"),
    [
        (lambda episode: 0.0, None, True),
        (lambda episode: -30.0 if episode < 10 else -5.0, None, True),
        (lambda episode: float(episode), None, False),
        (lambda episode: episode - 1e4, None, False),
        (lambda episode: float(episode > 250), None, False),
        (lambda episode: 0.0, True, False),
    ],
    ids=["no reward", "an early gain", "steady gains", "steady gains below 0", "a late gain", "solved"],
)
def test_a_task_without_a_flag_is_stuck_while_its_return_is_on_a_plateau(return_of, success, stuck):
    balance = Balance(1, by_success=False)
    for episode in range(300):
        balance.record([StepCount(0, 10)], [Outcome(0, 10, return_of(episode), success)])
    assert [balance.progress(plateaus_count)[0].stuck for plateaus_count in (True, False)] == [stuck, False]


def test_only_a_stuck_task_is_pushed_late_in_its_share_of_episodes_and_the_pushes_are_held():
    assert not deviations({"train.pushed_share": 0.5}, spread=0).any()
    pushes = deviations({"train.pushed_share": 0.5}, stuck=True, spread=0)
    assert pushes.any(1).mean() == pytest.approx(0.5, abs=0.08)
    assert not pushes[:, :20].any()
    assert all(np.diff(np.flatnonzero(np.diff(episode))).min(initial=5) >= 5 for episode in pushes)


def test_a_task_is_stuck_from_its_hundredth_episode_until_it_succeeds_often_and_the_user_sees_how_long():
    balance = Balance(3, by_success=False)
    for second in range(160):
        outcomes = [Outcome(task, 10, 0.0, success) for task, success in enumerate((False, second > 110, None))]
        balance.record((), outcomes, second)
        assert [one.stuck for one in balance.progress()] == [second >= 99, 99 <= second < 117, False]
    tasks = Monitor(toy_config({"tasks": [toy(name) for name in "abc"]})).by_task(balance.tallies, 160)
    early, late = (Status("", progress, 160, None, 0, {"tasks": tasks}, None, None) for progress in (0.5, 0.8))
    assert (early.stuck(), late.stuck()) == ("", "stuck: a 0:01:01")


@pytest.mark.parametrize(
    ("mechanism", "solved"), [({}, True), ({"train.pushed_share": 0, "sac.success_weight": 1}, False)]
)
def test_a_deceptive_reward_is_overcome_with_the_mechanism_and_not_without(tmp_path, monkeypatch, mechanism, solved):
    monkeypatch.setattr(Trap, "steps_until_it_opens", 3000)
    settings = {"tasks": [toy("trap", "Trap")], "train.total_steps": 12_000, "train.warmup_steps": 40}
    settings |= {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2, "sac.discount": 0.9}
    settings |= {"sac.n_step": 3, "sac.tau": 0.2, "sac.replay_size": 20_000, "sac.batch_size": 128}
    settings |= {"sac.target_entropy": -2, "sac.temperature_learning_rate": 0.03}
    policy = train(tmp_path, settings | mechanism)[0]
    env, act = Trap(), policy.episode("trap")
    observation, _ = env.reset()
    for _ in range(20):
        observation, *_, info = env.step(act(observation))
    assert info["success"] == solved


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
        assert set(state["replay.1.steps"][:, 0]) == ({-1, 1} if guided else {-1})


@pytest.mark.parametrize(("features", "moved"), [("motion", range(7, 18)), ("raw", [*range(7, 18), *range(25, 36)])])
def test_a_guide_sees_the_true_hand_object_and_goal_among_its_own_scenery(monkeypatch, features, moved):
    config = toy_config({"tasks": ["reach-v3", "push-v3"], "policy.features": features})
    policy = Policy(fresh_snapshot(config))
    policy.model.task_mean[:] = torch.tensor([[2], [5]])
    monkeypatch.setattr(exploration, "draw_guide", lambda *_: Guide(task=1, start=0, stop=1))
    backgrounds, first = [suite.background for suite in EnvPool(config).suite_of], np.zeros(1, int)
    explorer = Explorer(1, policy.head, np.random.default_rng(0), config.train, backgrounds)
    explorer.progress = work((0, 1)).progress
    explorer.restart(first, first)
    (seen,), (task,) = explorer.apply_guides(policy, np.ones((1, policy.spec.feature_size), "f"), [0], first, first)
    assert (task, seen.tolist()) == (1, [4 if index in moved else 1 for index in range(len(seen))])
