"""A run that is not learning says why. Two kinds of task that used to teach the wrong thing are learned rightly."""

import json

import gymnasium
import numpy as np
import pytest

import mtsac
from helpers import fresh_snapshot, toy_config, train
from mtsac.records.experience import Trajectories, Trajectory, Transitions
from mtsac.records.scores import Outcome, summarise
from mtsac.replay.episodes import TrajectoryBuilder
from mtsac.service.diagnosis import Diagnosis
from mtsac.service.hidden_state import Stretch, earlier_steps_help
from mtsac.store.checkpoint import read_checkpoint

LEARNING = {"train.total_steps": 4000, "train.updates_per_step": 0.1, "sac.actor_learning_rate": 0.01}


def cart(flaw, **entry):
    return {"tasks": [{"name": "cart", "gym": "flawed_tasks:Cart-v0", "kwargs": {"flaw": flaw}, **entry}]}


def findings_in(output):
    return [line for line in output.splitlines() if "task 'cart': " in line]


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("no reward", "no reward has ever varied: every step has paid 0."),
        ("frozen", "the observation key 'position' has never changed"),
        ("no speed", "Set 'policy.history: 4'"),
        ("wearing out", "the policy is worse than it began"),
        ("terminated", "add 'time_limit: 40'"),
    ],
)
def test_a_flaw_is_named_once_and_inspect_repeats_it(lab, flaw, words):
    (finding,) = findings_in(lab.inline(cart(flaw) | LEARNING).finish().output)
    assert words in finding
    assert findings_in(lab.inline(cart(flaw) | LEARNING | {"train.total_steps": 5200}).finish().output) == []
    (shown,) = findings_in(lab.call("mtsac", "inspect", lab.run).finish().output)
    assert words in shown
    (listed,) = json.loads(lab.call("mtsac", "inspect", lab.run, "--json").finish().output)["findings"]
    assert words in listed


def findings_after(settings, returns, progress, scores=(), success=None):
    """Show a run's diagnosis episodes of two steps, whose first reward is always 0."""
    config, rows = toy_config(settings), np.arange(9, dtype=np.float32).reshape(3, 3) / 10
    spec = fresh_snapshot(config).spec
    diagnosis = Diagnosis(config, spec)
    for version, score in enumerate(scores):
        diagnosis.add_evaluation(summarise(version, "", 0, 0, {config.task_names[0]: [Outcome(0, 2, score, success)]}))
    for index, total in enumerate(returns):
        steps = Trajectory(0, rows[:, : spec.feature_size], rows[1:, :1], np.float32([0, total]), False)
        outcomes, trajectories = (Outcome(0, 2, total, None),), Trajectories.join([steps])
        chunk = Transitions(version=0, ticket=0, step_counts=(), outcomes=outcomes, trajectories=trajectories)
        diagnosis.add(chunk, progress if index == len(returns) - 1 else 0.0)
    return list(diagnosis.records[0].findings)


@pytest.mark.parametrize(
    ("guided_share", "progress", "found"), [(0, 0.3, ["reward"]), (1, 0.3, []), (1, 0.8, ["reward"])]
)
def test_a_task_that_gets_help_has_time_to_find_its_first_reward(guided_share, progress, found):
    assert findings_after({"train.guided_share": guided_share}, [0.0] * 20, progress) == found


@pytest.mark.parametrize(("spoilt", "found"), [(7, []), (10, ["worse"])])
def test_a_policy_is_not_called_worse_because_some_of_its_episodes_were_pushed(spoilt, found):
    assert findings_after({}, [9.0] * (20 - spoilt) + [1.0] * spoilt, 0.3) == found


@pytest.mark.parametrize(
    ("scores", "success", "progress", "found"),
    [
        ([20, 11, 12, 9], None, 0.6, ["worse"]),
        ([-20, -30, -40, -30], None, 0.6, ["worse"]),
        ([20, 11, 12, 9], None, 0.3, []),
        ([20, 11, 12, 9], False, 0.6, []),
        ([20, 11, 12], None, 0.6, []),
        ([20, 11, 12, 9, 19], None, 0.6, []),
        ([96, 95, 95, 95], None, 0.6, []),
    ],
)
def test_scores_that_stay_far_below_the_first_are_named_though_training_returns_rise(scores, success, progress, found):
    assert findings_after({}, np.arange(20.0), progress, scores, success) == found


def test_a_run_shows_its_scores_to_the_diagnosis(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("mtsac.service.diagnosis._STANDARD_ERRORS", np.inf)  # so training episodes prove nothing
    monkeypatch.setattr("flawed_tasks.Cart.episodes_of_all", 0)
    train(tmp_path, cart("all wearing out") | LEARNING | {"eval.every_steps": 400})
    (finding,) = findings_in(caplog.text)
    assert "worse than it began: its latest score" in finding


def test_actions_on_their_bounds_are_named_once_they_gain_nothing_more(lab):
    settings = cart("weak motor") | {"sac.target_entropy": -8.0, "sac.initial_temperature": 1e-5}
    assert findings_in(lab.inline(settings | LEARNING).finish().output) == []  # its return has risen
    again = settings | LEARNING | {"train.init_from": str(lab.run), "train.actor_freeze_updates": 10**6}
    (finding,) = findings_in(lab.inline(again, run=lab.folder / "again").finish().output)
    assert "sit on their bounds" in finding


@pytest.mark.parametrize(
    "settings",
    [cart(None), cart("no speed") | {"policy.history": 2}, cart("terminated", time_limit=40), cart("horizon")],
    ids=["healthy", "history", "time_limit", "horizon"],
)
def test_a_healthy_or_mended_task_gets_no_finding_and_is_bootstrapped_at_its_time_limit(tmp_path, caplog, settings):
    _, learner = train(tmp_path, settings | LEARNING)
    assert findings_in(caplog.text) == []
    assert learner.replay.tensors["steps"][0, :4000, -1].min() > 0  # the discount of each row


@pytest.mark.parametrize(
    ("name", "positions"), [("Pendulum-v1", 2), ("Reacher-v4", 4), ("MountainCarContinuous-v0", 1)]
)
def test_hidden_velocities_are_told_from_motion_that_is_not_linear(name, positions):
    env, stretches = gymnasium.make(name), []
    env.action_space.seed(0)
    for seed in range(60):
        observations, actions = [env.reset(seed=seed)[0]], [0.3 * env.action_space.sample() for _ in range(50)]
        observations += [env.step(action)[0] for action in actions]
        stretches.append(Stretch(np.array(observations), np.array(actions)))
    assert earlier_steps_help(stretches, seen=positions)
    assert not earlier_steps_help(stretches, seen=env.observation_space.shape[0])


@pytest.mark.parametrize("mended", [True, False])
def test_a_task_that_ends_at_success_and_pays_on_the_way_learns_to_succeed(tmp_path, monkeypatch, mended):
    if not mended:
        monkeypatch.setattr(TrajectoryBuilder, "_make_success_pay", lambda *_: None)
    settings = {"tasks": [{"gym": "flawed_tasks:Finish-v0"}], "train.total_steps": 2000, "sac.tau": 0.05}
    result = mtsac.run(mtsac.load_config(settings | {"network.critic_hidden": [32, 32]}), tmp_path, inline=True)
    assert read_checkpoint(result.final_file).evaluation.success == mended
