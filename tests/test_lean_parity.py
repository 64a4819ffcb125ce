"""Lean stepping gives the same goals, observations and rewards as stock Meta-World."""

import logging
import pickle
import warnings

import metaworld
import numpy as np
import pytest
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.policies import ENV_POLICY_MAP
from metaworld.types import Task

from mtsac.envs.metaworld import env as metaworld_env
from mtsac.envs.metaworld import lean
from mtsac.envs.metaworld.env import MetaWorldEnv
from mtsac.envs.metaworld.names import BENCHMARKS, MT10, MT50
from mtsac.records.scores import Start
from mtsac.settings.schema import MetaWorldSettings

SEED = 3


def stock_reset(env, goal):
    env.set_task(Task("", pickle.dumps({"rand_vec": goal, "env_cls": type(env), "partially_observable": False})))
    return env.reset()[0]


def expert(name):
    policy = ENV_POLICY_MAP[name]()

    def act(observation):
        with warnings.catch_warnings(action="ignore"):  # about actions out of range
            return policy.get_action(observation.copy()).astype(np.float32)

    return act


def assert_same_episode(stock, ours, name, goal, act, steps):
    """Compare an episode step by step, until a few steps after its first success. Return whether it succeeded."""
    observation = stock_reset(stock, lean.goals((name,), name, SEED, True)[goal])
    np.testing.assert_allclose(ours.reset(Start(SEED, goal)), observation, rtol=0, atol=1e-9)
    successes = 0
    for _ in range(steps):
        action = act(observation)
        observation, reward, _, _, info = stock.step(action.copy())
        step = ours.step(action)
        assert np.abs(step.observation - observation).max() <= 1e-9
        assert abs(step.reward - reward) <= 1e-9
        assert step.success == bool(info["success"])
        if (successes := successes + step.success) == 5:
            break
    return successes > 0


@pytest.mark.parametrize("name", MT50)
@pytest.mark.slow
def test_every_task_steps_as_stock_does(name):
    rng = np.random.default_rng(0)
    stock, succeeded = ALL_V3_ENVIRONMENTS[name](), []
    for version in ("v2", "v1"):
        stock.reward_function_version = version
        ours = MetaWorldEnv(name, (name,), MetaWorldSettings(reward_version=version))
        assert isinstance(ours._env, lean.sawyer.LeanSawyer)
        for goal, act, steps in [  # each kind of actions meets a first reset and a cached one
            (0, expert(name), 250),
            (1, lambda _: rng.uniform(-1.2, 1.2, 4).astype(np.float32), 30),
            (1, expert(name), 250 if version == "v2" else 30),
            (0, lambda _: rng.uniform(-1, 1, 4).astype(np.float32), 30),
        ]:
            succeeded.append(assert_same_episode(stock, ours, name, goal, act, steps))
        assert type(ours._env).settled_states
        type(ours._env).settled_states.clear()
    assert any(succeeded)  # or the flags compared were all false


def official_goals(benchmark, name):
    return [pickle.loads(task.data)["rand_vec"] for task in benchmark.train_tasks if task.env_name == name]


def test_a_task_has_all_fifty_of_its_official_goals():
    benchmark = metaworld.MT1("push-v3", seed=SEED)
    goals = lean.goals(("push-v3",), "push-v3", SEED, True)
    np.testing.assert_array_equal(goals, official_goals(benchmark, "push-v3"))


@pytest.mark.parametrize(
    ("benchmark_name", "goals"),
    [("MT10", 3), pytest.param("MT10", 50, marks=pytest.mark.slow), pytest.param("MT50", 3, marks=pytest.mark.slow)],
)
def test_a_benchmarks_tasks_draw_goals_as_stock_does(monkeypatch, benchmark_name, goals):
    """One generator serves all tasks, so a draw too many or too few would shift every later task's goals."""
    monkeypatch.setattr(metaworld, "_N_GOALS", goals)
    monkeypatch.setattr(lean.goal_sets, "GOALS", goals)
    seed = 9900 + goals  # no other test uses it, since drawn goals are cached
    benchmark, names = getattr(metaworld, benchmark_name)(seed=seed), BENCHMARKS[benchmark_name]
    for name in names:
        np.testing.assert_array_equal(lean.goals(names, name, seed, True), official_goals(benchmark, name))


@pytest.mark.parametrize("name", MT10)
def test_a_held_action_runs_stock_physics_and_is_observed_at_its_last_step(name):
    stock, ours = ALL_V3_ENVIRONMENTS[name](), MetaWorldEnv(name, (name,), MetaWorldSettings())
    observation, act = stock_reset(stock, lean.goals((name,), name, SEED, True)[0]), expert(name)
    ours.reset(Start(SEED, 0))
    for _ in range(25):
        action = act(observation)
        for _ in range(3):
            stock.set_xyz_action(action[:3])
            stock.do_simulation([action[3], -action[3]], n_frames=stock.frame_skip)
        observation, reward, *_ = stock.step(action.copy())
        step = ours.step(action, repeat=4)
        assert np.abs(step.observation - observation).max() <= 1e-9
        assert abs(step.reward - reward) <= 1e-9


def test_stock_environments_and_the_global_generator_are_left_alone():
    import metaworld.envs.sawyer_push_v3 as module

    stock = ALL_V3_ENVIRONMENTS["push-v3"]
    owners = (module, module.reward_utils, stock, stock.__base__, np.linalg)
    before, stream = [dict(vars(owner)) for owner in owners], np.random.get_state()[1].copy()
    lean.sawyer._lean_class.cache_clear()
    env = MetaWorldEnv("push-v3", ("push-v3",), MetaWorldSettings())
    env.reset(Start(12345, 0))
    env.step(np.zeros(4, np.float32))
    assert [dict(vars(owner)) for owner in owners] == before
    np.testing.assert_array_equal(np.random.get_state()[1], stream)


def test_a_setting_or_an_untested_version_gives_stock(monkeypatch, caplog):
    stock = ALL_V3_ENVIRONMENTS["reach-v3"]
    assert type(MetaWorldEnv("reach-v3", ("reach-v3",), MetaWorldSettings(lean=False))._env) is stock

    monkeypatch.setattr(metaworld_env, "package_version", {"metaworld": "9.9", "mujoco": "3.3.0"}.get)
    monkeypatch.setattr(metaworld_env, "_lean_is_covered", metaworld_env._lean_is_covered.__wrapped__)
    with caplog.at_level(logging.WARNING):
        env = MetaWorldEnv("reach-v3", ("reach-v3",), MetaWorldSettings())
    assert type(env._env) is stock
    assert "Using stock Meta-World" in caplog.text
    np.testing.assert_array_equal(
        env.reset(Start(0, 4)), MetaWorldEnv("reach-v3", ("reach-v3",), MetaWorldSettings()).reset(Start(0, 4))
    )


@pytest.mark.parametrize("is_lean", [True, False])
def test_a_step_past_the_end_of_an_episode_is_refused(is_lean):
    env, action = MetaWorldEnv("reach-v3", ("reach-v3",), MetaWorldSettings(lean=is_lean)), np.zeros(4, np.float32)
    env.reset(Start(0, 0))
    assert env.step(action, repeat=500).truncated
    with pytest.raises(ValueError, match=r"(?i)reset the env"):
        env.step(action)
