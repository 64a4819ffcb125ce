"""The general recipe, and Meta-World's two protocols."""

import copy
import pickle

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

import mtsac
from goal_tasks import goal_task
from helpers import toy, train
from mtsac.config.resuming import resumed
from mtsac.config.settling import settle
from mtsac.core import keys
from odd_tasks import odd

ANY = {"tasks": [{"gym": "any"}]}
STANDARD = {"tasks": ["reach-v3"], "metaworld.protocol": "standard"}


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        ({}, (500_000, 0.1, 0, 5000, 50_000)),
        ({"train.total_steps": 20_000}, (20_000, 0.5, 0, 1000, 5000)),
        ({"train.max_minutes": 5}, (10**12, 0.1, 0.4, 5000, 100_000)),
    ],
)
def test_the_general_recipe_follows_the_budget_also_when_that_comes_later(budget, expected):
    config = mtsac.load_config(ANY | budget)
    train = config.train
    found = train.total_steps, train.updates_per_step, train.spare_updates_per_step, train.warmup_steps
    assert (*found, config.eval.every_steps) == expected
    assert mtsac.load_config(mtsac.load_config(ANY), budget) == config


def test_the_general_recipe_gives_way_to_a_users_own_units_and_widths():
    usual, own = mtsac.load_config(ANY), mtsac.load_config(ANY, {"sac.reward_scale": 5, "network.hidden": [32]})
    assert (usual.sac.normalize_returns, usual.network.critic_hidden) == (True, (256, 256))
    assert (own.sac.normalize_returns, own.network.critic_hidden) == (False, None)
    assert mtsac.load_config(ANY, {"network.family": "mlp"}).network.critic_hidden == (256, 256)


@pytest.mark.parametrize(
    "base",
    [{"tasks": [goal_task("Point")]}, {"tasks": [toy("a")], "train.max_minutes": 5}, {"tasks": "reach-v3"}],
    ids=str,
)
def test_writing_out_any_default_changes_nothing(base):
    usual = settle(mtsac.load_config(base)).config
    stand_ins = keys.flatten(mtsac.load_config(base))
    for key, value in keys.flatten(usual).items():
        if key != "tasks":
            assert keys.flatten(mtsac.load_config(base, {key: value})) == stand_ins | {key: value}, key
    assert settle(mtsac.load_config(keys.flatten(usual))).config == usual


def test_copies_and_pickles_train_alike_and_equal_configs_do_too():
    config = mtsac.load_config({"tasks": [goal_task("Point")]})
    copies = copy.deepcopy(config), pickle.loads(pickle.dumps(config)), replace(config), msgspec.to_builtins(config)
    for other in map(mtsac.load_config, copies):
        sac = settle(other).config.sac
        assert (other == config, sac.hindsight, sac.discount) == (True, 4, 0.95)
    assert mtsac.load_config(config, {"network.family": "multihead", "sac.reward_scale": 1}) == config
    assert mtsac.load_config(config, {"sac.hindsight": config.sac.hindsight}) != config
    assert settle(mtsac.load_config(replace(config, sac=replace(config.sac, discount=0.5)))).config.sac.discount == 0.5


def test_a3cs_recipe_learns_a_toy_with_its_own_rates_and_networks(tmp_path):
    """A user who stood still would earn 5, and the best earns 10. tests/test_learning.py has the other recipes."""
    tasks = [toy("left", goal=-0.5, lean=0), toy("right", goal=0.5, lean=0)]
    small = {"tasks": tasks, "train.total_steps": 6000, "eval.every_steps": 10**9, "eval.final_scores": False}
    small |= {"eval.episodes": 2, "log.tensorboard": False}
    assert mtsac.run(mtsac.load_config("a3c_pendulum.yaml", small), tmp_path, inline=True).best.mean_return > 7.5


@pytest.mark.parametrize(
    ("setting", "discount"),
    [
        ({}, 0.9),
        ({"train.episode_steps": 160}, 0.96),
        ({"metaworld.reward_version": "sparse"}, 0.96),
        ({"metaworld.protocol": "standard"}, 0.99),
    ],
    ids=str,
)
def test_only_short_episodes_with_dense_rewards_get_the_near_horizon(setting, discount):
    assert mtsac.load_config("mt10.yaml", setting).sac.discount == discount


def test_a_run_that_began_with_a_farther_horizon_resumes_under_mt10_yaml():
    stored = mtsac.load_config({"tasks": "MT10"})
    assert resumed(stored, mtsac.load_config("mt10.yaml"), "run").sac.discount == 0.96


def test_normalised_returns_make_learning_blind_to_the_rewards_scale(tmp_path):
    actions = []
    for size in (2.0**-20, 2.0**20):
        settings = {"tasks": [odd("InUnits", rewards=size)], "sac.normalize_returns": True, "train.total_steps": 600}
        actions.append(train(tmp_path, settings)[0].episode("a")(np.ones(2)))
    assert actions[0] == actions[1] != 0


def test_rewards_are_scaled_so_that_the_largest_discounted_return_is_ten(tmp_path):
    tasks = [toy("a", "Steady", terminal=False, length=3)]
    settings = {"tasks": tasks, "sac.normalize_returns": True, "sac.discount": 0.5, "train.total_steps": 6}
    assert train(tmp_path, settings)[1].replay.tensors["reward_scale"].item() == pytest.approx(10 / 1.75)


@pytest.mark.parametrize(
    "setting",
    [
        {"policy.action_repeat": 2},
        {"policy.features": "motion"},
        {"tasks": [{"name": "reach-v3", "wrappers": [{"class": "gymnasium.wrappers:ClipAction"}]}]},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_what_contradicts_the_standard_protocol_is_refused(setting):
    with pytest.raises(mtsac.InputError, match=f"'{next(iter(setting))}' .* 'metaworld.protocol: standard'"):
        mtsac.load_config(STANDARD | setting)


def test_scores_carry_their_protocol_and_a_report_that_mixes_them_says_so_first(lab):
    short = {"train.total_steps": 200, "eval.episodes": 1, "eval.max_steps": 5}
    for protocol in ("fast", "standard"):
        lab.run = lab.folder / "runs" / protocol
        output = lab.inline(STANDARD | short | {"metaworld.protocol": protocol}).finish().output
        assert f"protocol {protocol}" in output
        again = lab.call("collectors.evaluate", "--checkpoint", lab.run, "--json").json()
        assert {row["protocol"] for row in [*lab.evaluations(), again]} == {protocol}
    act, (first, second) = mtsac.load_policy(lab.run).episode("reach-v3"), np.random.default_rng(0).random((2, 39))
    assert (act(first) != act(second)).all()
    assert (act(first) == mtsac.load_policy(lab.run).episode("reach-v3")(first)).all()
    lab.call("mtsac.report", "runs", "--out", "report").finish()
    top = (lab.folder / "report" / "report.html").read_text().partition("<h2>")[0]
    assert "The runs mix Meta-World protocols" in top
    assert [mtsac.load_config(source).protocol for source in ("mt10_mtsac.yaml", ANY)] == ["standard", None]
