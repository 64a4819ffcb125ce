"""The shipped recipes, what their defaults may follow, and Meta-World's two protocols."""

import copy
import pickle
import re

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

import mtsac
from goal_tasks import goal_task
from helpers import toy, train
from mtsac.config.loading import shipped_configs
from mtsac.config.resuming import resumed
from mtsac.config.settling import settle, settle_tried, try_tasks
from mtsac.settings import keys
from mtsac.settings.experiment import essentials
from odd_tasks import odd

ANY = {"tasks": [{"gym": "any"}]}
BODY = toy("body", "Wide", joints=8, max_episode_steps=1000)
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


@pytest.mark.parametrize(
    ("time_limit", "steps", "warmup"), [(100, 50_000, 1000), (800, 50_000, 4000), (800, 20_000, 2000)]
)
def test_the_warm_up_has_five_episodes_if_the_budget_allows(time_limit, steps, warmup):
    config = mtsac.load_config({"tasks": [toy("a", max_episode_steps=time_limit)], "train.total_steps": steps})
    assert settle(config).config.train.warmup_steps == warmup


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (0.1, 3)),
        ({"sac.objective": "sac"}, (0.1, 3)),
        ({"recipe": "dmc"}, (0.1, 5)),
        ({"algorithm": "td3"}, (0, 2)),
        ({"tasks": [BODY, BODY | {"name": "second"}]}, (0, 3)),
        ({"tasks": [BODY, BODY | {"name": "held-out", "collect": False, "as": "body"}]}, (0.1, 3)),
    ],
)
def test_a_large_task_gets_the_values_that_suit_its_algorithm_and_the_other_tasks(settings, expected):
    sac = settle(mtsac.load_config({"tasks": [BODY]} | settings)).config.sac
    assert (sac.weight_decay, sac.n_step) == expected


@pytest.mark.parametrize(
    ("task", "steps", "expected"),
    [
        ("MountainCar-v0", 1000, (30, 1000)),
        ("MountainCar-v0", 20_000, (30, 4000)),
        ("MountainCar-v0", 10**6, (30, 10_000)),
        ("MountainCar-v0", 0, (12, 50_000)),
        ("Pendulum-v1", 10**6, (1, 1000)),
    ],
)
def test_demonstrations_weigh_more_under_sparse_rewards(task, steps, expected):
    asked = mtsac.load_config({"tasks": [{"gym": task}], "demonstrations": ["demos"], "train.total_steps": steps})
    config = settle_tried(asked, try_tasks(asked)).config
    assert (config.sac.imitation, config.train.offline_updates) == expected


# These settings say what is trained, from which experts, for how long and where. Defaults may depend on them.
SITUATION = (
    "tasks", "recipe", "demonstrations", "seed", "algorithm", "metaworld.", "train.teacher", "train.total_steps",
    "policy.base", "train.max_minutes", "train.stop_at", "workers.ray_address", "log.",
)  # fmt: skip
LOOP = {"observation": {"shape": [3]}, "action": {"shape": [2], "low": -1, "high": 1}, "max_steps": 200}
PLUGINS = {
    "network.family": ["mlp"],
    "network.critic_family": ["mlp"],
    "sac.objective": ["sac", "categorical"],
    "sac.sampler": ["uniform"],
    "sac.gradient_rule": ["pcgrad"],
    "sac.optimizer": ["adamw"],
}


def other_values(key, value):
    """List values of a setting that differ from `value`. Some may be out of its range."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [0, value // 2 if isinstance(value, int) else value / 2, value * 1.004, value * 3 + 1]
    words = re.findall(r"\w+", keys.describe(key))
    return [*words, [192, 192], 1, None, *PLUGINS.get(key, ())]


def effective_settings(config):
    """Return the settings by dotted key, with the critics' real widths in place of a null."""
    return keys.flatten(config) | {"network.critic_hidden": config.network.critic_widths}


@pytest.mark.parametrize(
    "base",
    [
        {"tasks": [BODY], "train.max_minutes": 5},
        {"tasks": [toy("a", max_episode_steps=200), toy("b", max_episode_steps=400)], "train.total_steps": 20_000},
        {"tasks": [goal_task("Point")], "demonstrations": ["demonstrations.npz"]},
        {"tasks": [{"name": "robot", "external": LOOP}]},
        {"tasks": [toy("a")], "algorithm": "a3c"},
        {"tasks": ["reach-v3", "push-v3"]},
        {"tasks": ["reach-v3"], "train.teacher": "runs/teacher"},
    ],
    ids=["body", "two tasks", "goals", "external", "a3c", "Meta-World", "teacher"],
)
def test_overriding_a_learning_setting_changes_no_other(base):
    tried = try_tasks(asked := mtsac.load_config(base))
    usual = effective_settings(settle_tried(asked, tried).config)
    accepted = set()
    for key in (key for key in usual if not key.startswith(SITUATION)):
        for value in other_values(key, usual[key]):
            try:
                found = effective_settings(settle_tried(mtsac.load_config(base, {key: value}), tried).config)
            except mtsac.InputError:
                continue
            changed = {other for other in usual if found[other] != usual[other]}
            accepted |= changed & {key}
            assert changed <= ({key, "sac.discount"} if key == "policy.action_repeat" else {key}), (key, value)
    assert accepted >= {"network.hidden", "policy.action_repeat", "train.final_learning_rate", "eval.episodes"}


