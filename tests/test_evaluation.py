"""The evaluation loop, on real Meta-World and on toys."""

import contextvars

import metaworld
import numpy as np
import pytest
from metaworld.env_dict import MT10_V3, MT25_V3, MT50_V3
from msgspec.structs import replace
from test_lean_parity import expert

import mtsac
from collectors.evaluator import play_all
from helpers import fresh_snapshot, toy, toy_config
from mtsac.acting.actor import ScriptedActor
from mtsac.acting.policy import Policy
from mtsac.acting.rollout import play
from mtsac.config.settling import settle
from mtsac.envs.env import HEARTBEAT
from mtsac.envs.metaworld.names import BENCHMARKS
from mtsac.envs.pool import EnvPool
from mtsac.envs.task_set import TaskSet
from mtsac.records.scores import Plan, Start, summarise


def play_script(pool, act, plan, task, episode):
    start = plan.start(episode, pool.suite_of[task].fixed_goal)
    pool.give_back(task, env := pool.take(task))
    return play(env, ScriptedActor.of_one(act), start, plan.max_steps, plan.stop_at_success).outcomes(task, [0])[0]


def score(config, script_for, plan=None):
    """Score a policy, or the scripts that a function makes from a task's name."""
    pool, plan, outcomes = EnvPool(config), plan or TaskSet(config).selection_plan(), {}
    for task, name in enumerate(config.task_names):
        if isinstance(script_for, Policy):
            outcomes[name] = play_all(pool, script_for, plan, task, range(plan.episodes), lambda: None)[0]
        else:
            outcomes[name] = [play_script(pool, script_for(name), plan, task, at) for at in range(plan.episodes)]
    return summarise(0, "", 0, 0.0, outcomes)


def always_half(name):
    return lambda observation: np.array([0.5], np.float32)


def starts(config, plan):
    """The first observation of each episode."""
    seen = []

    def act(observation):
        seen.append(tuple(observation))
        return np.zeros(4, np.float32)

    score(config, lambda name: act, Plan(plan.episodes, plan.seed, 1, False, plan.fixed_goal))
    return seen


def test_the_scripted_experts_solve_mt10():
    assert score(mtsac.load_config({"tasks": "MT10", "eval.episodes": 5}), expert).success >= 0.95


def test_a_nan_policy_scores_zero_where_meta_world_would_call_it_a_success():
    config = mtsac.load_config({"tasks": "MT10", "eval.episodes": 2})
    policy = Policy(fresh_snapshot(config))
    for parameter in policy.model.parameters():
        parameter.data.fill_(np.nan)
    evaluation = score(config, policy)
    assert evaluation.success == 0
    assert {task.void for task in evaluation.tasks.values()} == {2}

    benchmark = metaworld.MT1("drawer-close-v3", seed=0)  # the trap is still there
    stock = benchmark.train_classes["drawer-close-v3"]()
    stock.set_task(benchmark.train_tasks[0])
    stock.reset()
    assert stock.step(np.full(4, np.nan, np.float32))[4]["success"]


def test_a_mujoco_warning_voids_only_its_own_episode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = mtsac.load_config({"tasks": ["drawer-close-v3"]})
    pool, plan = EnvPool(config), TaskSet(config).selection_plan()
    pool.give_back(0, env := pool.take(0))

    def explode(observation):
        env._env.data.qvel[:] = 1e30
        return np.zeros(4, np.float32)

    broken = play_script(pool, explode, plan, 0, 0)
    after = play_script(pool, expert("drawer-close-v3"), plan, 0, 0)
    assert (broken.success, broken.void, after.success, after.void) == (False, True, True, False)
    assert not list(tmp_path.iterdir())


def test_an_episode_without_success_takes_500_steps():
    config = mtsac.load_config({"tasks": ["push-v3"]})
    outcome = play_script(EnvPool(config), lambda _: np.zeros(4, np.float32), TaskSet(config).selection_plan(), 0, 0)
    assert (outcome.steps, outcome.success) == (500, False)


def test_goals_are_enumerated_and_unseen_ones_are_new():
    config = mtsac.load_config({"tasks": ["reach-v3"], "eval.episodes": 60})
    selection, plans = starts(config, TaskSet(config).selection_plan()), TaskSet(config).final_plans()
    official, unseen = starts(config, plans["official"]), starts(config, plans["unseen"])
    assert official == selection[:50]
    tiebreak = replace(TaskSet(config).plans()["tiebreak"], episodes=60)
    assert len(set(selection + unseen + starts(config, tiebreak))) == 170

    fixed = mtsac.load_config({"tasks": ["reach-v3"], "metaworld.goals": "fixed", "eval.episodes": 3})
    assert starts(fixed, TaskSet(fixed).selection_plan()) == official[:1] * 3


def test_drawing_goals_counts_as_progress():
    pulses, config = [], mtsac.load_config({"tasks": ["reach-v3", "push-v3"]})
    context = contextvars.Context()
    context.run(HEARTBEAT.set, lambda: pulses.append(1))
    context.run(EnvPool(config).take(1).reset, Start(987_654, 0))
    assert len(pulses) == 100


def test_a_task_that_can_never_succeed_is_named(caplog):
    settle(mtsac.load_config({"tasks": ["hand-insert-v3"], "metaworld.reward_version": "v1"}))
    assert "never reports success on hand-insert-v3" in caplog.text


def test_the_task_lists_are_meta_worlds():
    assert {"MT10": tuple(MT10_V3), "MT25": tuple(MT25_V3), "MT50": tuple(MT50_V3)} == BENCHMARKS


def test_gymnasium_tasks_report_success_by_either_key_at_any_step_or_not_at_all():
    tasks = [toy("a", flag="success"), toy("b", flag="is_success", goal=-1.0), toy("c", "Flash"), toy("d")]
    evaluation = score(toy_config({"tasks": tasks}), always_half)
    assert [task.success for task in evaluation.tasks.values()] == [1, 0, 1, None]
    assert evaluation.success == 2 / 4
    assert score(toy_config({"tasks": tasks[3:]}), always_half).success is None


@pytest.mark.parametrize("fault", ["observation", "reward"])
def test_a_non_finite_number_voids_an_episode_that_had_succeeded(fault):
    config = toy_config({"tasks": [toy("a", "Faulty", fault=fault, flag="success")]})
    evaluation = score(config, always_half)
    assert (evaluation.success, evaluation.tasks["a"].void) == (0, 2)
    assert np.isfinite(evaluation.mean_return)
