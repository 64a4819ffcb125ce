"""A score means what it says: void episodes, tasks without a flag, ranges, and other code."""

import sys
from unittest import mock

import numpy as np
import pytest

import mtsac
from helpers import toy, toy_config
from mtsac.config.settling import settle
from mtsac.records.scores import Outcome, Plan, summarise
from mtsac.store.checkpoint import read_checkpoint
from odd_tasks import odd

without_plots = mock.patch("mtsac.reporting.writing.draw_all", lambda groups: [])  # which take most of a report's time
PLAN = Plan(4, 0, 10, False)
VOID = Outcome(0, 0, 0.0, None, void=True)


def score(*episodes, bounds=None, version=0):
    """Score one task. An episode is an `Outcome`, or only its return."""
    outcomes = [episode if isinstance(episode, Outcome) else Outcome(0, 10, episode, None) for episode in episodes]
    return summarise(version, "", 0, 0.0, {"a": outcomes}, {"a": bounds} if bounds else {})


def test_a_void_episode_gets_the_bottom_of_its_range_or_the_worst_return():
    assert score(VOID, VOID, bounds=(-1600, 0)).normalised == 0
    assert score(VOID, -200.0, bounds=(-1600, 0)).mean_return == -900
    assert score(VOID, -2000.0, bounds=(-1600, 0)).mean_return == -2000
    assert score(VOID, -100.0, -400.0).mean_return == -300


def test_one_void_episode_does_not_bury_a_good_policy_and_only_void_ones_never_win():
    good, poor = score(VOID, -100.0, -100.0, -100.0), score(*[-1000.0] * 4, version=1)
    assert good.rank(PLAN) > poor.rank(PLAN) > score(*[VOID] * 4, version=2).rank(PLAN)


def test_a_policy_that_breaks_a_costly_task_gets_no_more_than_chance_would():
    from collectors.evaluator import play_all
    from helpers import fresh_snapshot
    from mtsac.acting.policy import Policy
    from mtsac.envs.pool import EnvPool

    config = toy_config({"tasks": [{"gym": "Pendulum-v1"}]})
    policy = Policy(fresh_snapshot(config))
    policy.model.actor.head.task_bias.data.fill_(np.nan)
    outcomes, _ = play_all(EnvPool(config), policy, Plan(2, 0, 200, False), 0, range(2), lambda: None)
    assert all(outcome.void and outcome.total_reward < -700 for outcome in outcomes)


@without_plots
def test_a_task_that_never_shows_its_flag_stays_in_the_mean_and_stops_nothing(lab):
    tasks = [toy("solved", "Flash"), odd("OddReach", "hopeless", rare_flag=True, solvable=False)]
    lab.inline({"tasks": tasks, "train.stop_at": 0.99, "train.total_steps": 1200}).finish()
    assert ({row["success"] for row in lab.evaluations()}, lab.latest("env_steps")) == ({0.5}, 1200)
    assert "50.0%" in lab.call("mtsac.report", lab.run).finish().output


def test_a_rare_flag_does_not_make_a_first_success_look_like_a_loss():
    none, first = score(-4.0, -4.0, bounds=(-20, 0)), score(-4.0, Outcome(0, 10, -1.0, True), bounds=(-20, 0))
    assert first.beats(none, PLAN)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="dm_control cannot be installed there")
@pytest.mark.parametrize(
    ("entry", "bounds"),
    [
        ({}, (0, 1000)),
        ({"kwargs": {"time_limit": 30}}, (0, 3000)),
        ({"wrappers": [{"class": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": 50}}]}, (0, 50)),
        ({"wrappers": [{"class": "goal_tasks:Scaled"}]}, (1000, 4000)),
        ({"return_range": [5, 6]}, (5, 6)),
    ],
)
def test_a_range_follows_the_task_as_it_is_made(entry, bounds):
    assert (
        settle(mtsac.load_config({"tasks": [{"dmc": "cartpole-balance"} | entry]})).config.tasks[0].return_range
        == bounds
    )


SOURCE = """
import gymnasium, toys
class Paid(toys.Target):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + {}, *rest
gymnasium.register("Paid-v0", Paid)
"""


@pytest.mark.parametrize("how", ["module", "data file"])
def test_after_a_change_to_a_task_no_earlier_score_competes_and_no_earlier_row_stays(lab, monkeypatch, how):
    monkeypatch.syspath_prepend(lab.folder)

    def train(steps, bonus, comment=""):
        (lab.folder / "bonus").write_text(str(bonus))
        (lab.folder / "paid.py").write_text(
            SOURCE.format(bonus if how == "module" else "float(open('bonus').read())") + comment
        )
        monkeypatch.delitem(sys.modules, "paid", raising=False)
        tasks = [{"name": "paid", "gym": "paid:Paid-v0"}, {"gym": "Pendulum-v1", "kwargs": {"max_episode_steps": 10}}]
        return lab.inline({"tasks": tasks, "train.total_steps": steps, "eval.every_steps": 100}).finish().output

    train(200, 100)
    assert "other code" not in train(400, 100, "# only a comment")
    old = read_checkpoint(lab.best)
    assert "Replay starts afresh for 'paid'" in train(600, 0)
    assert (
        max(row["tasks"]["paid"]["return"] for row in lab.evaluations()) < 10 < old.evaluation.tasks["paid"].mean_return
    )
    assert old.snapshot.digest in [row["digest"] for row in lab.evaluations()]  # it has had its chance
    assert read_checkpoint(lab.run / "earlier" / "other-code" / lab.best.name).evaluation == old.evaluation
    assert lab.latest("replay") == 400
    lab.call("mtsac.inspect_checkpoint", lab.run).finish()
    lab.call("collectors.evaluate", "--checkpoint", lab.run, "--trust-imports", "--strict").finish()
    sys.modules.pop("paid")