@pytest.mark.parametrize("name", shipped_configs())
def test_widening_the_actor_of_a_shipped_config_leaves_its_critics(name):
    network = mtsac.load_config(name).network
    assert mtsac.load_config(name, {"network.hidden": [999]}).network.critic_widths == network.critic_widths
    if name not in ("fetch.yaml", "locomotion.yaml"):  # the others' results were measured with equal widths
        assert network.critic_widths == network.hidden


@pytest.mark.parametrize("name", ["mt10.yaml", "mt50.yaml"])
def test_a_run_whose_critics_followed_its_actor_resumes_and_pools_with_the_same_widths(name):
    stored, asked = mtsac.load_config(name, {"network.critic_hidden": None}), mtsac.load_config(name)
    assert resumed(stored, asked, "run").network == stored.network
    assert essentials(stored) == essentials(asked)
    with pytest.raises(mtsac.InputError, match=r"depend on 'network\.critic_hidden'"):
        resumed(stored, mtsac.load_config(name, {"network.critic_hidden": [8]}), "run")


def test_a_reward_scale_is_refused_until_the_user_says_which_rewards_it_multiplies():
    scaled = {"tasks": [toy("a")], "sac.reward_scale": 5}
    with pytest.raises(mtsac.InputError, match=r"'sac.reward_scale' .* 'sac.normalize_returns: false'"):
        settle(mtsac.load_config(scaled))
    for normalize in (False, True):
        assert settle(mtsac.load_config(scaled, {"sac.normalize_returns": normalize})).config.sac.reward_scale == 5


def test_a_named_recipe_changes_how_meta_world_is_learned_and_not_how_it_is_scored():
    usual, general = (mtsac.load_config({"tasks": "MT10"} | recipe) for recipe in ({}, {"recipe": "general"}))
    assert (usual.recipe, usual.policy.action_repeat, usual.sac.normalize_returns) == ("metaworld", 4, False)
    assert (general.recipe, general.policy.action_repeat, general.sac.normalize_returns) == ("general", 1, True)
    assert (general.eval.max_steps, general.eval.stop_at_success) == (500, True)


@pytest.mark.parametrize(("recipe", "algorithm"), [("general", "a3c"), ("a3c", "sac")])
def test_a_recipe_for_another_kind_of_algorithm_is_refused(recipe, algorithm):
    with pytest.raises(mtsac.InputError, match=f"'{recipe}', which is not a recipe for the algorithm '{algorithm}'"):
        mtsac.load_config(ANY | {"recipe": recipe, "algorithm": algorithm})


@pytest.mark.parametrize(
    "base",
    [{"tasks": [goal_task("Point")]}, {"tasks": [toy("a")], "train.max_minutes": 5}, {"tasks": "reach-v3"}],
    ids=str,
)
def test_writing_out_any_default_changes_nothing(base):
    usual = settle(mtsac.load_config(base)).config
    provisional = keys.flatten(mtsac.load_config(base))
    for key, value in keys.flatten(usual).items():
        if key != "tasks":
            assert keys.flatten(mtsac.load_config(base, {key: value})) == provisional | {key: value}, key
    assert settle(mtsac.load_config(keys.flatten(usual))).config == usual


def test_a_copied_config_remembers_which_of_its_values_are_defaults():
    config = mtsac.load_config({"tasks": [goal_task("Point")]})
    copies = copy.deepcopy(config), pickle.loads(pickle.dumps(config)), replace(config), msgspec.to_builtins(config)
    for other in map(mtsac.load_config, copies):
        sac = settle(other).config.sac
        assert (other == config, sac.hindsight, sac.discount) == (True, 4, 0.95)
    assert mtsac.load_config(config, {"network.family": "multihead", "sac.reward_scale": 1}) == config
    assert mtsac.load_config(config, {"sac.hindsight": config.sac.hindsight}) != config
    assert settle(mtsac.load_config(replace(config, sac=replace(config.sac, discount=0.5)))).config.sac.discount == 0.5


@pytest.mark.parametrize(
    ("overrides", "learns"),
    [({}, True), pytest.param({"a3c.discount": 0}, False, marks=pytest.mark.slow)],
    ids=["learns", "needs later rewards"],
)
def test_a3cs_recipe_learns_a_task_whose_reward_is_delayed(tmp_path, overrides, learns):
    """tests/test_learning.py has the same test for the off-policy recipes."""
    goals = {"left": -0.6, "right": 0.6}
    small = {"tasks": [toy(name, "Delayed", goal=goal) for name, goal in goals.items()], "train.total_steps": 6000}
    small |= {"eval.episodes": 0, "log.tensorboard": False}
    result = mtsac.run(mtsac.load_config("a3c_pendulum.yaml", small | overrides), tmp_path, inline=True)
    policy = mtsac.load_policy(result.final_file, trust_imports=True)
    largest_miss = max(abs(policy.episode(name)(np.full(1, 0.5)).item() - goal) for name, goal in goals.items())
    assert (largest_miss < 0.3) == learns


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mt10.yaml", "sac.discount", 0.9),
        ("dmc10.yaml", "network.critic_hidden", (256, 256)),
        ("locomotion.yaml", "train.spare_updates_per_step", 0),
    ],
)
def test_a_shipped_config_keeps_the_value_that_its_results_were_measured_with(name, key, value):
    assert keys.flatten(mtsac.load_config(name))[key] == value


def test_normalised_returns_make_learning_independent_of_the_reward_scale(tmp_path):
    actions = []
    for size in (2.0**-20, 2.0**20):
        settings = {"tasks": [odd("InUnits", rewards=size)], "sac.normalize_returns": True, "train.total_steps": 300}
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
