"""A setting that is gone is refused with its upgrade step, and the files that stored it still open."""

import shutil

import pytest

import mtsac
from helpers import TESTS, toy_config
from mtsac.config.resuming import resumed
from mtsac.errors import InputError
from mtsac.networks.building import Blueprint
from mtsac.networks.soft_modules import SoftModules
from mtsac.settings import removed
from mtsac.settings.experiment import essentials
from mtsac.settings.schema import NetworkSettings
from mtsac.store.run_folder import RunFolder
from mtsac.sweeping.trials import plan_trials

OLD_RUN = TESTS / "data" / "format-3-modules"  # a run of a sweep, with a private file
OLD_SIZES = {"module_layers": 3, "module_width": 4, "router_hidden": [4]}


class Derived(SoftModules):
    pass


class Outdated(SoftModules):
    takes_settings = ("hidden", "layer_norm", "modules")


@pytest.mark.parametrize(
    ("override", "step"),
    [
        ("network.modules=4", "Write it as 'network.kwargs.modules'"),
        ("network={router_hidden: [8]}", "Write it as 'network.kwargs.router_hidden'"),
        ("train.publish_every=20", "no longer a setting. Remove it"),
        ("workers.turn_steps=null", "shares_state: true"),
        ("sac.rescale_extremes=true", "no longer a setting. Remove it"),
    ],
)
def test_a_removed_setting_is_refused_with_its_upgrade_step(override, step):
    for source in ("mt10_shallow", OLD_RUN / "config.yaml"):
        with pytest.raises(InputError, match=step):
            mtsac.load_config(source, [override])


@pytest.mark.parametrize("size", ["modules=0", "module_layers=1", "module_width=wide", "router_hidden=8"])
@pytest.mark.parametrize("key", ["network.kwargs", "network.critic_kwargs"])
def test_a_wrong_size_is_refused_when_the_config_is_loaded(key, size):
    with pytest.raises(InputError, match=f"'{key}' has {size.partition('=')[0]}: .* must be .*a whole number >= "):
        mtsac.load_config("mt10_shallow", [f"{key}.{size}"])


def test_a_sweep_varies_one_size_and_keeps_the_others(tmp_path):
    trials = plan_trials("mt10_fast_shallow", None, ["network.kwargs.modules=2,4"], None, [], tmp_path)
    sizes = [trial.config.network.kwargs for trial in trials]
    assert [(size["modules"], size["module_width"]) for size in sizes] == [(2, 64), (4, 64)]


@pytest.mark.parametrize(
    ("source", "overrides", "expected"),
    [
        ("mt10", [], (20, None, False)),
        ("locomotion", [], (20, 250, True)),
        ("locomotion", ["train.deterministic=true"], (20, None, True)),
        ("a3c_cartpole", [], (1, 250, True)),
    ],
)
def test_what_was_once_set_follows_the_algorithm_and_the_tasks(source, overrides, expected):
    config = mtsac.load_config(source, overrides)
    assert (config.publish_every, config.slice_steps, config.has_unknown_units) == expected


def test_every_file_of_an_earlier_run_keeps_its_sizes(tmp_path):
    copy = shutil.copy(OLD_RUN / "config.yaml", tmp_path / "shared.yaml")
    for source in (OLD_RUN / "config.yaml", OLD_RUN / "resume" / "sweep.json", copy):
        assert mtsac.load_config(source).network.kwargs == OLD_SIZES
    record = RunFolder(OLD_RUN).record()
    assert record.config.network.kwargs == OLD_SIZES
    assert "network.kwargs" not in record.as_asked.defaults
    assert record.config.log.sinks  # only the private file has them
    assert mtsac.load_policy(OLD_RUN / "best.safetensors").spec.network.kwargs == OLD_SIZES


def test_writing_out_a_default_size_changes_no_experiment():
    plain = toy_config({"network.family": "soft_modules"})
    written = toy_config({"network.family": "soft_modules", "network.kwargs": {"router_hidden": [256, 256]}})
    assert essentials(plain) == essentials(written)
    assert resumed(plain, written, "run").network == plain.network
    with pytest.raises(InputError, match="other settings"):
        resumed(plain, mtsac.load_config(written, ["network.kwargs.modules=3"]), "run")


def upgraded(**network):
    stored = {"modules": 3, "module_width": 256, "kwargs": {}} | network
    removed.upgrade_network(stored)
    return NetworkSettings(**stored)


@pytest.mark.parametrize(
    ("network", "actor", "critic"),
    [
        ({"family": "soft_modules"}, 3, 3),
        ({"family": "soft_modules", "kwargs": {"modules": 5}, "critic_kwargs": {}}, 5, 3),
        ({"family": "soft_modules", "critic_family": "mlp"}, 3, None),
        ({"family": "mlp", "critic_family": "soft_modules"}, None, 3),
        ({"family": f"{__name__}:Derived", "critic_family": "own_parts:Net"}, 3, None),
    ],
)
def test_a_stored_size_reaches_only_the_networks_that_took_it(network, actor, critic):
    blueprints = [Blueprint.of(upgraded(**network), 3, 1, 2, critic=is_critic) for is_critic in (False, True)]
    assert [blueprint.kwargs.get("modules") for blueprint in blueprints] == [actor, critic]
    for blueprint in blueprints:
        blueprint.build()


def test_a_network_that_asks_for_a_removed_setting_is_told_what_to_change():
    with pytest.raises(InputError, match=r"Remove it there.*'network\.kwargs\.modules'"):
        Blueprint.of(NetworkSettings(family=f"{__name__}:Outdated"), 3, 1, 2)
